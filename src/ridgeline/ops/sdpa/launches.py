"""The launches of each direction on a GPU."""

import math
from collections.abc import Mapping

from ...arrays.plan import Array, Extents, Layout, Plan
from ...system import cuda
from . import heuristics
from .arguments import VECTORS, Call
from .config import Config, Head, Work
from .signature import HEADS, PASS_THREADS, kernel

_PIECE = 8  # elements in 16 bytes
_LAST_WAVES = 3  # of jobs, which are sorted by their length

Arrays = Mapping[str, Array | None]


def _readable(plan: Plan, x: Array) -> Array:
    """A copy, unless TMA and 16-byte loads can take it as it is."""
    *outer, (_, step) = zip(x.shape, x.strides, strict=True)
    is_aligned = all(n == 1 or (stride >= 0 and stride % _PIECE == 0) for n, stride in outer)
    repeats_rows = any(n > 1 and stride < x.shape[-1] for n, stride in outer[-2:])
    return x if x.aligned and step == 1 and is_aligned and not repeats_rows else plan.dense_copy(x)


class _Launcher:
    def __init__(self, plan: Plan, call: Call) -> None:
        self.plan, self.call = plan, call
        *batch, tokens, heads, width = call.q.shape
        *_, keys, key_heads, value_width = call.v.shape
        self.problem = heuristics.Problem(
            cuda.gpu(plan.device.ordinal),
            Head(width, value_width, call.softcap is not None, call.prescales),
            math.prod(batch),
            tokens,
            keys,
            key_heads,
            heads // key_heads,
            call.offsets.shape[0] if call.offsets else None,
            *call.reach,
            has_ranges=any(getattr(call, name) for name in VECTORS),
        )
        self.inputs = {name: _readable(plan, getattr(call, name)) for name in "qkv"}
        self.inputs |= {name: getattr(call, name) for name in VECTORS}

    def _layout(self, x: Array) -> Extents:
        """As (item, token, head, width). TMA checks even a stride that is never taken."""
        axes = [(1, 0)] * bool(self.call.offsets) + [*zip(x.shape, x.strides, strict=True), (1, 0)]
        strides = (_PIECE if n == 1 else stride for n, stride in axes[:4])
        return Extents((*(n for n, _ in axes[:4]), *strides))

    def _launch(
        self,
        what: Config | str,
        head: Head,
        schedule: tuple[int, ...],
        read: Arrays,
        written: Arrays,
    ) -> None:
        problem, call = self.problem, self.call
        _, _, items, tokens, keys, key_heads, group, sequences, before, after, _ = problem
        sizes = items, tokens, keys, key_heads * group, key_heads, group, sequences or 0
        args = [Extents((*sizes, before, after, *schedule)), call.factor, call.softcap or 0.0]
        arrays = {name: x for name, x in {**read, **written}.items() if x}
        for name, x in arrays.items():
            args += [self._layout(x), x] if name in HEADS else [x]
        operands = tuple((name, x.dtype, name in written) for name, x in arrays.items())
        kernel(what, head, operands).code.record(self.plan, *args)

    def main_loop(self, config: Config, parts: int, read: Arrays, written: Arrays) -> None:
        problem, has_key_start = self.problem, bool(self.call.key_start)
        tiles = heuristics.tiles_of(problem, config, has_key_start)
        blocks = jobs = parts * heuristics.jobs_of(problem, config, has_key_start)
        at_once = problem.gpu.multiprocessors * config.blocks_per_sm
        is_uneven = heuristics.is_uneven(problem, config)
        if config.is_hopper and jobs > at_once:
            blocks, counter = at_once, is_uneven and self.plan.allocate(Layout((1,), "int32"))
            written = {**written, "counter": counter or None}
        schedule = parts, tiles, jobs, _LAST_WAVES * at_once * is_uneven, blocks
        self._launch(config, problem.head, schedule, {**self.inputs, **read}, written)

    def small(self, name: str, threads: int, read: Arrays, written: Arrays, parts: int = 1) -> None:
        schedule = parts, 0, 0, 0, -(-threads // PASS_THREADS)
        self._launch(name, Head(*self.problem.head[:2]), schedule, read, written)

    def parts_of(self, x: Array, parts: int, dtype: str) -> Array:
        """Like `x`, with so many heads in the place of each."""
        axis = len(self.call.q.shape) - 2
        shape = (*x.shape[:axis], parts * x.shape[axis], *x.shape[axis + 1 :])
        return self.plan.allocate(Layout(shape, dtype))


def _pieces(*arrays: Array) -> int:
    return sum(math.prod(x.shape) for x in arrays) // _PIECE


def record_forward(plan: Plan, call: Call) -> None:
    launcher = _Launcher(plan, call)
    config = heuristics.forward(launcher.problem)
    parts = heuristics.forward_parts(launcher.problem, config)
    results = {"out": call.out, "lse": call.lse}
    if parts == 1:
        launcher.main_loop(config, 1, {"sinks": call.sinks}, results)
        return
    partials = {
        f"{name}_parts": launcher.parts_of(x, parts, "float32") for name, x in results.items()
    }
    launcher.main_loop(config, parts, {"sinks": call.sinks}, partials)
    launcher.small("merge_parts", _pieces(call.out), partials, results, parts)


def record_backward(plan: Plan, call: Call) -> None:
    launcher, rows = _Launcher(plan, call), math.prod(call.lse.shape)
    config = heuristics.of_keys(launcher.problem, call.repeats)
    parts = heuristics.group_parts(launcher.problem, config)
    dout, out = _readable(plan, call.dout), _readable(plan, call.out)
    dlse = call.dlse and (call.dlse if min(call.dlse.strides) >= 0 else plan.dense_copy(call.dlse))
    saved = {"dout": dout, "out": out, "lse": call.lse, "dlse": dlse}
    statistics = {"statistics": plan.allocate(Layout((2 * rows,), "float32"))}
    results, sums = {"dk": call.dk, "dv": call.dv}, {}
    partials = {
        f"{name}_parts": x if parts == 1 else launcher.parts_of(x, parts, x.dtype)
        for name, x in results.items()
    }
    if config.work is Work.FUSED:
        sums = {"dq_sums": plan.allocate(Layout((math.prod(call.q.shape),), "float32"))}
        launcher.small("take_statistics", 4 * rows, saved, statistics)
    else:
        of_queries = heuristics.of_queries(launcher.problem)
        launcher.main_loop(of_queries, 1, saved, statistics | {"dq": call.dq})
    launcher.main_loop(config, parts, statistics | {"dout": dout}, partials | sums)
    if sums:
        launcher.small("round_dq", _pieces(call.dq), statistics | sums, {"dq": call.dq})
    if parts > 1:
        launcher.small("add_parts", _pieces(call.dk, call.dv), partials, results, parts)
    if call.sinks:
        read = statistics | {"sinks": call.sinks, "dout": dout}  # the last only names the dtype
        threads = PASS_THREADS * call.sinks.shape[0]
        launcher.small("sum_dsinks", threads, read, {"dsinks": call.dsinks})
