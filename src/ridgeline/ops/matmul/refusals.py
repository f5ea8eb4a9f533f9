"""Errors of the planning code, which serves every product and so does not know the op's name."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import ArgumentValueError


class Refusal(ArgumentValueError):
    """Its message lacks the op until it passes through `naming`."""

    subject = ""


class Misfit(Refusal):
    """A config cannot serve this product on this GPU."""

    subject = "config: "


@contextmanager
def naming(op: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        error.args = (f"{op}: {error.subject}{error}",)
        raise
