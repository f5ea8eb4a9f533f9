"""What recorded code holds in place of every object. Each use of one is told to the recorder."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from .graph import Node, Role

if TYPE_CHECKING:
    from .recorder import Recorder

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
_OTHERS = "eq ne lt le gt ge neg pos abs invert getitem setitem".split()  # noqa: SIM905
IN_PLACE = {operator.setitem, *(getattr(operator, f"i{name}") for name in _ARITHMETIC)}


class Refusal(BaseException):
    """The code does what cannot be recorded. The message goes on from "it"."""


class Symbol:
    __slots__ = ("_ridgeline_node", "_ridgeline_recorder")
    _ridgeline_node: Node
    _ridgeline_recorder: "Recorder"

    def __init__(self, recorder: "Recorder", node: Node) -> None:
        object.__setattr__(self, "_ridgeline_recorder", recorder)
        object.__setattr__(self, "_ridgeline_node", node)

    def __getattr__(self, name: str) -> Any:
        if name == "keys":
            return self._ridgeline_recorder.keys(self._ridgeline_node, sys._getframe(1))
        return self._ridgeline_recorder.attribute(self._ridgeline_node, name)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise Refusal(f"sets the attribute {name!r}")

    __delattr__ = __setattr__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._ridgeline_recorder.call(self._ridgeline_node, args, kwargs)

    def __bool__(self) -> bool:
        return self._ridgeline_recorder.decide(self._ridgeline_node)

    def __contains__(self, item: Any) -> bool:
        return bool(self._ridgeline_recorder.operate(operator.contains, self, item))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ridgeline_recorder.items(self._ridgeline_node, sys._getframe(1)))

    def __len__(self) -> int:
        if self._ridgeline_node.role is not Role.STATE:
            raise TypeError("the length is not known")  # which Python's own guesses at it expect
        return operator.index(self._ridgeline_recorder.operate(len, self))


def node_of(symbol: Symbol) -> Node:
    return symbol._ridgeline_node


def _operating(function: Callable[..., Any], *, is_reflected: bool = False) -> Any:
    def method(self: Symbol, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        return self._ridgeline_recorder.operate(function, *operands)

    return method


def _converting(function: Callable[..., Any]) -> Any:
    def method(self: Symbol, *others: Any) -> Any:
        return function(self._ridgeline_recorder.force(self._ridgeline_node), *others)

    return method


for _name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(Symbol, f"__{_name}__", _operating(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(
        Symbol, f"__r{_name}__", _operating(getattr(operator, f"__{_name}__"), is_reflected=True)
    )
for _function in (int, float, str, repr, format, hash, operator.index):
    setattr(Symbol, f"__{_function.__name__}__", _converting(_function))
