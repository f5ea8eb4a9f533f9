"""A child of `survey`: imports a [ridgeline] project, and lists its kernels."""

import json
import math
import runpy
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product
from pathlib import Path
from unittest.mock import MagicMock

from .. import settings
from ..arrays.routine import BY_TOKEN
from ..errors import PackageError, UnsupportedError
from ..hub import stand_in
from ..kernel.code import Code
from ..kernel.recording import recorder_in
from .child import reporting

MOST_DTYPE_COMBINATIONS = 256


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
        _import(folder, submodules)
        for routine in list(BY_TOKEN.values()):
            if isinstance(code := getattr(routine.record, "__self__", None), Code):
                _list(code)
        if examples:
            runpy.run_path(examples, run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *json.loads(sys.argv[2]))
