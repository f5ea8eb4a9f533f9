"""A child of `survey`: imports a [ridgeline] project, and lists its kernels."""

import json
import math
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from .. import settings
from ..arrays.routine import BY_TOKEN
from ..errors import PackageError, UnsupportedError
from ..hub import stand_in
from ..kernel.code import Code
from ..kernel.recording import recorder_in
from .child import reporting
from .provenance import RIDGELINE_FOLDER

MOST_DTYPE_COMBINATIONS = 256


@contextmanager
def _reading_only(folder: Path) -> Iterator[None]:
    """A path to the rest of the project also works from build/, so only users would see it fail."""
    allowed = [folder, Path(sys.prefix), Path(sys.base_prefix), RIDGELINE_FOLDER]

    def refuse(event: str, details: tuple[Any, ...]) -> None:
        if allowed and event == "open" and isinstance(details[0], str | Path):
            path = Path(os.path.normpath(details[0]))
            is_in_project = (
                path.is_relative_to(folder.parent.parent) and "site-packages" not in path.parts
            )
            if is_in_project and not any(map(path.is_relative_to, allowed)):
                raise PackageError(f"it reads {path}, and only {folder} is shipped")

    sys.addaudithook(refuse)
    try:
        yield
    finally:
        allowed.clear()  # a hook cannot be removed


def _import(folder: Path, submodules: list[str]) -> None:
    spec = spec_from_file_location(folder.name, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[folder.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    for name in submodules:  # the package may leave some until they are used
        import_module(f"{folder.name}.{name}")


def _list(code: Code) -> None:
    options = {name: dtype.options for name, dtype in code.interface.dtype_variables.items()}
    if (count := math.prod(map(len, options.values()))) > MOST_DTYPE_COMBINATIONS:
        raise PackageError(
            f"Kernel {code.interface.name}: expected at most {MOST_DTYPE_COMBINATIONS} "
            f"combinations of dtypes, got {count}"
        )
    recorder = recorder_in(settings.recording())
    for device, chosen in product(recorder.devices(code.backends), product(*options.values())):
        with suppress(UnsupportedError):  # clusters before Hopper; a call there says so too
            recorder.collect(code, device, dict(zip(options, chosen, strict=True)))


def main(
    folder: Path, submodules: list[str], dependencies: list[str], examples: str | None
) -> None:
    # A build does not download the packages that this one depends on.
    placeholders = {repo_id.lower(): MagicMock() for repo_id in dependencies}
    with reporting(folder, folder.parent.parent), stand_in.providing(placeholders):
        with _reading_only(folder):
            _import(folder, submodules)
        for routine in list(BY_TOKEN.values()):
            if isinstance(code := getattr(routine.record, "__self__", None), Code):
                _list(code)
        if examples:
            sys.argv = [examples]
            runpy.run_path(examples, run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *json.loads(sys.argv[2]))
