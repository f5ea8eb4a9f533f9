"""ridgeline init"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from .authoring import absolute
from .output import JsonOption, print_json, printable


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The new project's folder.")],
    name: Annotated[
        str | None, typer.Option(help="The package's name. The default is the folder's.")
    ] = None,
    repo_id: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Where it will be published.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Start a kernel package.

    It gets a kernel for CUDA and the CPU, a layer, a test and a benchmark.
    """
    from ..builder import scaffold

    path = absolute(folder)
    written = scaffold.init(path, name, repo_id)
    if as_json:
        print_json({"format": 1, "path": str(path), "files": written})
        return
    print(printable("\n".join(str(folder / file) for file in written)))
    print(printable(f"\nNext: ridgeline build {shlex.quote(str(folder))}"))
