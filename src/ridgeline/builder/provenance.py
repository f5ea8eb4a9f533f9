"""The commits that a build was made from."""

import json
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import __version__

RIDGELINE_FOLDER = Path(__file__).parent.parent


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")


def _state(folder: Path, witness: str) -> dict[str, Any]:
    """Nothing unless git tracks `witness`: the folder may just lie inside another's checkout."""
    with suppress(OSError, subprocess.CalledProcessError):
        _git(folder, "ls-files", "--error-unmatch", witness)
        changes = _git(folder, "status", "--porcelain", "-unormal", "--", ".", ":(exclude)build")
        return {"commit": _git(folder, "rev-parse", "HEAD").strip(), "dirty": bool(changes)}
    return {}


def _installed_commit() -> dict[str, Any]:
    """pip notes it for an install from a git URL."""
    for found in metadata.distributions(name="ridgeline", path=[str(RIDGELINE_FOLDER.parent)]):
        origin = json.loads(found.read_text("direct_url.json") or "{}").get("vcs_info", {})
        if origin.get("vcs") == "git":
            return {"commit": origin["commit_id"], "dirty": False}
    return {}


def provenance(project: Path) -> dict[str, Any]:
    builder = _state(RIDGELINE_FOLDER, "__init__.py") or _installed_commit()
    kernel = _state(project, "build.toml")
    return {
        "kernel-builder": {"version": f"ridgeline-{__version__}", **builder},
        **({"kernel": kernel} if kernel else {}),
    }
