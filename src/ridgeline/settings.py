"""The one place that reads the environment. Values are read on use, never at import."""

import os
import shlex
from pathlib import Path

from .errors import SetupError

_SWITCH_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def _switch(name: str) -> bool:
    value = os.environ.get(name, "")
    try:
        return _SWITCH_VALUES[value.strip().lower()]
    except KeyError:
        raise SetupError(f"{name}: expected 1 or 0, got {value!r}") from None


def cache_folder() -> Path:
    if chosen := os.environ.get("RIDGELINE_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("ridgeline")


def debug() -> bool:
    return _switch("RIDGELINE_DEBUG")


def no_compile() -> bool:
    return _switch("RIDGELINE_NO_COMPILE")


def portable() -> bool:
    """Whether the built-in ops keep to what GPUs before Hopper can do."""
    return _switch("RIDGELINE_PORTABLE")


def c_compiler() -> list[str]:
    """The command in `CC`, or nothing if it is unset."""
    return shlex.split(os.environ.get("CC", ""))


def c_include_path() -> tuple[Path, ...]:
    """Folders that the C compiler searches because the environment names them."""
    values = (os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    return tuple(Path(part) for value in values for part in value.split(os.pathsep) if part)
