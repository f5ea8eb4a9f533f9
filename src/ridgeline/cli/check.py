"""ridgeline check"""

from pathlib import Path

import typer

from .authoring import FolderArgument, ManylinuxOption, absolute, findings_in
from .output import JsonOption, print_json, printable


def check(
    folder: FolderArgument = Path(),
    manylinux: ManylinuxOption = "2_28",
    as_json: JsonOption = False,
) -> None:
    """Check built variants: metadata, imports, layers and ABI. It runs none of their code."""
    from ..builder import checks

    report = checks.check(checks.open_builds(absolute(folder)), manylinux)
    if as_json:
        print_json(report)
    else:
        names = ", ".join(variant["variant"] for variant in report["variants"])
        verdict = f"passed at {report['manylinux']}: {names}" if report["passed"] else "failed"
        print(printable("\n".join([*findings_in(report), verdict])))
    if not report["passed"]:
        raise typer.Exit(1)
