"""The base class of a package's benchmark scripts."""

from typing import Any


class Benchmark:
    """Each method `benchmark_<name>` is a workload, and gets an instance of its own.

    `setup_<name>`, or else `setup`, makes the inputs. The workload calls `self.kernel` and leaves
    its result in `self.out`. `verify_<name>`, if there is one, returns what that should be.
    """

    seed: int | None = None
    device: str = "cpu"
    kernel: Any = None
    out: Any = None

    def setup(self) -> None:
        """For the workloads with no `setup_<name>`."""
