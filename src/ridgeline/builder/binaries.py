"""Compiles sources side by side, and adds them to a pack. `jit.packs` reads it."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from .. import __version__
from ..hub import files
from ..hub.request import Progress
from ..jit import build, cache, nvrtc, packs
from ..jit.unit import Binary, Source
from ..system import targets
from .contents import archive_of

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


def binaries_in(old: packs.Pack) -> Binaries:
    return {
        target: {entry: old.read(entry, target).binary for entry in entries}
        for target, entries in old.entries.items()
    }


def write_pack(folder: Path, binaries: Mapping[str, Mapping[str, Binary]]) -> None:
    """What the pack holds stays, and the manifest comes last, so it is whole at every moment."""
    if not (folder / packs.MANIFEST).exists():
        _write_manifest(folder, {}, ())
    old = packs.Pack(folder)
    merged = binaries_in(old)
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
