"""Images and filters as a kernel reads them: with their channels in whole, aligned vectors."""

from ...arrays.plan import VECTOR_BYTES, Array, Plan
from ..matmul.planning.folding import broadcast_strides, is_usable, joined_stride
from ..matmul.planning.problem import Matrix
from ..matmul.planning.repack import repacked
from .folding import has_even_pixels


def _as_image(array: Array) -> Matrix:
    shape, strides = (1, *array.shape)[-4:], broadcast_strides(array, 4)
    return Matrix(array, (shape[0], *shape[2:], shape[1]), (strides[0], *strides[2:], strides[1]))


def image_of(plan: Plan, array: Array, groups: int, is_dense: bool = False) -> Matrix:
    """(image, y, x, channel), where each group starts a vector and so may be padded.

    With `is_dense`, all its pixels are one stride apart.
    """
    image = _as_image(array if is_usable(array) else plan.dense_copy(array))
    *pixels, channels = image.shape
    steps = zip(pixels, image.strides, strict=False)
    if (
        image.has_vectors
        and channels // groups * image.element_bytes % VECTOR_BYTES == 0
        and all(stride >= channels for extent, stride in steps if extent > 1)
        and not (is_dense and joined_stride(pixels, image.strides[:3]) is None)
    ):
        return image
    if groups > 1:  # which takes an axis of its own
        if not has_even_pixels(image.array, image.shape[1:3]):
            image = _as_image(plan.dense_copy(array))
        shape = pixels[0], pixels[1] * pixels[2], groups, channels // groups
        step, across = joined_stride(pixels[1:], image.strides[1:3]) or 0, image.strides[3]
        image = Matrix(image.array, shape, (image.strides[0], step, shape[3] * across, across))
    packed = repacked(plan, image)
    return Matrix.dense(packed.array, (*pixels, groups * packed.shape[3]))


def by_pixel(image: Matrix, groups: int, channels: int) -> Matrix:
    """A dense image as an operand whose K is the pixels."""
    count = image.shape[0] * image.shape[1] * image.shape[2]
    step = joined_stride(image.shape[:3], image.strides[:3]) or 0
    of_group = image.shape[3] // groups * (groups > 1)
    # A loader finds the address of a row past the last too, and that has to be aligned.
    of_channel = int(channels > 1)
    return Matrix(image.array, (1, groups, channels, count), (0, of_group, of_channel, step))


def filter_of(plan: Plan, array: Array, groups: int) -> Matrix:
    """(group, tap, channel out, channel in)."""
    outputs, inputs, *taps = array.shape
    array = array if has_even_pixels(array, array.shape[2:]) else plan.dense_copy(array)
    of_output, of_input, *of_taps = broadcast_strides(array, 4)
    shape = groups, taps[0] * taps[1], outputs // groups, inputs
    batch = shape[2] * of_output * (groups > 1), joined_stride(taps, of_taps) or 0
    return Matrix(array, shape, (*batch, of_output, of_input))


def in_vectors(plan: Plan, matrix: Matrix) -> Matrix:
    return matrix if matrix.has_vectors else repacked(plan, matrix)


def diagonal_blocks(plan: Plan, weight: Matrix, merged: int) -> Matrix:
    """A filter whose groups are taken so many at a time, with their rows one after another."""
    groups, taps, rows, channels = weight.shape
    of_group, of_tap, of_row, _ = weight.strides
    if not (weight.has_vectors and weight.suits_tma and of_group == rows * of_row):
        by_tap = (taps, groups, rows, channels), (of_tap, of_group, *weight.strides[2:])
        weight = repacked(plan, Matrix(weight.array, *by_tap))
        of_tap, of_group, of_row, _ = weight.strides
    strides = merged * of_group * (groups > merged), of_tap * (taps > 1), of_row, 1
    return Matrix(weight.array, (groups // merged, taps, merged * rows, channels), strides)


def lines_of_filter(plan: Plan, array: Array) -> Matrix:
    """(tap, channel in, channel out), with all groups along the last axis."""
    return in_vectors(plan, filter_of(plan, array, 1).transposed())
