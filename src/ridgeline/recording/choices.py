"""What tells one run of a forward from another, and how a run asks to start again."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn


class Test(NamedTuple):
    """`value is singleton`"""

    place: int  # of the value, among the run's unknowns
    singleton: Any


@dataclass(frozen=True)
class Choices:
    """`paths.py` varies them."""

    # What may be fused in a member, or None if a call of it does more than run its forward.
    access: Callable[[nn.Module], tuple[str, ...] | None]
    opens: Callable[[nn.Module], bool]  # whether to follow a call into this member
    training: bool | None = None  # to pretend that every module is in this mode
    pure: Collection[Any] = ()  # callees that are known to change nothing
    # A pure `function(x, module)` to note in place of a call of that module. It gives False if
    # there is none as things stand, and None if there never is.
    operation_for: Callable[[nn.Module], Any] = lambda _: None
    # Whether an opaque call of that callee is known to change nothing that it is given.
    only_reads: Callable[[Any], bool] = lambda _: False
    calculations: Collection[Any] = ()  # more callees whose results, and their fields, are read
    answers: dict[Hashable, bool] = field(default_factory=dict)  # to questions on the arguments
    followed: dict[Hashable, bool] = field(default_factory=dict)  # calls that go the other way
    replaced: dict[int, Any] = field(default_factory=dict)  # singletons in place of unknown values
    mattered: tuple[bool, ...] = ()  # which calls the run that this one repeats chose to follow
    fillers: int = 0  # items that follow each starred sequence
    dtypes_differ: bool = True  # where the code compares a result's dtype with another


class Retry(BaseException):
    """The run may get further if a call that was followed is opaque, or the other way round."""

    def __init__(self, callee: Hashable, is_followed: bool) -> None:
        self._change = {callee: is_followed}

    def applied_to(self, choices: Choices) -> Choices:
        return replace(choices, followed=choices.followed | self._change)
