"""How commands print: results to standard output, progress to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")
]
RoundsOption = Annotated[int, typer.Option(min=1, max=1000, help="Turns for each contender.")]


def printable(text: object) -> str:
    """A publisher's text must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in str(text))


def progress(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    """The columns after the first `text_columns` hold figures, and align right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*map(str, row))
    # A narrow terminal may wrap a line, but no figure is cut short.
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)
