"""`rl.Kernel`: a signature and its sources, callable on the arrays of any framework."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..arrays.routine import Routine
from ..errors import ArgumentTypeError, ArgumentValueError
from ..jit import build, nvrtc
from ..jit.sources import Constant
from ..spec.dtypes import dtype_name
from ..spec.expr import Var, variables
from ..spec.interface import Arg, Interface, integers_in
from ..spec.params import Param, Stream, Tensor
from ..system.cpu import instruction_set
from .binding import output_layouts
from .code import Code
from .cuda import Cuda
from .placement import call_on


def _routine(code: Code) -> Routine:
    interface = code.interface
    tensors = {i: param for i, param in enumerate(interface.params) if isinstance(param, Tensor)}
    sizing = {
        variable
        for tensor in tensors.values()
        if tensor.is_output
        for value in integers_in(tensor)
        for variable in variables(value)
    }
    integers_size_outputs = any(isinstance(p, Var) and p in sizing for p in interface.params)
    return Routine(
        interface.name,
        [param.name for param in interface.params],
        lambda *args: output_layouts(interface, args),
        code.record,
        results=[tensor.name for tensor in tensors.values() if tensor.access == "write"],
        also_written=[x.name for x in tensors.values() if x.access in ("update", "scratch")],
        unkeyed=(float,) if integers_size_outputs else (float, int),
        backends=code.backends,
        title=interface.text,
        lead=min(tensors, key=lambda i: tensors[i].is_output, default=0),
        has_owner=True,
    )


class Kernel:
    """A C function for CUDA, the CPU or both, behind a launcher that checks every call.

    A call takes `params`, and may leave the outputs out to have them allocated. It returns the
    "write" tensors: one, a tuple or None. With `device="cuda"` it takes NumPy arrays to a GPU and
    back.

    Args:
        name: The function's name in both sources.
        params: What Python passes, declared with `ridgeline.spec`.
        args: What the function receives: parameters, variables, expressions, or None for a null
            pointer. The default is the tensors, scalars and pointers, and then the variables.
        cuda: The CUDA source and its launch geometry.
        cpu: C11 source, as text or a `pathlib.Path`.
        constants: Macros by name, with int, float, bool or str values.
        include_dirs: Folders for `#include`.
    """

    def __init__(
        self,
        name: str,
        params: Sequence[Param],
        args: Sequence[Arg] | None = None,
        *,
        cuda: Cuda | None = None,
        cpu: str | Path | None = None,
        constants: Mapping[str, Constant] | None = None,
        include_dirs: Sequence[str | Path] = (),
    ) -> None:
        code = Code(Interface(name, params, args), cuda, cpu, constants or {}, include_dirs)
        self.__setstate__(code)

    def __getstate__(self) -> Code:
        return self.code

    def __setstate__(self, code: Code) -> None:
        self.code = code
        self.name = code.interface.name
        self.signature = code.interface.text
        self._routine = _routine(code)
        self._inputs = tuple(
            position
            for position, param in enumerate(code.interface.params)
            if not (isinstance(param, Tensor) and param.is_output)
        )

    def __call__(self, *args: Any, **named: Any) -> Any:
        names, inputs = self._routine.names, self._inputs
        if len(args) == len(names) and not named:
            return self._routine(*args)
        if "device" in named and "device" not in names:
            return self._call_on(named.pop("device"), args, named)
        positions = inputs if len(args) == len(inputs) else range(len(names))
        given = dict(zip(positions, args, strict=False))
        for name, value in named.items():
            if name not in names or names.index(name) in given:
                raise ArgumentTypeError(f"{self.signature}: unexpected or repeated argument {name}")
            given[names.index(name)] = value
        if len(args) > len(names) or any(position not in given for position in inputs):
            optional = f", or {len(names)} with the outputs" if len(inputs) < len(names) else ""
            raise ArgumentTypeError(
                f"{self.signature}: expected {len(inputs)} arguments{optional}, "
                f"got {len(args) + len(named)}"
            )
        return self._routine(*[given.get(position) for position in range(len(names))])

    def _call_on(self, device: object, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        call, interface = partial(self, *args, **named), self.code.interface
        if device is None:
            return call()
        if str(device) != "cpu" and any(isinstance(param, Stream) for param in interface.params):
            expected = "None, since the copies would not be on the kernel's Stream"
            raise ArgumentValueError(interface.refusal("device", expected, repr(device)))
        return call_on(device, self.signature, call, [*args, *named.values()])

    def compile(self, target: str, /, **dtypes: object) -> Mapping[str, int]:
        """Compiles without running, which needs no GPU.

        Args:
            target: "cpu", or a GPU architecture such as "sm_90a".
            **dtypes: A dtype for each dtype variable, by its name.

        Returns:
            For a GPU: `registers`, `spill_bytes`, `stack_bytes` and `shared_bytes`.
        """
        interface = self.code.interface
        backend = "cuda" if re.fullmatch(r"sm_[0-9]{2,3}[af]?", str(target)) else target
        if backend not in self.code.backends:
            expected = " or ".join(self.code.backends).replace("cuda", "a name such as sm_90a")
            raise ArgumentValueError(interface.refusal("target", expected, repr(target)))
        names = {name: dtype_name(dtype) for name, dtype in dtypes.items()}
        for name in names.keys() | interface.dtype_variables.keys():
            variable = interface.dtype_variables.get(name)
            if not variable or names.get(name) not in variable.options:
                expected = " or ".join(variable.options) if variable else "no such dtype variable"
                raise ArgumentTypeError(interface.refusal(name, expected, names.get(name)))
        if backend == "cuda":
            nvrtc.check_makes_cubins(target)  # PTX has no resources to report
        unit = self.code.unit(instruction_set() if target == "cpu" else target, names)
        return build.build(unit).resources

    def __repr__(self) -> str:
        return f"<Kernel {self.signature}>"
