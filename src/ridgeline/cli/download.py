"""ridgeline download"""

from pathlib import Path
from typing import Annotated

import typer

from . import packages
from .output import JsonOption, print_json, progress


def download(
    project: packages.ProjectArgument = Path(),
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also fill a folder for RIDGELINE_MIRROR.")
    ] = None,
    variant: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Such as '*cu13*', for another system; may be repeated."
        ),
    ] = None,
    all_variants: Annotated[bool, typer.Option("--all-variants", help="For every system.")] = False,
    trust: packages.TrustOption = None,
    trust_all: packages.TrustAllOption = False,
    as_json: JsonOption = False,
) -> None:
    """Download and verify the kernel packages in a project's lock."""
    from ..hub import downloading

    patterns = ["*"] if all_variants else variant or []
    mirror, trusted = to and to.expanduser().absolute(), packages.trust_of(trust, trust_all)
    report = downloading.download(project.absolute(), trusted, patterns, mirror, progress)
    if as_json:
        print_json({"format": 1, "packages": report})
        return
    for package in report:
        for path in package["variants"].values():
            print(path)
