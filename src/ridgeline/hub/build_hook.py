"""A setuptools hook that copies a project's lock into its wheel, where `lockfile=None` finds it."""

from pathlib import Path
from typing import Any

LOCK_NAME = "kernels.lock"
HASHES_SUFFIX = ".hashes"


def copy_lock(command: Any, name: str, target: str) -> None:
    source = Path(name)
    text = source.read_text(encoding="utf-8") if source.is_file() else ""
    command.write_or_delete_file(name, target, text)
