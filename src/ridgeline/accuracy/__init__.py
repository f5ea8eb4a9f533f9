"""The one numerical checker, for tests, benchmarks and `kernelize`."""

from .checks import Reference, check_close, check_no_worse, random_rows, relative_error

__all__ = ["Reference", "check_close", "check_no_worse", "random_rows", "relative_error"]
