"""Records the launches of a convolution, or of one of its gradients, on a GPU."""

from typing import Any

from ...arrays.plan import VECTOR_BYTES, Plan
from ..matmul.dtypes import Math
from ..matmul.errors import UnfitConfig
from ..matmul.planning.heuristics import is_tuned_for
from ..matmul.planning.im2col import Axis, Unfolding, Window
from ..matmul.planning.launches import launch, without_epilogue
from ..matmul.planning.problem import GemmProblem, Matrix, Operand, Reduction
from ..matmul.planning.request import Request
from ..matmul.routines.gemm import Options
from ..matmul.shapes import MAX_EXTENT, check_extents
from .direct import HEADERS, launch_over_pixels, launch_over_taps
from .direct_config import Direct, choose, rounded
from .folding import folded
from .geometry import RESULTS, Geometry, Role
from .operands import by_pixel, diagonal_blocks, filter_of, image_of, in_vectors, lines_of_filter

_MOST_TILE_ROWS = 1024


def record_epilogue(plan: Plan, request: Request) -> None:
    """Alone, or on sums of nothing."""
    with folded(plan, request, 1, True, False) as problem:
        launch(plan, [problem], None, None)


def _of_filter(gemm: GemmProblem, folded: GemmProblem, groups: int, window: Window) -> GemmProblem:
    """The GEMM has a column for each tap and channel, but `folded` has a row for each tap.

    Unless its operands lie so that both views fit, the epilogue takes a second launch.
    """
    outer, _, rows, channels = folded.shape
    shape = 1, groups, outer * rows // (groups * window.taps), window.taps * window.pitch

    def fits(x: Any) -> bool:
        if not isinstance(x, Matrix):
            return not isinstance(x, Reduction)
        return window.taps == 1 or x.strides[2] == channels * x.strides[3]

    def joined(x: Any) -> Any:
        if not isinstance(x, Matrix):
            return x
        of_row = window.taps * x.strides[2]
        return Matrix(x.array, shape, (0, shape[2] * of_row * (groups > 1), of_row, x.strides[3]))

    if outer > 1 or window.pitch != channels or not all(map(fits, folded.inputs + folded.outputs)):
        return without_epilogue(gemm)._replace(shape=shape, then=folded)
    inputs, outputs = (tuple(map(joined, arrays)) for arrays in (folded.inputs, folded.outputs))
    return gemm._replace(shape=shape, inputs=inputs, outputs=outputs)


class Planner:
    def __init__(self, plan: Plan, request: Request, geometry: Geometry, options: Options) -> None:
        self._plan, self._request, self._options = plan, request, options
        self._geometry, self._result = geometry, RESULTS[options.op]
        self._arrays = dict(zip(self._result.others, request.operands, strict=True))
        self._math, self._groups = request.math(), geometry.groups
        self._is_reversed = self._result is Role.INPUT
        self._axes = [axis.reversed() if self._is_reversed else axis for axis in geometry.axes]
        self._has_phases = any(axis.phases > 1 for axis in self._axes)
        self._unfolding = Unfolding.OF_PHASES if self._has_phases else Unfolding.OF_ROWS
        if self._result is Role.FILTER:
            self._unfolding = Unfolding.OF_K
        read, made = (Role.OUTPUT, Role.INPUT) if self._is_reversed else (Role.INPUT, Role.OUTPUT)
        self._image = self._arrays[read]
        self._inputs, self._outputs = (geometry.batched(x)[1] // self._groups for x in (read, made))

    def _uses_tma(self) -> bool:
        line, config, channels = self._math.tile_k, self._options.config, self._inputs
        obstacles = {
            "this padding, stride or dilation": not all(axis.suits_tma for axis in self._axes),
            "these groups": self._groups > 1 and channels % line,  # it would read the next one's
            "this dtype": self._unfolding is Unfolding.OF_K and self._math is not Math.HALF,
        }
        obstacle = next((name for name, holds in obstacles.items() if holds), None)
        if config and config.kind != "portable" and obstacle:
            raise UnfitConfig(f"kind: expected 'portable' for {obstacle}, got {config.kind!r}")
        if config:
            return config.kind != "portable"
        is_worth_it = 2 * channels >= line and self._math.has_wgmma
        return is_worth_it and not obstacle and is_tuned_for(self._plan.device)

    def _merged_groups(self) -> int:
        """How many groups of few channels share a line of Hopper's GEMM, or 1.

        Those of a filter need whole wgmmas, and those of its gradient whole blocks of 8 sums.
        """
        channels, line = self._inputs, self._math.tile_k
        fewest = 8 if self._result is Role.FILTER else 16
        fits = channels == self._outputs and fewest <= channels < line and line % channels == 0
        if not fits or self._groups * channels % line or self._math is not Math.HALF:
            return 1
        has_tma = is_tuned_for(self._plan.device) and all(axis.suits_tma for axis in self._axes)
        return line // channels if has_tma and not self._options.config else 1

    def _window(self, image: Matrix, pitch: int, by_tma: bool) -> Window:
        down, across = self._axes
        window = Window(
            *(self._unfolding, down, across, image.shape[0], self._inputs),
            group_stride=image.shape[3] // self._groups,
            flips=self._geometry.flip != self._is_reversed,
            pitch=pitch,
            by_tma=by_tma,
            headers=HEADERS,
        )
        self._check_size(window)
        return window

    def _check_size(self, window: Window) -> None:
        """As `Geometry.extents`, once they are rounded up to tiles."""

        def reach(axis: Axis) -> int:
            padded = axis.size + abs(axis.lower) + abs(axis.upper)
            return padded + axis.taps * axis.dilation + 2 * axis.phases

        counts = {
            "pixels in a batch": self._tiled_pixels(window.across.run),
            "taps times channels": window.taps * window.pitch * self._groups,
            "pixels along a side": max(map(reach, self._axes)),
        }
        check_extents(self._options.op, counts)

    def _filter(self) -> Matrix:
        weight = filter_of(self._plan, self._arrays[Role.FILTER], self._groups)
        return weight.transposed() if self._is_reversed else weight

    def _with_operands(
        self, problem: GemmProblem, image: Matrix, other: Matrix, window: Window
    ) -> GemmProblem:
        a, b = Operand((image,), self._math, is_unfolded=True), Operand((other,), self._math)
        k = window.pixels() if self._result is Role.FILTER else window.taps * window.pitch
        return problem._replace(k=k, a=a, b=b, window=window)

    def _tiled_pixels(self, run: int) -> int:
        """Their number, once each line is whole runs and each phase whole tiles."""
        down, across = self._axes[0], self._axes[1]._replace(run=run)
        pixels = self._geometry.batched(Role.INPUT)[0] * down.positions * across.positions
        return down.phases * across.phases * rounded(pixels, _MOST_TILE_ROWS)

    def _record_direct(self, direct: Direct) -> None:
        plan, fusing = self._plan, not self._has_phases
        self._axes[1] = across = self._axes[1]._replace(run=direct.run)
        if self._unfolding is Unfolding.OF_ROWS and across.positions > across.extent:
            self._unfolding = Unfolding.OF_PHASES  # which drops the positions that pad a line
        window = self._window(image := image_of(plan, self._image, 1), 1, False)
        with folded(plan, self._request, 1, fusing, self._result is Role.FILTER) as of:
            if self._result is Role.FILTER:
                images = image, image_of(plan, self._arrays[Role.OUTPUT], 1)
                return launch_over_pixels(plan, of, images, window, direct, self._options.split_k)
            if direct.uses_mma:
                weight = in_vectors(plan, self._filter())
            else:
                weight = lines_of_filter(plan, self._arrays[Role.FILTER])
            problem = self._with_operands(of, image, weight, window)
            return launch_over_taps(plan, problem, direct, self._is_reversed)

    def _record_gemm(self, merged: int) -> None:
        diagonal, sums_pixels = self._inputs * (merged > 1), self._result is Role.FILTER
        weight = None if sums_pixels else self._filter()
        self._groups //= merged
        self._inputs, self._outputs = merged * self._inputs, merged * self._outputs
        plan, groups, by_tma = self._plan, self._groups, self._uses_tma()
        multiple = self._math.tile_k if by_tma else VECTOR_BYTES // self._math.element_bytes
        image = image_of(plan, self._image, groups)
        window = self._window(image, rounded(self._inputs, multiple), by_tma)
        if weight is None:
            gradient = image_of(plan, self._arrays[Role.OUTPUT], groups, is_dense=True)
            other = by_pixel(gradient, groups, self._outputs)
        else:
            other = diagonal_blocks(plan, weight, merged) if diagonal else weight
        fusing = not self._has_phases
        with folded(plan, self._request, 1 if sums_pixels else groups, fusing, False) as of:
            problem = self._with_operands(of, image, other, window)
            if sums_pixels:
                problem = _of_filter(problem.swapped(), of, groups, window)
            problem = problem._replace(b=problem.b._replace(diagonal=diagonal))
            launch(plan, [problem], self._options.config, self._options.split_k)

    def record(self) -> None:
        if any(0 in shape for shape in self._geometry.shapes):
            return record_epilogue(self._plan, self._request)
        if (merged := self._merged_groups()) > 1:
            return self._record_gemm(merged)
        sizes = self._groups, self._inputs, self._outputs
        direct = choose(self._math, *sizes, self._axes[1], self._result is Role.FILTER)
        if direct and not self._options.config and self._tiled_pixels(direct.run) <= MAX_EXTENT:
            return self._record_direct(direct)
        return self._record_gemm(1)
