"""Which convolutions a direct kernel serves, and its constants. They were tuned on an H100."""

from typing import NamedTuple

from ...arrays.plan import VECTOR_BYTES
from ..matmul.dtypes import Math
from ..matmul.planning.im2col import Axis

_MMA_CHANNELS = 32
_REGISTERS = 512  # of a thread, if a block of four warps had an SM to itself


class Direct(NamedTuple):
    """strip.cuh says what these mean."""

    inputs: int
    outputs: int
    uses_mma: bool
    taps: int
    step: int
    run: int = 8
    vector: int = 4
    columns: int = 32
    warps: int = 4
    blocks: int = 1  # on an SM

    @property
    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}


def rounded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _suits_mma(groups: int, inputs: int, outputs: int, across: Axis, sums_pixels: bool) -> bool:
    """Whether each 32 channels of the result read 32 at most, which start a vector."""
    if groups == 1:  # a GEMM packs several taps of fewer channels into a step
        slides = across.taps > 1 and across.stride == across.phases == across.dilation == 1
        return slides and not sums_pixels and inputs > 16 and max(inputs, outputs) <= _MMA_CHANNELS
    together = max(1, _MMA_CHANNELS // outputs)
    is_even = together * outputs % _MMA_CHANNELS == 0 and together * inputs <= _MMA_CHANNELS
    if sums_pixels:
        return is_even and inputs > 1 and together * inputs % 4 == 0
    return is_even and inputs % 8 == outputs % 8 == 0


def _sliding(across: Axis, most: int) -> tuple[int, int]:
    """The taps that share a strip, and how many of them a stride is."""
    step, rest = divmod(across.stride, across.spacing)
    reaching = -(-across.taps // across.period)
    taps = -(-reaching // -(-reaching // most))
    return (1, 1) if rest or step > min(2, taps) else (taps, step)


def _over_pixels(direct: Direct, element_bytes: int, waste: float) -> Direct:
    is_light = direct.uses_mma or direct.taps > 5
    vector = min(4 if is_light else 8, VECTOR_BYTES // element_bytes)
    run = 4 if waste > 1.15 or direct.step > 1 else 8
    warps = 16 if direct.taps > 5 and element_bytes == 2 else 12
    return direct._replace(run=run, vector=vector, columns=min(32, 8 * vector), warps=warps)


def _over_taps(direct: Direct, element_bytes: int, waste: float, channels: int) -> Direct:
    taps, step = direct.taps, direct.step
    if direct.uses_mma:
        run, blocks = (4, 3) if step > 1 else (4, 4) if waste > 1.1 else (8, 2)
        return direct._replace(run=run, vector=8, blocks=blocks)
    # A short run pads a line less, but shares fewer loads. A wider vector partly makes up for it.
    run = 4 if waste > (1.1 if 3 < taps <= 5 else 1.15) else 8
    is_wide = element_bytes == 1 or (run == 4 and taps <= 5)
    vector = min(8 if is_wide else 4, VECTOR_BYTES // element_bytes)
    is_light = taps <= 3 and direct.inputs == 1
    columns = 64 if is_light and run * vector == 32 and channels % 64 == 0 else min(32, 8 * vector)
    sums, words = run * vector * max(1, element_bytes // 4), vector * element_bytes // 4
    registers = sums + ((run - 1) * step + taps) * words + 8 * taps + 12 + 16 * (direct.inputs > 1)
    blocks = min(5, _REGISTERS // registers)
    return direct._replace(run=run, vector=vector, columns=columns, blocks=blocks)


def choose(
    kind: Math, groups: int, inputs: int, outputs: int, across: Axis, sums_pixels: bool
) -> Direct | None:
    """For groups that read `inputs` channels and make `outputs`. None leaves them to a GEMM."""
    size = kind.element_bytes
    uses_mma = kind is Math.HALF and _suits_mma(groups, inputs, outputs, across, sums_pixels)
    lie_in_vectors = groups > 1 and inputs == outputs and min(4, VECTOR_BYTES // size) % inputs == 0
    if not (uses_mma or lie_in_vectors):
        return None
    if groups == 1:
        inputs, outputs = rounded(inputs, 8), _MMA_CHANNELS
    direct = Direct(inputs, outputs, uses_mma, *_sliding(across, 3 if inputs > 1 else 7))
    waste = rounded(across.positions, 8) / rounded(across.positions, 4)
    if sums_pixels:
        return _over_pixels(direct, size, waste)
    return _over_taps(direct, size, waste, groups * outputs)
