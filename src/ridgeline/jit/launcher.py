"""Writes the C launcher of an interface. Its helpers are in include/ridgeline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations, product

from ..spec.dtypes import ELEMENTS, DType
from ..spec.expr import DeviceId, Formula, Half, IntLike, Var, bound_by, dtype_of, fold
from ..spec.interface import Arg, Interface, Struct, TensorMap, concrete
from ..spec.params import DataPointer, EnvStream, Param, Shape, Stream, Tensor, View

_HELPERS = {
    "+": "rl_add",
    "-": "rl_subtract",
    "*": "rl_multiply",
    "//": "rl_floor_div",
    "%": "rl_modulo",
    "ceil_div": "rl_ceil_div",
    "minimum": "rl_minimum",
    "maximum": "rl_maximum",
}


@dataclass(frozen=True)
class Geometry:
    """How a CUDA kernel is launched. Each tuple has three extents."""

    grid: tuple[IntLike, ...]
    block: tuple[IntLike, ...]
    cluster: tuple[IntLike, ...]
    shared_bytes: IntLike
    pdl: bool


class Launcher:
    """`source` is the same for all interfaces of one form; `table` holds their differences."""

    def __init__(
        self, interface: Interface, dtypes: Mapping[str, str], geometry: Geometry | None
    ) -> None:
        self._interface = interface
        self._dtypes = dtypes
        self._values: list[int] = []
        self._has_maps = False
        # By all but the lines of its box: where the first such map is, and those lines.
        self._encoded: dict[tuple[object, ...], tuple[str, str]] = {}
        body = [*self._read(), *self._check(), *self._pack(), *self._launch(geometry)]
        self.source = "\n".join(
            [
                f"#define RL_PARAMS {len(interface.params)}",
                f'#include "ridgeline/backend_{"cuda" if geometry else "cpu"}.h"',
                *['#include "ridgeline/tensor_map.h"'] * self._has_maps,
                '#include "ridgeline/launcher.h"',
                "",
                "static int rl_run(rl_call* call, rl_code* code, const int64_t* table,",
                "                  const TVMFFIAny* args) {",
                *(f"  {line}" for line in body),
                "}\n",
            ]
        )

    def table(self, positions: Sequence[int] | None = None) -> tuple[int, ...]:
        """`positions` says where each parameter is among the arguments, if not in order."""
        return (*(positions or range(len(self._interface.params))), *self._values)

    def _entry(self, value: int) -> str:
        self._values.append(value)
        return f"table[{len(self._interface.params) + len(self._values) - 1}]"

    def _dtype(self, dtype: str | DType) -> str:
        element = ELEMENTS[concrete(dtype, self._dtypes)]
        packed = element.dlpack_code | element.bits << 8 | element.lanes << 16
        return f"rl_dtype({self._entry(packed)})"

    def _integer(self, value: IntLike) -> str:
        return fold(value, self._term, _operation)

    def _term(self, value: IntLike) -> str:
        if isinstance(value, Half):
            return _operation("//", self._term(value.whole), "2")
        if isinstance(value, DeviceId):
            return "call->device.device_id"
        return self._entry(value) if isinstance(value, int) else f"rl_operand(call, &v_{value})"

    def _read(self) -> Iterator[str]:
        """Decodes each argument, and binds the variables that stand alone in it."""
        for name, variable in self._interface.variables.items():
            dtype, divisibility = self._dtype(variable.dtype), variable.divisibility or 1
            yield f'rl_var v_{name} = {{0, NULL, "{name}", {dtype}, {self._entry(divisibility)}}};'
        for index, param in enumerate(self._interface.params):
            yield from self._decode(param, f"&args[table[{index}]]")
            for guard, what, given, declared in _integer_fields(param):
                if bound := bound_by(declared):
                    variable, factor = bound
                    bind = f'rl_bind(call, &v_{variable}, "{what}", {given}, {factor})'
                    yield f"{guard}RL_TRY({bind});"

    def _decode(self, param: Param, arg: str) -> Iterator[str]:
        name = param.name
        if isinstance(param, Tensor):
            dtype, alignment = self._dtype(param.dtype), self._entry(param.data_alignment or 1)
            reader, form = "tensor", str(int(param.folds))
            if isinstance(param, View):
                reader, form = "view", f"p_{param.layout.name}"
            yield f"rl_tensor p_{name};"
            yield (
                f'RL_TRY(rl_read_{reader}(call, {arg}, "{name}", {dtype}, {len(param.shape)}, '
                f"{form}, {alignment}, &p_{name}));"
            )
        elif isinstance(param, Shape):
            yield f"int64_t p_{name}[RL_MAX_RANK];"
            yield f'RL_TRY(rl_read_shape(call, {arg}, "{name}", {len(param.dims)}, p_{name}));'
        elif isinstance(param, Var):
            yield f"rl_value p_{name};"
            yield f"RL_TRY(rl_read_scalar(call, {arg}, &v_{name}, &p_{name}));"
        else:
            yield f"rl_value p_{name};"
            yield f'RL_TRY(rl_read_pointer(call, {arg}, "{name}", &p_{name}));'

    def _check(self) -> Iterator[str]:
        """What needs every variable bound: numbers, expressions and layouts."""
        for param in self._interface.params:
            for guard, what, given, declared in _integer_fields(param):
                if not bound_by(declared):
                    text = "NULL" if isinstance(declared, int) else f'"{declared}"'
                    expected = self._integer(declared)
                    yield f'{guard}RL_TRY(rl_expect(call, "{what}", {given}, {expected}, {text}));'
        for tensor in self._interface.tensors:
            if tensor.strides is None:
                yield f"RL_TRY(rl_check_dense(call, &p_{tensor.name}));"
            elif tensor.is_written:
                yield f"RL_TRY(rl_check_writable(call, &p_{tensor.name}));"
        folded = [tensor for tensor in self._interface.tensors if tensor.folds]
        for written, read in product(folded, folded):
            if written.access == "write" and read.access == "read":
                kind, axes = ("views", None) if isinstance(written, View) else ("rows", -1)
                may_replace = int(written.shape[:axes] == read.shape[:axes])
                pair = f"&p_{written.name}, &p_{read.name}"
                yield f"RL_TRY(rl_check_overlap_of_{kind}(call, {pair}, {may_replace}));"
        for written, other in permutations(() if folded else self._interface.tensors, 2):
            if written.zeroed or (written.is_output and other.access == "read"):
                pair = f"&p_{written.name}, &p_{other.name}"
                yield f"RL_TRY(rl_check_apart(call, {pair}, {written.zeroed:d}));"

    def _pack(self) -> Iterator[str]:
        """Lays out the C function's arguments, and points to each."""
        yield "void* stream = rl_current_stream(call);"
        for param in self._interface.params:
            if isinstance(param, Stream):
                yield f"stream = p_{param.name}.pointer;"
        for index, arg in enumerate(self._interface.args):
            fields, words = (arg.fields, arg.words) if isinstance(arg, Struct) else ((arg,), [1])
            yield f"{'_Alignas(64) ' * (max(words) > 1)}rl_value a{index}[{sum(words)}];"
            for position, field in zip(accumulate(words, initial=0), fields, strict=False):
                yield from self._value(f"a{index}[{position}]", field)
        names = (f"a{index}, " for index in range(len(self._interface.args)))
        yield f"void* pointers[] = {{{''.join(names)}NULL}};"

    def _value(self, target: str, arg: Arg) -> Iterator[str]:
        if arg is None:
            yield f"{target}.pointer = NULL;"
        elif isinstance(arg, Tensor):
            yield f"{target}.pointer = p_{arg.name}.data;"
        elif isinstance(arg, TensorMap) and arg.ragged:
            self._has_maps = True
            form = ", ".join(map(self._integer, (arg.ragged[0], *arg.box, arg.ragged[1])))
            tensor = f"&p_{arg.tensor.name}"
            yield f"RL_TRY(rl_encode_ragged_map(call, code, {tensor}, {form}, &{target}));"
        elif isinstance(arg, TensorMap):
            yield from self._map(target, arg)
        elif isinstance(arg, Stream | EnvStream):
            yield f"{target}.pointer = stream;"
        elif isinstance(arg, DataPointer) or (isinstance(arg, Var) and not arg.is_integer):
            yield f"{target} = p_{arg.name};"
        elif isinstance(arg, Var):
            yield f"{target}.integer = v_{arg}.value;"
        elif not isinstance(arg, Struct):
            yield f"{target}.integer = {self._integer(arg)};"
            if isinstance(arg, Formula | Half):
                dtype = self._dtype(dtype_of(arg))
                yield f'RL_TRY(rl_check_range(call, "{arg}", {target}.integer, {dtype}));'

    def _map(self, target: str, arg: TensorMap) -> Iterator[str]:
        self._has_maps = True
        kind = arg.box[1], int(arg.transposed), int(arg.as_tf32)
        lines, *form = map(self._integer, (arg.box[0], *kind))
        corners = ", ".join(map(self._integer, arg.corners))
        form += [f"(int[]){{{corners}}}" if corners else "NULL", f"&{target}"]
        first = self._encoded.setdefault((arg.tensor.name, corners, *kind), (target, lines))
        if first[0] != target:  # a copy takes the host less than the driver's call
            yield f"if ({lines} == {first[1]}) rl_copy_map(&{target}, &{first[0]}); else"
        given = ", ".join((f"&p_{arg.tensor.name}", lines, *form))
        yield f"RL_TRY(rl_encode_map(call, code, {given}));"

    def _launch(self, geometry: Geometry | None) -> Iterator[str]:
        tensors = self._interface.tensors
        zeroed = "".join(f"&p_{tensor.name}, " for tensor in tensors if tensor.zeroed)
        # Through an address, a kernel may write what no tensor describes.
        addresses = any(_is_address(param) for param in self._interface.params)
        empty = [f"!p_{t.name}.count" for t in tensors if t.access in ("write", "update")]
        nothing_to_write = " && ".join(empty) if empty and not addresses else "false"
        yield f"rl_tensor* zeroed[] = {{{zeroed}NULL}};"
        yield f"rl_job job = {{pointers, zeroed, {nothing_to_write}, stream,"
        if geometry:
            for extents in (geometry.grid, geometry.block, geometry.cluster):
                yield f"  {{{', '.join(map(self._integer, extents))}}},"
            yield f"  {self._integer(geometry.shared_bytes)}, {self._entry(int(geometry.pdl))},"
        yield "};"
        yield 'if (!job.nothing_to_write) RL_TRY(rl_check_arithmetic(call, "the launch geometry"));'
        yield "return rl_launch(call, code, &job);"


def _operation(op: str, left: str, right: str) -> str:
    return f"{_HELPERS[op]}(call, {left}, {right})"


def _is_address(param: Param) -> bool:
    return isinstance(param, DataPointer) or (isinstance(param, Var) and param.dtype == "handle")


def _integer_fields(param: Param) -> Iterator[tuple[str, str, str, IntLike]]:
    """For each extent and stride: when it counts, its name, its C value and its declaration."""
    name = param.name
    if isinstance(param, Shape):
        for axis, dim in enumerate(param.dims):
            yield "", f"{name}[{axis}]", f"p_{name}[{axis}]", dim
    elif isinstance(param, Tensor) and not isinstance(param, View):  # its layout stands for it
        for axis, extent in enumerate(param.shape):
            yield "", f"{name}.shape[{axis}]", f"p_{name}.shape[{axis}]", extent
        for axis, stride in enumerate(param.strides or ()):
            guard = f"if (rl_stride_matters(&p_{name}, {axis})) "
            yield guard, f"{name}.strides[{axis}]", f"p_{name}.strides[{axis}]", stride
