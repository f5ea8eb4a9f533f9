"""When the layers of a class start to be replayed."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

# Recording a whole layer takes as long as replays gain in about this many calls.
CALLS_BEFORE_REPLAY = 32
_MOST_WATCHED = 128


def counter_of(x: Tensor) -> Tensor:
    """It has no elements, and its version counts the writes to `x`."""
    counter = x.detach()
    counter.data = x.new_empty(0)
    return counter


class Warmth:
    """Counts the calls, and meanwhile looks out for `x += layer(x)`.

    A replayed layer holds its input, so that would make a cycle, and lose values that it may need.
    """

    def __init__(self) -> None:
        self._calls, self._is_overwritten = 0, False
        self._inputs: deque[tuple[Tensor, int]] = deque(maxlen=_MOST_WATCHED)

    def is_enough(self, given: Sequence[Any], is_repeated: bool) -> bool:
        """For a call with these arguments, which may ask twice."""
        if self._calls <= CALLS_BEFORE_REPLAY and not is_repeated:
            self._calls += 1
            self._is_overwritten |= any(x._version != was for x, was in [*self._inputs])
            tracked = (x for x in given if type(x) is Tensor and x.grad_fn)
            self._inputs.extend([(counter_of(x), x._version) for x in tracked])
        return self._calls > CALLS_BEFORE_REPLAY and not self._is_overwritten
