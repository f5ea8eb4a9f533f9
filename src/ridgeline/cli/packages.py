"""The options that the commands for packages share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import ArgumentValueError

if TYPE_CHECKING:
    from ..hub.request import Request


def _version(text: str) -> int | None:
    if text != "latest" and not text.isdecimal():
        raise typer.BadParameter(f"expected a number from 0 up, or latest, got {text!r}")
    return None if text == "latest" else int(text)


PackageArgument = Annotated[
    str, typer.Argument(metavar="REPO_OR_PATH", help="owner/name, owner/name@v1, or a folder.")
]
ProjectArgument = Annotated[Path, typer.Argument(help="The folder that holds pyproject.toml.")]
VersionOption = Annotated[
    int | None,
    typer.Option(
        parser=_version, metavar="N", help="A package's major version. The default is `latest`."
    ),
]
RevisionOption = Annotated[
    str | None, typer.Option("--revision", "--branch", help="A package's branch, tag or commit.")
]
RepoTypeOption = Annotated[str, typer.Option(help="kernel, or model for an older repository.")]
TrustOption = Annotated[
    list[str] | None,
    typer.Option(metavar="REPO", help="Accept this repository's code; may be repeated."),
]
TrustAllOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Accept the code of every publisher.")
]
CheckOption = Annotated[bool, typer.Option(help="Verify a package's results before timing them.")]


def trust_of(listed: list[str] | None, everyone: bool) -> bool | frozenset[str]:
    from ..hub.request import as_trust

    return as_trust(everyone or listed or False)


def source_of(subject: "Request | Path") -> dict[str, str]:
    """As the reports of `kernels` name a package."""
    if isinstance(subject, Path):
        return {"path": str(subject)}
    return {"repo_id": subject.repo_id, "revision": subject.ref}


def subject_of(
    text: str, version: int | None, revision: str | None, repo_type: str
) -> "Request | Path":
    """A folder that exists wins over a repository of the same name."""
    from ..hub.request import Request, as_path
    from ..hub.store import version_of
    from ..hub.survey import every_version

    path = as_path("REPO_OR_PATH", text)
    if path.exists() or text.startswith((".", "/", "~")) or text.partition("@")[0].count("/") != 1:
        if version is not None or revision:
            raise ArgumentValueError(f"--version and --revision apply to owner/name, not to {path}")
        return path
    repo_id, _, ref = text.partition("@")
    if ref and (version is not None or revision):
        raise ArgumentValueError(f"expected @{ref} or else --version or --revision, got both")
    if ref:
        version, revision = version_of(ref), None if version_of(ref) is not None else ref
    if version is None and revision is None:
        return every_version(repo_id, repo_type)[-1]
    return Request(repo_id, version, revision, repo_type)
