"""`ridgeline pack`: runs a command, and adds the kernels that it uses to a pack."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import ArgumentValueError, PackageError, SetupError
from ..hub.request import Progress
from ..jit import nvrtc, packs
from ..system import cuda, targets
from ..system.files import writing
from . import architectures
from .binaries import binaries_in, compile_all, write_pack
from .survey import survey


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, so that the pack holds no file for it."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _targets(names: Sequence[str]) -> list[str]:
    capabilities, sets = architectures.split(names)
    if capabilities or sets:
        wanted = [*dict.fromkeys(map(architectures.cubin_target, capabilities)), *sets]
    else:
        try:
            wanted = sorted({cuda.gpu(index).architecture for index in range(cuda.gpu_count())})
        except SetupError:
            wanted = []
    for target in filter(targets.is_cuda, wanted):
        nvrtc.check_makes_cubins(target)
    return wanted or architectures.cpu_targets()


def pack(
    command: Sequence[str], folder: Path, names: Sequence[str], progress: Progress
) -> dict[str, Any]:
    wanted = _targets(names)
    if os.pathsep in str(folder):
        raise ArgumentValueError(
            f"--to: expected a path with no {os.pathsep!r}, which separates the folders in "
            f"RIDGELINE_PACK, got {folder}"
        )
    if (folder / packs.MANIFEST).exists():
        binaries_in(packs.Pack(folder))  # damage shows now, and not after the command has run
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ArgumentValueError(
            f"--to: expected a new folder, an empty one or a pack, got {folder}"
        )
    progress(f"listing the kernels for {', '.join(wanted)}")
    sources = [use.source for use in survey(command, wanted)]
    if not sources:
        raise PackageError(f"it called no Ridgeline kernel that runs on {' or '.join(wanted)}")
    binaries, compiled = compile_all(sources, progress)
    with writing(folder), _alone_in(folder):
        write_pack(folder, binaries)
    kernels = {(source.target, source.key) for source in sources if source.kind != "launcher"}
    return {
        "format": 1,
        "path": str(folder),
        "kernels": {target: sum(own == target for own, _ in kernels) for target in wanted},
        "compiled": compiled,
        "bytes": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
    }
