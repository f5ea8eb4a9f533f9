"""Folds a result of four axes, and its epilogue's operands, into a problem's matrices.

The images and their pixels are the rows, the groups are the inner batch axis, and a group's
channels are the columns. If some operand's images lie apart, they are the outer batch axis.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...arrays.plan import Array, Copy, Layout, Plan
from ...fusion.graph import REDUCTIONS
from ..matmul.planning import reduce
from ..matmul.planning.folding import broadcast_strides, is_usable, joined_stride
from ..matmul.planning.problem import GemmProblem, Matrix, Operand, Reduction
from ..matmul.planning.request import Request
from ..matmul.shapes import Shape, reduced_axes


def has_even_pixels(array: Array, pixels: Shape) -> bool:
    return is_usable(array) and joined_stride(pixels, broadcast_strides(array, 4)[2:]) is not None


def _readable(plan: Plan, array: Array, pixels: Shape) -> Array:
    if has_even_pixels(array, pixels):
        return array
    target = plan.allocate(Layout((*array.shape[:-2], *pixels), array.dtype))
    plan.steps.append(Copy(target, array))
    return target


@contextmanager
def folded(
    plan: Plan, request: Request, groups: int, fuses_reductions: bool, turns: bool
) -> Iterator[GemmProblem]:
    """A problem that still lacks A, B and K. With `turns`, the channels are the first axis."""
    graph, rank = request.graph, len(request.shapes.result)
    whole = (1, *request.shapes.result)[-4:]
    absent = Operand(math=request.math())
    problem = GemmProblem(graph, (), 0, absent, absent, (), ())

    def ordered(axes: Sequence[Any]) -> tuple[Any, ...]:
        return (axes[1], axes[0], *axes[2:]) if turns else tuple(axes)

    images, channels, *_ = shape = ordered(whole)
    inputs = [_readable(plan, x, shape[2:]) if isinstance(x, Array) else x for x in request.inputs]
    outputs: list[Any] = []  # an array, or a reduction and whether it takes each axis
    copies, unfinished = [], []
    for (position, _), result in zip(graph.results, request.results, strict=True):
        operation, _, detail = graph.nodes[position]
        if operation not in REDUCTIONS:
            fits = has_even_pixels(result, shape[2:])
            outputs.append(result if fits else plan.allocate(Layout(result.shape, result.dtype)))
            copies += [Copy(result, outputs[-1])] * (not fits)
            continue
        flags = [axis in reduced_axes("", detail[0], rank) for axis in range(rank - 4, rank)]
        terms = math.prod(extent for extent, flag in zip(whole, flags, strict=True) if flag)
        batch = (whole[0], flags[0]), (whole[1], flags[1])
        reduction = Reduction(operation, result, batch, flags[2], flags[3], terms)
        keeps_order = not turns or flags[0] or flags[1]  # of the axes that remain
        if (
            fuses_reductions
            and keeps_order
            and flags[2] == flags[3]
            and (flags[2] or ordered(flags)[1])
        ):
            outputs.append((reduction, ordered(flags)))
        else:  # its argument is stored, and reduced afterwards
            is_wide = "float64" in (result.dtype, problem.real)
            outputs.append(plan.allocate(Layout(whole, "float64" if is_wide else "float32")))
            # Each line is a matrix of one column, since reduced columns would be read transposed.
            lines = Matrix.dense(outputs[-1], (1, math.prod(whole[:3]), whole[3], 1))
            batches = *batch, (whole[2], flags[2])
            unfinished.append(
                (Reduction(operation, result, batches, flags[3], False, terms), lines)
            )

    def rows_of(array: Array, first: int) -> int | None:
        strides = ordered(broadcast_strides(array, 4))
        return joined_stride((images, *shape[2:])[first:], (strides[0], *strides[2:])[first:])

    are_apart = any(rows_of(x, 0) is None for x in (*inputs, *outputs) if isinstance(x, Array))
    are_apart |= any(x[1][0] != x[1][2] for x in outputs if isinstance(x, tuple))
    rows = math.prod(shape[2:]) * (1 if are_apart else images)
    extents = images if are_apart else 1, groups, rows, channels // groups

    def matrix(array: Array) -> Matrix:
        of_image, of_channel, *_ = ordered(broadcast_strides(array, 4))
        batch = of_image * are_apart, of_channel * extents[3] * (groups > 1)
        return Matrix(array, extents, (*batch, rows_of(array, are_apart) or 0, of_channel))

    def fused(reduction: Reduction, flags: Sequence[bool]) -> Reduction:
        batch = (extents[0], flags[0]), (groups, flags[1])
        return reduction._replace(batch=batch, over_columns=flags[1])

    yield problem._replace(
        shape=extents,
        inputs=tuple(matrix(x) if isinstance(x, Array) else x for x in inputs),
        outputs=tuple(matrix(x) if isinstance(x, Array) else fused(*x) for x in outputs),
    )
    plan.steps += copies
    for reduction, stored in unfinished:
        reduce.finish(plan, reduction, stored)
