"""ridgeline lock"""

from pathlib import Path

from . import packages
from .output import JsonOption, print_json, progress


def lock(
    project: packages.ProjectArgument = Path(),
    trust: packages.TrustOption = None,
    trust_all: packages.TrustAllOption = False,
    as_json: JsonOption = False,
) -> None:
    """Pin a project's kernel packages in kernels.lock.

    Their dependencies are pinned too.
    """
    from ..hub import locking

    done = locking.lock(project.absolute(), packages.trust_of(trust, trust_all), progress)
    if not as_json:
        print(f"locked {len(done.entries)} package(s) in {done.path}")
        return
    entries = [
        {"package": str(entry.request), "commit": entry.commit, "direct": entry.is_direct}
        for entry in done.entries
    ]
    print_json({"format": 1, "lock": str(done.path), "packages": entries})
