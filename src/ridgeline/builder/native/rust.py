"""A back end's Rust crate: cargo makes an archive of it, which is linked like a C++ object."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ...errors import CompileError
from ...hub.hashing import hash_of
from ...hub.request import Progress
from ..architectures import number_of
from ..contents import mirror, template, write_if_changed
from ..project import files_in
from . import toolchain
from .ninja import Step
from .toolkits.cpu import Toolkit
from .toolkits.cuda import Cuda

# What cuda-oxide's back end expects of rustc.
_OXIDE_FLAGS = (
    *("-Copt-level=3", "-Cdebug-assertions=off", "-Csymbol-mangling-version=v0"),
    *("-Zmir-enable-passes=-JumpThreading", "--check-cfg=cfg(cuda_arch,values(any()))"),
)
# Rust's standard library does without these where they are missing, as in glibc 2.28.
_OPTIONAL = (
    *("posix_spawn_file_actions_addchdir", "posix_spawn_file_actions_addchdir_np"),
    *("pidfd_getpid", "pidfd_spawnp"),
)
# Keeps the author's paths out of the library. As rustflags, these would lose to the author's own.
_WRAPPER = b"""#!/bin/sh
exec ${RL_WRAPPER:+"$RL_WRAPPER"} "$@" \\
  "--remap-path-prefix=$RL_CRATES=." "--remap-path-prefix=$RL_WORK=."
"""


def _sm(capability: str) -> str:
    return capability.removesuffix("+PTX").replace(".", "")


class Crate:
    """Cargo alone knows all that goes into an archive, so it runs first, and its output is hashed
    into the id."""

    def __init__(self, toolkit: Toolkit, key: str, work: str) -> None:
        self.toolkit, self.key, self.table = toolkit, key, toolkit.kernels[key]
        self.project, self.work = toolkit.project, f"{work}/rust"
        self.folder = (self.project.folder / work).resolve() / "cargo"
        self.cargo = toolchain.cargo(self.project.folder).command
        self.capabilities = toolkit.archs([key])  # cuTile compiles for the GPU that it meets

    def _sources(self) -> dict[str, bytes]:
        root, paths = self.project.folder, list[Path]()
        assert self.table.cargo_manifest
        self.project.require(f"{self.key}.cargo-manifest", self.table.cargo_manifest)
        for path in (self.table.cargo_manifest, *self.table.src):
            if (root / path).is_dir():
                # Elsewhere, folders of these names are Rust modules.
                has_outputs = root / path == root or (root / path / "Cargo.toml").exists()
                paths += files_in(root / path, ("build", "target") * has_outputs)
            else:
                self.project.require(f"{self.key}.src", path)
                paths.append(root / path)
        if not any(path.name == "Cargo.lock" for path in paths):
            advice = "`cargo generate-lockfile` writes one"
            raise self.project.mistake(f"{self.key}.src", f"expected a Cargo.lock here. {advice}")
        return {str(path.relative_to(root)): path.read_bytes() for path in paths}

    def _run_cargo(self, target: Path, variables: Mapping[str, str], progress: Progress) -> Path:
        """Returns the archive."""
        command = [
            *(*self.cargo, "rustc", "--release", "--locked", "--lib", "--crate-type=staticlib"),
            *("--quiet", "--message-format=json-render-diagnostics", f"--target-dir={target}"),
            f"--manifest-path={self.folder}/src/{self.table.cargo_manifest}",
        ]
        # The crate tvm-ffi-sys calls tvm-ffi-config, which pip puts beside the interpreter.
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        write_if_changed(wrapper := self.folder / "rustc-wrapper", _WRAPPER)
        wrapper.chmod(0o755)
        wrapping = {
            "RUSTC_WRAPPER": str(wrapper),
            "RL_WRAPPER": os.environ.get("RUSTC_WRAPPER", ""),
            "RL_CRATES": os.environ.get("CARGO_HOME") or str(Path.home() / ".cargo"),
            "RL_WORK": str(self.folder),
        }
        done = subprocess.run(
            command,
            cwd=self.project.folder,
            env={**os.environ, "PATH": path, **wrapping, **variables},
            capture_output=True,
            text=True,
            errors="replace",
        )
        log = done.stderr.replace(f"{self.folder}/src/", "").strip()
        if done.returncode:
            raise CompileError(f"{self.key} does not compile from the files in its src:\n{log}")
        if log:
            progress(log)
        messages = [json.loads(line) for line in done.stdout.split("\n") if line.startswith("{")]
        made = (name for message in messages for name in message.get("filenames", ()))
        return Path([name for name in made if name.endswith(".a")][-1])

    def _run_oxide(self, capability: str, progress: Progress) -> tuple[Path, bytes]:
        """Returns the archive of the host's code, and the PTX."""
        assert isinstance(self.toolkit, Cuda)
        nvcc, backend, sm = self.toolkit.nvcc, toolchain.cuda_oxide(), _sm(capability)
        # Cargo would not notice that the back end has changed.
        target = self.folder / f"sm_{sm}-{hash_of(backend, 'sha256')[:16]}"
        reached = {str(n) for n in nvcc.capabilities if n <= number_of(capability)} | {sm}
        flags = [
            *os.environ.get("RUSTFLAGS", "").split(),
            *(f"-Zcodegen-backend={backend}", *_OXIDE_FLAGS),
            *(f'--cfg=cuda_arch="{name}"' for name in sorted(reached)),
        ]
        variables = {
            "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(flags),
            "CUDA_OXIDE_TARGET": f"sm_{sm}",
            "CUDA_OXIDE_PTX_DIR": str(target),
            "CUDA_OXIDE_LIBDEVICE": str(nvcc.libdevice),
        }
        archive = self._run_cargo(target, variables, progress)
        ptx = target / f"{archive.stem.removeprefix('lib')}.ptx"
        if not ptx.is_file():
            raise CompileError(f"{self.key}: cuda-oxide wrote no {ptx.name}: has it a #[kernel]?")
        return archive, ptx.read_bytes()

    def compile(self, progress: Progress) -> dict[str, bytes]:
        """The files that `steps` and the link read, by their names in `self.work`."""
        files = {"rust.cpp": template("rust.cpp"), "exports": b"{global: __tvm_ffi_*; local: *;};"}
        with self.project.work_lock():
            # A copy holds only what is listed, and a file in it is newer whenever it has changed.
            mirror(self.folder / "src", self._sources())
            progress(f"running cargo for {self.key}")
            archive = None
            for capability in self.capabilities:
                host, files[f"{_sm(capability)}.ptx"] = self._run_oxide(capability, progress)
                archive = archive or host
            archive = archive or self._run_cargo(self.folder / "host", {}, progress)
            return files | {"crate.a": archive.read_bytes()}

    def _device_steps(self) -> list[Step]:
        assert isinstance(self.toolkit, Cuda)
        tools, work = self.toolkit.nvcc.tools, self.work
        cubins, images = dict[str, Step](), list[str]()
        for capability in self.capabilities:
            sm = _sm(capability)
            ptx, cubin = f"{work}/{sm}.ptx", f"{work}/{sm}.cubin"
            cubins[sm] = Step(cubin, [ptx], [f"{tools}/ptxas", f"-arch=sm_{sm}", ptx, "-o", cubin])
            images += [f"--image3=kind=ptx,sm={sm},file={ptx}"] * capability.endswith("+PTX")
        images += [f"--image3=kind=elf,sm={sm},file={step.output}" for sm, step in cubins.items()]
        fatbin, inputs = f"{work}/fatbin", [step.output for step in cubins.values()]
        command = [f"{tools}/fatbinary", f"--create={fatbin}", *images]
        return [*cubins.values(), Step(fatbin, inputs, command)]

    def steps(self) -> list[Step]:
        """The last makes one object, whose symbols no rule for archives can drop or hide."""
        archive, source, output = (f"{self.work}/{n}" for n in ("crate.a", "rust.cpp", "crate.o"))
        steps, flags = list[Step](), list[str]()
        if self.capabilities:
            # The fatbin replaces the PTX in .oxart. The host's copies of the kernels never run,
            # and call libdevice.
            changes = ["--remove-section=.oxart", "--wildcard", "--weaken-symbol=__nv_*"]
            host = f"{self.work}/host.a"
            steps = [
                *self._device_steps(),
                Step(host, [archive], ["objcopy", *changes, archive, host]),
            ]
            archive, flags = host, [f'-DFATBIN="{self.work}/fatbin"']
        command = [*self.toolkit.cxx.command, "-r", "-nostdlib", "-fPIC", "-O2", *flags, source]
        command += [f"-Wl,--wrap={name}" for name in _OPTIONAL]
        command += ["-Wl,--whole-archive", archive, "-o", output]
        return [*steps, Step(output, [source, archive, *(s.output for s in steps[:-1])], command)]

    def link_flags(self) -> list[str]:
        """Each package keeps its copy of Rust's standard library to itself."""
        return [f"-Wl,--version-script={self.work}/exports,--gc-sections,-z,noexecstack,-z,defs"]
