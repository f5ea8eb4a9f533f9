"""The contenders of one case: each is verified, and those that pass are timed in turns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import AccuracyError
from .timing import Call, Sampler, device_clock, estimate, event_clock, host_clock, take_turns

_STATUS: dict[type, str] = {AccuracyError: "wrong", NotImplementedError: "not run"}


class Contest:
    """`results` has each contender's entry in a report, in the order that they entered."""

    def __init__(self, device: torch.device, is_captured: bool = True) -> None:
        self.results: dict[str, dict[str, Any]] = {}
        self._device, self._is_eager = device, device.type == "cuda" and not is_captured
        self._clocks: dict[str, Sampler] = {}
        self._host_clocks: dict[str, Sampler] = {}

    def enter(
        self, name: str, verify: Callable[..., None], calls: Sequence[Call], is_peer: bool
    ) -> bool:
        """Whether it passed. A peer that fails is recorded. If Ridgeline fails, that is raised."""
        try:
            verify(rounds_between=is_peer)
            self._clocks[name] = (
                event_clock(calls) if self._is_eager else device_clock(calls, self._device)
            )
        except Exception as error:
            if not is_peer:
                raise
            first_line = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200]
            self.results[name] = {"status": _STATUS.get(type(error), "fails"), "error": first_line}
            return False
        self.results[name] = {"status": "ok"}
        return True

    def time_the_host(self, name: str, call: Call, repeats: int) -> None:
        self._host_clocks[name] = host_clock(call, self._device, repeats)

    def run(self, rounds: int, **limits: Sampler) -> dict[str, float]:
        """Fills in the times, and returns the medians in seconds. `limits` take their turns too."""
        clocks = self._clocks | limits
        take_turns(clocks, 1)
        times = {name: estimate(samples) for name, samples in take_turns(clocks, rounds).items()}
        for name in self._clocks:
            self.results[name]["us"] = times[name].scaled(1e6)
        for name, samples in take_turns(self._host_clocks, rounds).items():
            self.results[name]["host_us"] = estimate(samples).scaled(1e6)
        return {name: time.median for name, time in times.items()}
