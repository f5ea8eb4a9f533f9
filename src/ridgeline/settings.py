"""The one place that reads the environment. Values are read on use, never at import."""

import os
import re
import shlex
from functools import cache
from pathlib import Path

from .errors import SetupError

# "ridgeline", or the name of a copy inside a kernel package. Copies share a process, so whatever
# one registers with another library goes under this name.
NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])
IS_PACKAGED = __name__.endswith("._ridgeline.settings")
PACKAGED_KERNELS = Path(__file__).parent / "prebuilt"
RECORDING = "RIDGELINE_RECORDING"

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


def cache_size() -> int:
    """The most bytes that the compile cache keeps."""
    value = os.environ.get("RIDGELINE_CACHE_SIZE", "").strip() or "1G"
    if not (size := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])I?)?B?", value.upper())):
        raise SetupError(f"RIDGELINE_CACHE_SIZE: expected a size like 500M or 2G, got {value!r}")
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))


def debug() -> bool:
    return _switch("RIDGELINE_DEBUG")


def no_compile() -> bool:
    return _switch("RIDGELINE_NO_COMPILE")


def packs() -> tuple[Path, ...]:
    """The folders of kernels that were compiled ahead of time. A package has only its own."""
    if IS_PACKAGED:
        return (PACKAGED_KERNELS,)
    parts = map(str.strip, os.environ.get("RIDGELINE_PACK", "").split(os.pathsep))
    return tuple(Path(part).expanduser().absolute() for part in parts if part)


@cache
def is_packaged_for_cpu_only() -> bool:
    return IS_PACKAGED and not any(PACKAGED_KERNELS.glob("sm_*"))


def recording() -> Path | None:
    """Where `ridgeline pack` and `ridgeline build` have their child list the kernels it uses."""
    return None if IS_PACKAGED else _folder(RECORDING)


def portable() -> bool:
    """Whether the built-in ops keep to what GPUs before Hopper can do."""
    return _switch("RIDGELINE_PORTABLE")


def _command(name: str) -> list[str]:
    """Nothing if it is unset."""
    value = os.environ.get(name, "")
    try:
        return shlex.split(value)
    except ValueError as error:
        raise SetupError(f"{name}: expected a shell command, got {value!r} ({error})") from None


def c_compiler() -> list[str]:
    return _command("CC")


def cxx_compiler() -> list[str]:
    return _command("CXX")


def hip_compiler() -> list[str]:
    return _command("HIPCXX")


def rocm_folder() -> Path | None:
    return _folder("ROCM_PATH")


def cuda_oxide_backend() -> Path | None:
    return _folder("CUDA_OXIDE_BACKEND")


def sycl_tla_folder() -> Path | None:
    return _folder("SYCL_TLA_SRC_DIR")


def onednn_folder() -> Path | None:
    return _folder("DNNLROOT")


def cutlass_folder() -> Path | None:
    return _folder("CUTLASS_PATH")


def c_include_path() -> tuple[Path, ...]:
    """Folders that the C compiler searches because the environment names them."""
    values = (os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    return tuple(Path(part) for value in values for part in value.split(os.pathsep) if part)


def _folder(name: str) -> Path | None:
    value = os.environ.get(name, "").strip()
    return Path(value).expanduser().absolute() if value else None


def mirror() -> Path | None:
    """The folder that stands in for the Hub."""
    return _folder("RIDGELINE_MIRROR")


def signers() -> Path | None:
    """The file that says who must have signed which packages."""
    return _folder("RIDGELINE_SIGNERS")


def trust_root() -> Path | None:
    """The file that replaces the public Sigstore."""
    return _folder("RIDGELINE_TRUST_ROOT")


def identity_token() -> str:
    return os.environ.get("SIGSTORE_ID_TOKEN", "").strip()


def package_cache() -> Path:
    from huggingface_hub import constants

    return _folder("KERNELS_CACHE") or Path(constants.HF_HUB_CACHE).absolute()


def hub_is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def local_kernels() -> dict[str, Path]:
    """The folders that replace repositories, by the lower-case id."""
    overrides = {}
    for entry in filter(str.strip, os.environ.get("LOCAL_KERNELS", "").split(os.pathsep)):
        repo_id, _, path = map(str.strip, entry.partition("="))
        if not (repo_id and path):
            raise SetupError(
                f"LOCAL_KERNELS: expected owner/name=path, joined by {os.pathsep!r}, got {entry!r}"
            )
        overrides[repo_id.lower()] = Path(path)
    return overrides


def newest_versions() -> bool:
    return _switch("UNSTABLE_KERNELS_ALL_LATEST")


def mapping_disabled() -> bool:
    name = "DISABLE_KERNEL_MAPPING"
    value = os.environ.get(name, "").strip()
    return bool(int(value)) if value.isdecimal() else _switch(name)
