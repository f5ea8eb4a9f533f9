"""`build.toml`, edition 6, with one table of our own: [ridgeline]."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from ..hub.fitness import python_packages_for
from ..hub.metadata import BACKENDS
from ..hub.request import Request, check_repo_id, check_revision
from .tables import (
    Flag,
    KeyMistake,
    ProjectPath,
    Table,
    checked_by,
    guess,
    matching,
    one_of,
    spelled,
)

EDITION = 6
FRAMEWORKS = ("ridgeline", "torch", "tvm-ffi", "torch-noarch")
NAME = r"[a-z][a-z0-9-]{0,98}[a-z0-9]"
CAPABILITY = r"\d{1,2}\.\d[af]?(\+PTX)?"
ROCM_ARCH = r"gfx\d{2,3}[0-9a-f](:(sramecc|xnack)[+-])*"
GIT_URL = r"((git\+)?(https?|ssh)|git)://[^\s/]+\S*|[\w.-]+@[\w.-]+:[^\s/]\S*"
EXAMPLES = {
    "general": "a [general] table",
    "name": 'name = "my-kernel"',
    "version": "version = 1",
    "license": 'license = "Apache-2.0"',
    "backends": 'backends = ["cpu", "cuda"]',
    "language": 'language = "cpp-cuda"',
    "src": 'src = ["kernel.cu"]',
    "cargo-manifest": 'cargo-manifest = "Cargo.toml"',
    "depends": 'depends = ["torch"], or depends = []',
    "repo-id": 'repo-id = "owner/name"',
}

_CPP = ("src", "depends", "include", "cxx-flags")
# The back end of each language, and the keys that it takes.
LANGUAGES = {
    "cpp-cpu": ("cpu", _CPP),
    "cpp-cuda": ("cuda", (*_CPP, "cuda-capabilities", "cuda-flags", "cuda-minver")),
    "cpp-metal": ("metal", _CPP),
    "cpp-rocm": ("rocm", (*_CPP, "rocm-archs", "hip-flags")),
    "cpp-xpu": ("xpu", (*_CPP, "sycl-flags")),
    "rust-cpu": ("cpu", ("src", "cargo-manifest")),
    "rust-cuda-oxide": ("cuda", ("src", "cargo-manifest", "cuda-capabilities")),
    "rust-cutile": ("cuda", ("src", "cargo-manifest", "tileiras-minver")),
}
_CUTLASS = [f"cutlass_{v}" for v in ("2_10", "3_5", "3_6", "3_8", "3_9", "4_0", "4_4", "4_5")]


def as_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def as_capability(text: str) -> str:
    return re.sub(r"^(?:sm_?|compute_)?(\d+)(\d)(?!\.)", r"\1.\2", text.strip().lower()).replace(
        "+ptx", "+PTX"
    )


Backend = Annotated[str, one_of(*BACKENDS)]
Version = Annotated[str, matching(r"\d{1,4}\.\d{1,4}", 'a version such as "2.10"')]
Capability = Annotated[str, matching(CAPABILITY, 'a capability such as "9.0a"', as_capability)]
RocmArch = Annotated[
    str, matching(ROCM_ARCH, 'an architecture such as "gfx942"', lambda text: text.strip().lower())
]
GitUrl = Annotated[str, matching(GIT_URL, "a git URL", lambda text: f"https://{text.strip()}")]
RepoId = Annotated[str, checked_by(check_repo_id)]
Extension = Annotated[
    str, matching(r"\w[\w.]*", 'an ending such as "json"', lambda e: e.strip("*."))
]


class KernelDependency(Table):
    repo_id: RepoId
    version: int | None = None
    revision: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        Request(self.repo_id, self.version, self.revision)
        return self


class Hub(Table):
    repo_id: RepoId | None = None
    branch: Annotated[str, checked_by(check_revision)] | None = None


class Needs(Table):
    python_depends: list[str] = []
    kernel_depends: list[KernelDependency] = []


class CudaNeeds(Needs):
    minver: Version | None = None
    maxver: Version | None = None


class General(Needs):
    name: Annotated[str, matching(NAME, "2 to 100 lower-case letters, digits and dashes", as_name)]
    version: int = Field(ge=0, lt=10**9)
    edition: int
    license: Annotated[str, matching(r"[^\x00-\x1f]+", "a licence's name, on one line")]
    backends: list[Backend] = Field(min_length=1)
    upstream: GitUrl | None = None
    source: GitUrl | None = None
    build_layout: Annotated[str, one_of("files", "zip")] = "files"
    hub: Hub = Hub()
    cuda: CudaNeeds = CudaNeeds()
    neuron: Needs = Needs()
    tpu: Needs = Needs()
    xpu: Needs = Needs()

    @classmethod
    def misplaced(cls, key: str) -> str | None:
        return "It goes under [general.hub]" if key in ("repo-id", "branch") else None

    def needs(self, backend: str) -> list[Needs]:
        return [self, getattr(self, backend, Needs())]

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        for backend in self.backends:
            allowed = python_packages_for(backend)
            for prefix, needs in zip(("", f"{backend}."), self.needs(backend), strict=True):
                for name in (name for name in needs.python_depends if name not in allowed):
                    problem = f"the format allows no {spelled(name)} on {backend}"
                    raise KeyMistake(
                        f"{prefix}python-depends", f"{problem}. {guess(name, allowed)}"
                    )
        return self


class Bindings(Table):
    """What [torch] and [tvm-ffi] share."""

    src: list[ProjectPath] = []
    include: list[ProjectPath] = []
    pyext: list[Extension] = []
    cxx_flags: list[Flag] = []


class Torch(Bindings):
    minver: Version | None = None
    maxver: Version | None = None
    stable_abi: dict[Backend, Version] = {}

    @field_validator("stable_abi", mode="before")
    @classmethod
    def _for_every_backend(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else dict.fromkeys(BACKENDS, given)


class Noarch(Table):
    pyext: list[Extension] = []
    cuda_capabilities: list[Capability] = Field([], alias="cuda_capabilities")
    rocm_archs: list[str] = Field([], alias="rocm_archs")


class Ridgeline(Table):
    cuda_capabilities: list[Capability] = Field(
        ["8.0", "8.6", "8.9", "9.0a", "10.0", "12.0"], min_length=1
    )
    examples: ProjectPath | None = None


class Kernel(Table):
    language: Annotated[str, one_of(*LANGUAGES)]
    src: list[ProjectPath]
    depends: list[
        Annotated[str, one_of("torch", "torch-stable-abi-shim", "sycl_tla", "metal-cpp", *_CUTLASS)]
    ] = []
    include: list[ProjectPath] = []
    cxx_flags: list[Flag] = []
    cuda_capabilities: list[Capability] = []
    cuda_flags: list[Flag] = []
    cuda_minver: Version | None = None
    rocm_archs: list[RocmArch] = []
    hip_flags: list[Flag] = []
    sycl_flags: list[Flag] = []
    cargo_manifest: ProjectPath | None = None
    tileiras_minver: Version | None = None

    @property
    def backend(self) -> str:
        return LANGUAGES[self.language][0]

    @property
    def is_rust(self) -> bool:
        return self.language.startswith("rust-")

    @classmethod
    def misplaced(cls, key: str) -> str | None:
        return f"In edition {EDITION} it is {EXAMPLES['language']}" if key == "backend" else None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        allowed = LANGUAGES[self.language][1]
        given = {name.replace("_", "-") for name in self.model_fields_set} - {"language"}
        for key in sorted(given.difference(allowed)):
            raise KeyMistake(key, f"{self.language} takes no such key, only {', '.join(allowed)}")
        if (key := "cargo-manifest" if self.is_rust else "depends") not in given:
            raise KeyMistake(key, f"this key is required. Add {EXAMPLES[key]}")
        return self


class Config(Table):
    general: General
    ridgeline: Ridgeline | None = None
    torch: Torch | None = None
    tvm_ffi: Bindings | None = None
    torch_noarch: Noarch | None = None
    kernel: dict[str, Kernel] = {}

    @classmethod
    def misplaced(cls, key: str) -> str | None:
        is_general = key.replace("-", "_") in General.model_fields
        return "It goes under [general]" if is_general else None

    @property
    def framework(self) -> str:
        return self._frameworks()[0]

    def _frameworks(self) -> list[str]:
        return [name for name in FRAMEWORKS if getattr(self, name.replace("-", "_"))]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(found := self._frameworks()) != 1:
            tables = ", ".join(f"[{name}]" for name in FRAMEWORKS)
            raise ValueError(f"expected one of {tables}, got {' and '.join(found) or 'none'}")
        if self.kernel and not (self.torch or self.tvm_ffi):
            raise KeyMistake(
                "kernel", f"only [torch] and [tvm-ffi] compile these, not [{found[0]}]"
            )
        for name in (name for name, k in self.kernel.items() if k.is_rust and not self.tvm_ffi):
            raise KeyMistake(f"kernel.{name}.language", "Rust needs [tvm-ffi], not [torch]")
        if self.tvm_ffi and not (self.tvm_ffi.src or self.kernel):
            raise KeyMistake("tvm-ffi.src", f"nothing is listed to compile. Add {EXAMPLES['src']}")
        if self.ridgeline and self.general.build_layout == "zip":
            problem = "a [ridgeline] package reads its sources as files. Remove this key"
            raise KeyMistake("general.build-layout", problem)
        return self
