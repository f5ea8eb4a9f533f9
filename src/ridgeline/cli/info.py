"""ridgeline info"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import packages
from .output import JsonOption, print_json, printable

if TYPE_CHECKING:
    from ..hub.survey import Node


def info(
    package: packages.PackageArgument,
    version: packages.VersionOption = None,
    revision: packages.RevisionOption = None,
    repo_type: packages.RepoTypeOption = "kernel",
    dep_tree: Annotated[
        bool, typer.Option("--dep-tree", help="Also show what its dependencies depend on.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Describe a kernel package, without running its code."""
    from ..hub.survey import dependency_tree, survey
    from ..hub.variants import VariantAccepted
    from ..system.host import detect

    subject = packages.subject_of(package, version, revision, repo_type)
    found = survey(subject, detect(), with_metadata=True)
    assert found.described
    (variant, metadata), origin = found.described, found.builds.repo_info
    backends = {v.variant.backend.name for v in found.verdicts if v.variant.backend}
    accepted = [str(v.variant) for v in found.verdicts if isinstance(v, VariantAccepted)]
    report = {
        "format": 1,
        "package": str(subject),
        **packages.source_of(subject),
        "commit": origin and origin.revision,
        **metadata.model_dump(include={"name", "version", "license", "upstream", "source"}),
        "python_depends": metadata.python_depends,
        "kernel_depends": [str(dependency.request) for dependency in metadata.kernel_depends],
        "kernels_minver": metadata.kernels_minver,
        "backends": sorted(backends or {metadata.backend.backend_type}),
        "variant": variant,
        "fits": variant in accepted,
        "archs": metadata.backend.archs or [],
        "has_digest": metadata.digest is not None,
        "provenance": metadata.provenance and metadata.provenance.model_dump(),
    }
    tree = dependency_tree(subject, metadata, detect()) if dep_tree else None
    if as_json:
        print_json(report | ({"dependency_tree": _nested(tree)} if tree else {}))
        return
    _print_report(report)
    if tree:
        print(printable("\n".join(["", *_drawn(tree)])))


def _nested(node: "Node") -> dict[str, Any]:
    pairs = zip(node.metadata.kernel_depends, node.below, strict=True)
    return {dependency.repo_id: _nested(below) for dependency, below in pairs}


def _drawn(node: "Node") -> Iterator[str]:
    needs = ", ".join(node.metadata.python_depends)
    yield f"{node.subject}" + f" (Python: {needs})" * bool(needs)
    for below in node.below:
        first, rest = ("`-- ", "    ") if below is node.below[-1] else ("|-- ", "|   ")
        for index, line in enumerate(_drawn(below)):
            yield (rest if index else first) + line


def _git_state(state: dict[str, Any] | None) -> str:
    if not state:
        return ""
    return " ".join(
        filter(None, (state.get("version"), state["commit"], "(dirty)" * state["dirty"]))
    )


def _print_report(report: dict[str, Any]) -> None:
    provenance = report["provenance"] or {}
    lines = {
        **{key: report[key] for key in ("package", "commit", "name")},
        "version": str(report["version"]),
        "licence": report["license"],
        "upstream": report["upstream"],
        "source": report["source"],
        "Python dependencies": ", ".join(report["python_depends"]),
        "kernel dependencies": ", ".join(report["kernel_depends"]),
        "oldest client": report["kernels_minver"],
        "back ends": ", ".join(report["backends"]),
        "variant": report["variant"] + " (it does not fit this system)" * (not report["fits"]),
        "GPU architectures": ", ".join(report["archs"]),
        "digest": "yes" if report["has_digest"] else "no",
        "built from": _git_state(provenance.get("kernel")),
        "builder": _git_state(provenance.get("kernel_builder")),
    }
    for label, value in lines.items():
        print(f"{label:21}{printable(' '.join((value or '-').splitlines()))}")
