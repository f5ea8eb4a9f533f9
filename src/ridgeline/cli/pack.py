"""ridgeline pack"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ArgumentValueError
from .authoring import ArchOption, absolute
from .output import JsonOption, print_json, printable, progress

_DTYPES = ("bfloat16", "float16", "float32")


def pack(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="After --. It runs once, with or without a GPU."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A language model's Hub id or folder, in place of a command.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="The model's; may be repeated. The default is its own.")
    ] = None,
    arch: ArchOption = None,
    to: Annotated[
        Path, typer.Option(metavar="DIR", help="The pack. One that exists is added to.")
    ] = Path("ridgeline-pack"),
    as_json: JsonOption = False,
) -> None:
    """Compile ahead of time what a command or a model uses.

    The kernels go into a folder for RIDGELINE_PACK.
    """
    from ..builder import packing, survey

    if bool(command) == bool(model):
        raise ArgumentValueError(
            "expected either a command, as in `ridgeline pack -- python serve.py`, or --model"
        )
    if dtype and not (model and set(dtype) <= set(_DTYPES)):
        raise ArgumentValueError(f"--dtype: expected --model, and one of {', '.join(_DTYPES)}")
    child = command or survey.own_script("list_model", model, *dtype or ())
    report = packing.pack(child, absolute(to), arch or [], progress)
    if as_json:
        print_json(report)
        return
    counts = ", ".join(f"{count} for {target}" for target, count in report["kernels"].items())
    print(f"packed kernels: {counts}; the pack is {report['bytes'] / 2**20:.1f} MiB")
    print(printable(f"export RIDGELINE_PACK={shlex.quote(report['path'])}"))
