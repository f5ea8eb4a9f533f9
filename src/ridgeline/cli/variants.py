"""ridgeline variants"""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import ArgumentValueError
from . import packages
from .output import JsonOption, print_json, printable


def variants(
    package: packages.PackageArgument,
    version: packages.VersionOption = None,
    revision: packages.RevisionOption = None,
    all_versions: Annotated[bool, typer.Option("--all-versions", help="List each one.")] = False,
    only_compatible: Annotated[
        bool, typer.Option("--only-compatible", help="Leave out those that do not fit.")
    ] = False,
    repo_type: packages.RepoTypeOption = "kernel",
    as_json: JsonOption = False,
) -> None:
    """List a kernel package's builds, and why each fits or does not."""
    from ..hub.survey import every_version, survey
    from ..system.host import detect

    host, subject = detect(), packages.subject_of(package, version, revision, repo_type)
    subjects = [subject]
    if all_versions:
        if isinstance(subject, Path) or "@" in package or version is not None or revision:
            raise ArgumentValueError("--all-versions takes owner/name, with no version or revision")
        subjects = [*every_version(subject.repo_id, repo_type)]
    reports = []
    for subject in subjects:
        found = survey(subject, host)
        reasons = {str(v.variant): getattr(v, "reason", None) for v in found.verdicts}
        rows = [
            {"variant": name, "fits": not why, "reason": why}
            | {"compatible": not why, "preferred": not (why or position)}
            for position, (name, why) in enumerate(reasons.items())
        ]
        reports.append(
            {
                "package": str(subject),
                "version": getattr(subject, "version", None),
                **packages.source_of(subject),
                "commit": found.builds.repo_info and found.builds.repo_info.revision,
                "variants": [row for row in rows if row["fits"] or not only_compatible],
            }
        )
    if as_json:
        as_kernels = {"repo_id": getattr(subject, "repo_id", None), "revisions": reports}
        print_json({"format": 1, "system": str(host), "packages": reports} | as_kernels)
        return
    print(f"This system: {host}")
    for report in reports:
        _print_report(report)


def versions(package: packages.PackageArgument) -> None:
    """The same as `variants --all-versions`."""
    variants(package, all_versions=True)


def _print_report(report: dict[str, Any]) -> None:
    print(f"\n{report['package']}")
    width = max((len(row["variant"]) for row in report["variants"]), default=0)
    for row in report["variants"]:
        verdict = row["reason"] or "fits" + ", and is preferred" * row["preferred"]
        print(printable(f"  {row['variant']:{width}}  {verdict}"))
    if not report["variants"]:
        print("  no variant fits")
