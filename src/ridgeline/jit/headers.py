"""Which headers a binary was made from, so that it can be seen to be current with no compiler.

The compiler lists the files that it read, but not those that it looked for in vain. So each name
that it may have looked up is watched in every folder that it searches, and a header that appears
ahead of another counts as a change.
"""

# A first call looks at a thousand paths, for which pathlib would take milliseconds.
# ruff: noqa: PTH112, PTH113, PTH118, PTH119, PTH120
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# No compiler reports these questions. The first group marks a mere mention, which asks nothing.
_HAS_INCLUDE = re.compile(
    rb'(def\w*[\s(]*|/[/*]\s*)?__has_(?:include|embed)\w*(?:\s*\(\s*["<]([^">\n\0]+)[">])?'
)
_SECOND = 10**9
_OURS = os.path.join(Path(__file__).parents[1], "")

# The index of an include folder and a path below it, so that the folder may move; or None and a
# path that stands alone.
Place = tuple[int | None, str]


@dataclass(frozen=True)
class Headers:
    """`digest` stands for which of `names` exist in which of `places`, and for what they hold."""

    names: Sequence[str]
    places: Sequence[Place]
    digest: str = ""

    def files(
        self, folders: Sequence[Path], once_below: str | None = None
    ) -> Iterator[tuple[str, str, bytes]]:
        """Those that exist: a label that does not depend on where `folders` are, a path, a digest.

        A process looks only once at the paths that start with `once_below`.
        """
        for index, place in self.places:
            folder = os.path.join(folders[index], place) if index is not None else place
            is_fixed = once_below is not None and folder.startswith(once_below)
            start = os.path.join(folder, "")
            for name in self.names if is_fixed or os.path.isdir(folder) else ():
                # To join each would take most of the time.
                path = name if name.startswith("/") else start + name
                is_inside = is_fixed and path.startswith(once_below or "") and ".." not in name
                if digest := (_first_digest if is_inside else _digest)(path):
                    yield f"{index}:{place}:{name}", path, digest

    def as_now(self, folders: Sequence[Path], once_below: str | None = None) -> "Headers":
        state = hashlib.sha256()
        for label, _, digest in self.files(folders, once_below):
            state.update(os.fsencode(label) + digest)
        return replace(self, digest=state.hexdigest()[:32])

    def is_current(self, folders: Sequence[Path], is_launcher: bool = False) -> bool:
        """Like its Python, Ridgeline's own headers are read once. So are all of a launcher's."""
        try:
            return self.as_now(folders, "" if is_launcher else _OURS).digest == self.digest
        except (OSError, IndexError):
            return False


def _digest(path: str) -> bytes | None:
    is_there = os.access(path, os.R_OK) and os.path.isfile(path)
    return hashlib.sha256(Path(path).read_bytes()).digest() if is_there else None


_first_digest = cache(_digest)


def _tails(path: str, folders: Mapping[T, str]) -> list[tuple[str, T]]:
    """The path from each folder that holds it, innermost first. The folders end in a slash."""
    found = [(path[len(start) :], key) for key, start in folders.items() if path.startswith(start)]
    return sorted(found, key=lambda tail: len(tail[0]))


def _changed_since(path: Path, started_ns: int) -> bool:
    """Unlike the time of modification, the time of change cannot be set back."""
    changed = max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns)
    return changed + (0 if changed % _SECOND else 2 * _SECOND) > started_ns  # some keep seconds


def watch(
    read: Sequence[str],
    texts: Sequence[bytes],
    folders: Sequence[Path],
    own_count: int,
    searched: Sequence[str],
    started_ns: int,
) -> tuple[Headers, Headers] | None:
    """The kernel's own headers, and the toolchain's. None if a change could go unseen.

    Args:
        read: The headers that the compiler read.
        texts: The sources that it was given.
        folders: The include folders that it was given.
        own_count: How many of those, from the first, are the kernel's and not the toolchain's.
        searched: The folders that it added to them.
        started_ns: When it started.
    """
    given: dict[Place, Path] = {(index, ""): folder for index, folder in enumerate(folders)}
    given |= {(None, place): Path(place) for place in searched if Path(place) not in folders}
    bases = {place: os.path.join(folder.absolute(), "") for place, folder in given.items()}
    own, system = set([*bases][:own_count]), set([*bases][own_count:])
    found: dict[str, str] = {}  # by path, the part below the innermost folder
    for path in {str(Path(path).absolute()) for path in read}:
        alone = os.path.basename(path), (None, os.path.dirname(path))
        found[path], (index, place) = next(iter(_tails(path, bases)), alone)
        if (index, place) not in system:
            own.add((index, place or os.path.dirname(found[path])))
            texts = [*texts, Path(path).read_bytes()]
    text = re.sub(rb"\\\r?\n", b"", b"\n".join(texts))
    # A header may be named from any folder on its way. One further out shows in the text.
    starts = {f: f for f in ("", *bases.values(), *(f"{os.path.dirname(p)}/" for p in found))}
    names = {
        name
        for path, tail in found.items()
        for name, _ in _tails(path, starts)
        if len(name) <= len(tail) or os.fsencode(name) in text
    }
    for mention, name in _HAS_INCLUDE.findall(text):
        if not (mention or name):  # a macro gives the name
            return None
        names |= {os.fsdecode(name)} - {""}
    ours, theirs = (
        Headers(sorted(names), sorted(places, key=str)).as_now(folders) for places in (own, system)
    )
    watched = [*found, *(path for h in (ours, theirs) for _, path, _ in h.files(folders))]
    return (
        None if any(_changed_since(Path(path), started_ns) for path in watched) else (ours, theirs)
    )
