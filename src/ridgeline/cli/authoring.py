"""What the commands for authors share."""

from pathlib import Path
from typing import Annotated, Any

import typer

FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder.")]
ArchOption = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="ARCH", help="Such as sm_90a, 8.0 or cpu; may be repeated."),
]
ManylinuxOption = Annotated[
    str, typer.Option(metavar="2_N", help="The oldest glibc that the libraries have to load on.")
]


def absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def findings_in(report: dict[str, Any]) -> list[str]:
    return [
        f"{finding['severity']}: {variant['variant']}: {finding['check']}: {finding['message']}"
        for variant in report["variants"]
        for finding in variant["findings"]
    ]
