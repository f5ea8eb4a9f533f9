"""Compiles sources side by side, and adds them to a pack. `jit.packs` reads it."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import ArgumentValueError, PackageError, SetupError
from ..hub import files
from ..jit import build, cache, nvrtc, packs
from ..jit.unit import Binary, Source
from ..system import cuda, targets
from . import architectures
from .survey import survey
from .variant import Progress, archive_of

Binaries = dict[str, dict[str, Binary]]  # by target, then by entry

_SECONDS_BETWEEN_NEWS = 5


def _compile(source: Source) -> tuple[Binary, bool]:
    """Also says whether a compiler ran."""
    if source.kind != "cuda":
        (main, text), *others = source.files.items()
        pinned = {main: f'#include "ridgeline/old_glibc.h"\n#line 1\n{text}', **dict(others)}
        source = replace(source, files=pinned)
    unit = build.unit_of(source)
    cached = cache.load(unit)
    return cached or build.build(unit), not cached


def compile_all(sources: Iterable[Source], progress: Progress) -> tuple[Binaries, int]:
    """The binaries, and how many of them were not in the cache."""
    distinct = {(source.target, packs.entry_name(source)): source for source in sources}
    binaries: Binaries = {}
    compiled, told = 0, time.monotonic()
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        results = zip(distinct, pool.map(_compile, distinct.values()), strict=True)
        for done, ((target, entry), (binary, is_new)) in enumerate(results, 1):
            binaries.setdefault(target, {})[entry] = binary
            compiled += is_new
            if time.monotonic() - told > _SECONDS_BETWEEN_NEWS:
                progress(f"compiled {done} of {len(distinct)}")
                told = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
    return binaries, compiled


def _write_manifest(folder: Path, binaries: Binaries, compiler: Sequence[int]) -> None:
    listed = {
        target: {
            entry: [hashlib.sha256(binary.image).hexdigest(), binary.symbol]
            for entry, binary in entries.items()
        }
        for target, entries in binaries.items()
    }
    manifest = {"format": packs.FORMAT, "ridgeline": __version__, "nvrtc": compiler}
    text = json.dumps({**manifest, "targets": listed}, sort_keys=True)
    files.write(folder / packs.MANIFEST, text.encode())


def _contents(old: packs.Pack) -> Binaries:
    return {
        target: {entry: old.read(entry, target).binary for entry in entries}
        for target, entries in old.entries.items()
    }


def write_pack(folder: Path, binaries: Mapping[str, Mapping[str, Binary]]) -> None:
    """What the pack holds stays, and the manifest comes last, so it is whole at every moment."""
    if not (folder / packs.MANIFEST).exists():
        _write_manifest(folder, {}, ())
    old = packs.Pack(folder)
    merged = _contents(old)
    for target, entries in binaries.items():
        held = merged.setdefault(target, {})
        new = {entry: binary for entry, binary in entries.items() if entry not in held}
        held |= new
        if new and targets.is_cuda(target):
            images = {entry: binary.image for entry, binary in held.items()}
            files.write(folder / packs.file_name("", target), archive_of(images))
        elif new:
            for entry, binary in new.items():
                files.write(folder / packs.file_name(entry, target), binary.image)
    compiler = nvrtc.library().version if any(map(targets.is_cuda, binaries)) else ()
    _write_manifest(folder, merged, max(old.nvrtc, compiler))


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
        nvrtc.check_supports(target)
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
        _contents(packs.Pack(folder))  # damage shows now, and not after the command has run
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ArgumentValueError(
            f"--to: expected a new folder, an empty one or a pack, got {folder}"
        )
    progress(f"listing the kernels for {', '.join(wanted)}")
    sources = [use.source for use in survey(command, wanted)]
    if not sources:
        raise PackageError(f"it called no Ridgeline kernel that runs on {' or '.join(wanted)}")
    binaries, compiled = compile_all(sources, progress)
    with _alone_in(folder):
        write_pack(folder, binaries)
    kernels = {(source.target, source.key) for source in sources if source.kind != "launcher"}
    return {
        "format": 1,
        "path": str(folder),
        "kernels": {target: sum(own == target for own, _ in kernels) for target in wanted},
        "compiled": compiled,
        "bytes": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
    }
