"""`ridgeline build`: makes every variant aside, and only then puts them in place."""

import json
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import ArgumentValueError, SetupError
from ..hub.metadata import FILE_NAME, SIGNATURE, Metadata
from ..hub.request import Progress
from ..hub.symbols import write_symbols
from ..system.files import writing
from . import noarch
from .drafts import drafts_in, put_in_place
from .facts import digest_of, facts_of, intact_digest
from .project import Project
from .provenance import provenance
from .tables import guess
from .variant import Job, Skipped


def _planner(
    project: Project, architectures: Sequence[str], progress: Progress
) -> Callable[[str], Job]:
    if project.config.torch_noarch:
        return partial(noarch.job, project)
    if project.config.ridgeline:
        from .prebuilt import Planner

        return Planner(project, architectures, progress).job
    from .native.planning import job

    return partial(job, project, architectures, progress)


def _run(
    project: Project, jobs: Sequence[Job], drafts: Path, progress: Progress
) -> list[dict[str, Any]]:
    origin = provenance(project.folder)
    report, moves = [], list[Callable[[], object]]()
    for job in jobs:
        facts, target, draft = facts_of(project, job), drafts.parent / job.name, drafts / job.name
        draft.mkdir(parents=True)
        digest, compiled = intact_digest(target, facts["id"]), 0
        if not (is_unchanged := digest is not None):
            progress(f"building {job.name}")
            compiled = job.fill(draft, facts["id"])
            write_symbols(draft, Metadata.model_validate(facts))
            digest = digest_of(draft)
        metadata = json.dumps({**facts, "provenance": origin, "digest": digest}, indent=2) + "\n"
        (draft / FILE_NAME).write_text(metadata)
        if not is_unchanged:
            moves.append(partial(put_in_place, draft, target))
        elif (target / FILE_NAME).read_text() != metadata:
            moves.append(partial((target / SIGNATURE).unlink, missing_ok=True))
            moves.append(partial(shutil.move, draft / FILE_NAME, target / FILE_NAME))
        report.append(
            {
                "variant": job.name,
                "backend": job.backend,
                "archs": list(job.archs),
                "id": facts["id"],
                "path": str(target),
                "status": "unchanged" if is_unchanged else "built",
                "compiled": compiled,
            }
        )
    for move in moves:
        move()
    return report


def build(
    project: Project, backends: Sequence[str], architectures: Sequence[str], progress: Progress
) -> dict[str, Any]:
    """A back end that cannot be built is skipped, unless it is among `backends`."""
    listed = project.config.general.backends
    for backend in backends:
        if backend not in listed:
            problem = f"general.backends has no {backend!r}"
            raise ArgumentValueError(f"--backend: {problem}. {guess(backend, listed)}")
    project.check_python_folder()
    plan, jobs, skipped = _planner(project, architectures, progress), [], {}
    for backend in dict.fromkeys(backends or listed):
        try:
            jobs.append(plan(backend))
        except Skipped as reason:
            skipped[backend] = str(reason)
    if skipped and (backends or not jobs):
        raise SetupError("\n".join(f"{b} cannot be built: {why}" for b, why in skipped.items()))

    output = project.folder / "build"
    with writing(output), project.work_lock(), drafts_in(output) as drafts:
        variants = _run(project, jobs, drafts, progress)
    others = set(drafts.parent.glob("[!.]*/")) - {Path(each["path"]) for each in variants}
    return {
        "format": 1,
        "variants": variants,
        "kept": sorted(map(str, others)),
        "skipped": [{"backend": backend, "reason": why} for backend, why in skipped.items()],
    }
