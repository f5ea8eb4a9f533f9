"""ridgeline cache"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import ArgumentValueError
from .output import JsonOption, print_json, print_table, printable, progress

if TYPE_CHECKING:
    from ..jit.cache import Entry

app = typer.Typer(help="Manage compiled kernels; list downloaded packages.", rich_markup_mode=None)


def _entries() -> list["Entry"]:
    from ..jit import cache

    return [entry for path in cache.files() if (entry := cache.read(path))]


def _summary(entry: "Entry") -> dict[str, Any]:
    return {**entry.description, "path": str(entry.path), "bytes": len(entry.binary.image)}


@app.callback(invoke_without_command=True)
def _default(
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="With no command: list as JSON.")] = False,
) -> None:
    if context.invoked_subcommand is None:
        list_entries(as_json)
    elif as_json:
        raise ArgumentValueError("--json: expected it after `list` or `show KEY`")


@app.command("list")
def list_entries(as_json: JsonOption = False) -> None:
    """List the compiled kernels. This is the default."""
    from ..jit import cache

    entries = [_summary(entry) for entry in _entries()]
    if as_json:
        print_json({"format": cache.FORMAT, "folder": str(cache.folder()), "entries": entries})
        return
    print(f"{len(entries)} entries in {cache.folder()}")
    if entries:
        print_table(
            ["key", "name", "target", "bytes", "registers", "spill bytes"],
            (
                [entry["key"][:12], entry["name"], entry["target"], entry["bytes"]]
                + [entry["resources"].get(name, "") for name in ("registers", "spill_bytes")]
                for entry in entries
            ),
            text_columns=3,
        )


@app.command("ls")
def list_packages(
    cache_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Another cache, or a mirror.")
    ] = None,
    show_warnings: Annotated[
        bool, typer.Option("--show-warnings", help="Also name what is damaged in the cache.")
    ] = False,
    # `kernels` takes it. Nothing is cut short here.
    _: Annotated[bool, typer.Option("--no-truncate", hidden=True)] = False,
    as_json: JsonOption = False,
) -> None:
    """List the kernel packages that have been downloaded."""
    from .. import settings
    from ..hub.inventory import inventory, scan

    if cache_dir and not cache_dir.expanduser().is_dir():
        raise ArgumentValueError(f"--cache-dir: expected a folder, got {cache_dir}")
    root = (cache_dir or settings.mirror() or settings.package_cache()).expanduser().absolute()
    found = list(inventory(root))
    repos, damage = scan(root, found) if as_json or show_warnings else ([], [])
    for warning in damage * show_warnings:
        progress(f"warning: {warning}")
    if as_json:
        as_kernels = {"cache_dir": str(root), "repos": repos}
        print_json({"format": 1, "folder": str(root), "packages": found} | as_kernels)
        return
    print(f"{len(found)} commit(s) of kernel packages in {root}")
    rows = [
        [
            printable(each["repo_id"]),
            " ".join(f"v{version}" for version in each["versions"]) or "-",
            each["commit"][:10],
            printable("\n".join(each["variants"])) or "-",
            each["bytes"],
        ]
        for each in found
    ]
    if rows:
        print_table(["package", "version", "commit", "variants", "bytes"], rows, text_columns=4)


@app.command()
def show(
    key: Annotated[str, typer.Argument(help="The start of a key, or a kernel's name.")],
    as_json: JsonOption = False,
) -> None:
    """Show an entry's compiler, registers, spills and source."""
    found = [
        entry
        for entry in _entries()
        if entry.description["name"] == key or entry.description["key"].startswith(key.lower())
    ]
    if len(found) != 1:
        keys = "".join(f" {entry.description['key'][:12]}" for entry in found[:8])
        raise ArgumentValueError(
            f"{key!r} matches {len(found)} entries{':' * bool(keys)}{keys}. "
            "Give one key from `ridgeline cache list`"
        )
    summary, sources = _summary(found[0]), found[0].sources
    if as_json:
        print_json({**summary, "sources": sources})
        return
    facts = {name: summary[name] for name in ("name", "key", "path", "target", "compiler")}
    for name, value in {
        **facts,
        "flags": " ".join(summary["flags"]),
        **summary["resources"],
    }.items():
        print(f"{name.replace('_', ' '):14}{value}")
    for name, text in sources.items():
        print(f"\n// ---- {name}\n{text}")


@app.command()
def clear() -> None:
    """Delete every compiled kernel. Running programs are not affected."""
    from ..jit import cache

    paths = cache.files()
    for path in paths:
        path.unlink(missing_ok=True)
    print(f"removed {len(paths)} entries from {cache.folder()}")
