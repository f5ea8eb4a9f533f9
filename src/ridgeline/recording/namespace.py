"""The globals and built-ins that recorded code sees."""

import builtins
import operator
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .callees import gives_one_tensor
from .graph import UNKNOWN, Role, constant
from .symbols import Refusal, Symbol, node_of

if TYPE_CHECKING:
    from .recorder import Recorder

# These learn of an object only through its special methods, which a symbol has.
_TRANSPARENT = frozenset(
    """abs all any bool dict enumerate filter float frozenset int iter list map max min next pow
    range reversed set slice sorted str sum tuple zip Ellipsis AssertionError KeyError
    NotImplementedError RuntimeError TypeError ValueError
    """.split()  # noqa: SIM905
)


class Namespace(dict[str, Any]):
    """It stays empty, so that Python asks for each name."""

    def __init__(self, recorder: "Recorder", real: dict[str, Any]) -> None:
        self._recorder, self._real = recorder, real

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            return self._recorder.read(operator.getitem, constant(self._real), name)
        if name in _TRANSPARENT:
            return getattr(builtins, name)
        if own := getattr(self, f"_{name}", None):
            return own
        raise Refusal(f"uses {name}")

    def note_test(self, value: Any, singleton: Any) -> None:
        if type(value) is Symbol:
            self._recorder.note_test(node_of(value), singleton)

    def _len(self, x: Any) -> Any:
        return self._recorder.operate(len, x) if type(x) is Symbol else len(x)

    def _callable(self, x: Any) -> Any:
        return self._recorder.operate(callable, x) if type(x) is Symbol else callable(x)

    def _print(self, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.call(constant(print), args, kwargs)

    def _isinstance(self, x: Any, kinds: Any) -> bool:
        if type(x) is not Symbol:
            return bool(self._recorder.operate(issubclass, type(x), kinds))
        kind = node_of(x).kind
        if kind in (int, float) or (kind is Tensor and gives_one_tensor(node_of(x))):
            if self._recorder.operate(issubclass, kind, kinds):
                return True
            if kind is not Tensor or not self._recorder.operate(_has_kind_of_tensor, kinds):
                return False
        return bool(self._recorder.operate(isinstance, x, kinds))

    def _hasattr(self, x: Any, name: str) -> bool:
        return self._recorder.has(node_of(x), name) if type(x) is Symbol else hasattr(x, name)

    def _getattr(self, x: Any, name: str, default: Any = UNKNOWN) -> Any:
        if default is UNKNOWN:
            return getattr(x, name)
        if type(x) is Symbol and not self._recorder.knows(node_of(x), name):
            return self._recorder.add(getattr, (x, name, default), {}, Role.PURE)
        return getattr(x, name) if self._hasattr(x, name) else default

    def _super(self, *given: Any) -> Any:
        frame = sys._getframe(1)
        if not given:
            given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _Super(self._recorder, *given)


def _has_kind_of_tensor(kinds: Any) -> bool:
    listed = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", (kinds,))
    return not all(isinstance(kind, type) and not issubclass(kind, Tensor) for kind in listed)


class _Super:
    def __init__(self, recorder: "Recorder", start: Symbol, instance: Symbol) -> None:
        self._given = recorder, start, instance

    def __getattr__(self, name: str) -> Any:
        recorder, start, instance = self._given
        order = node_of(recorder.operate(type, instance)).value.__mro__
        for base in order[order.index(node_of(start).value) + 1 :]:
            if recorder.read(_defines, constant(base), name):
                method = recorder.read(getattr, constant(base), name)
                return lambda *args, **kwargs: method(instance, *args, **kwargs)
        raise AttributeError(name)


def _defines(kind: type, name: str) -> bool:
    return name in kind.__dict__
