"""One contender on one job, in a process that jobs.py starts."""

import gc
import os
import time
from typing import Any

import torch
from job_kinds import OURS, Step
from remote import serve

import ridgeline as rl
from ridgeline.bench import machine
from ridgeline.bench.timing import wall_clock

CONTEXT_BYTES = 2**30  # what a process holds on a GPU beside its tensors
# A contender may change its ways after some steps, and those are what is verified and timed.
WARM_UP_CALLS, WARM_UP_SECONDS = 16, 2.0


class Worker:
    """It touches the device only from `start` on, and between calls it keeps only what it must."""

    def __init__(self, job: Step, contender: str, device: str) -> None:
        from transformers import modeling_utils  # noqa: F401 (slow, so all import it together)

        self.job, self.contender, self.device = job, contender, torch.device(device)
        self.on_gpu = self.device.type == "cuda"

    def _release(self) -> None:
        if self.on_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    def start(self) -> dict[str, Any]:
        """Times the first call, with what the contender does before it. Then the warm results."""
        machine.pick_device(str(self.device))
        self.model, inputs = self.job.load(self.device)
        self.step = self.job.step(self.model, inputs)
        applying = wall_clock([lambda: self.job.apply(self.contender, self.model)], self.device)()
        found: dict[str, Any] = {
            "apply_s": applying,
            "first_call_s": applying + wall_clock([self.step], self.device)(),
        }
        rehearsal = self.job.rehearsal(self.model, inputs, self.step)
        end = time.monotonic() + WARM_UP_SECONDS
        for _ in range(WARM_UP_CALLS):
            if time.monotonic() < end:
                wall_clock([rehearsal], self.device)()
        found["results"] = self.job.results(self.model, inputs)
        if self.contender == OURS:
            found["swapped"] = sum(entry.swapped for entry in rl.kernel_report(self.model))
        self._release()
        return found

    def memory(self) -> tuple[int, int, int] | None:
        """On a GPU: the bytes that it holds at rest, those that a call adds, and those free."""
        if not self.on_gpu:
            return None
        held, most = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
        return held + CONTEXT_BYTES, most - held, torch.cuda.mem_get_info()[0]

    def turn(self, calls: int) -> tuple[list[float], float]:
        """The milliseconds of a step in each call, and the peak GiB of an untimed call before."""
        peak = machine.peak_bytes(self.model, self.step, self.device)
        clock = wall_clock([self.step], self.device)
        times = [1e3 * clock() / self.job.steps_a_call for _ in range(calls)]
        self._release()
        return times, peak / 2**30


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would announce itself
    serve(Worker)
