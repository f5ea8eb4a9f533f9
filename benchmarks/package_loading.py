"""Times warm loads and cold locks beside Hugging Face `kernels`, against a Hub on loopback.

python benchmarks/package_loading.py
"""

import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.loopback_hub import ANYWHERE, LoopbackHub, build, variant, write

COMMANDS = {"ridgeline": "ridgeline.cli", "kernels": "kernels._internals.cli"}
CLIENTS = tuple(COMMANDS)
WARM_UP, ROOT = "warm/up", "trust-root.json"
WARM_CALLS, ROUNDS = 100, 5


def time_loads(client: str, project: str, way: str, commit: str) -> list[float]:
    """The first figure includes importing the client, though not PyTorch or tvm-ffi."""
    import torch  # noqa: F401
    import tvm_ffi  # noqa: F401

    started, seconds = time.perf_counter(), []
    library = importlib.import_module(client)
    for _ in range(1 + WARM_CALLS):
        if way == "lock":
            library.get_locked_kernel("acme/big", lockfile=Path(project, "kernels.lock"))
        else:
            ref = {"revision": commit} if way == "commit" else {"version": 1}
            library.get_kernel("acme/big", **ref)
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    return seconds


def time_lock(client: str, project: str) -> float:
    """After locking another project, since what a process does once would flatter the ratio."""
    command = importlib.import_module(COMMANDS[client])
    for folder in (project_of(Path(project, "warm-up"), [WARM_UP]), Path(project)):
        sys.argv, started = [client, "lock", str(folder)], time.perf_counter()
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()), suppress(SystemExit):
            command.main()
        seconds = time.perf_counter() - started
        assert (folder / "kernels.lock").is_file()
    return seconds


def in_new_process(hub: LoopbackHub, home: Path, function, *arguments):
    """Its result, and the number of requests that it sent."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "KERNELS_"))}
    own = {"RIDGELINE_CACHE": str(home / "ridgeline"), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    variables = inherited | hub.environment(home) | own
    hub.requests.clear()
    variables |= {"RIDGELINE_TRUST_ROOT": str(root)} if (root := home / ROOT).exists() else {}
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    # `kernels` logs a line on each load of an unsigned package.
    done = subprocess.run(command, env=variables, timeout=120, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout), sum("/warm/" not in request for request in hub.requests)


def project_of(folder: Path, repo_ids: list[str]) -> Path:
    lines = ["[tool.kernels.dependencies]", *(f'"{repo_id}" = 1' for repo_id in repo_ids)]
    return write(folder, {"pyproject.toml": "\n".join(lines)})


def big_variant() -> dict:
    files = {f"part{n}.py": f"N = {n}" for n in range(10)} | {"ops.so": os.urandom(50 * 2**20)}
    return variant("from . import part0", files)


def publish_among_others(hub: LoopbackHub, files: dict) -> str:
    others = {f"torch2{minor}-cxx11-tpu-x86_64-linux": variant() for minor in range(19)}
    return hub.publish("acme/big", build(others | {ANYWHERE: files}))


def report_signed_loads(hub: LoopbackHub, home: Path) -> None:
    """Ridgeline alone: `kernels` would ask the public Sigstore for its keys."""
    from tests.support.loopback_sigstore import LoopbackSigstore

    files = big_variant()
    with LoopbackSigstore() as sigstore:
        write(home, {ROOT: json.dumps(sigstore.trust_config())})
        bundle = sigstore.bundle(files["metadata.json"], "release@acme.invalid")
    commit = publish_among_others(hub, files | {"metadata.json.sigstore": bundle})

    def load() -> list[float]:
        return in_new_process(hub, home, time_loads, "ridgeline", home, "commit", commit)[0]

    load()
    fresh, first, later = [], [], []
    for _ in range(ROUNDS):
        shutil.rmtree(home / "ridgeline")
        fresh.append(load()[0])
        first.append((seconds := load())[0])
        later += seconds[1:]
    print("The same, signed, by commit: medians")
    for label, samples in (("no receipts", fresh), ("first call", first), ("later calls", later)):
        print(f"  {label + ', ms':26} {1e3 * statistics.median(samples):7.2f}")


def report_loads(hub: LoopbackHub, scratch: Path) -> None:
    commit = publish_among_others(hub, big_variant())
    projects = {client: project_of(scratch / client, ["acme/big"]) for client in CLIENTS}
    for client, project in projects.items():
        in_new_process(hub, project / "home", time_lock, client, project)
        in_new_process(hub, project / "home", time_loads, client, project, "version", commit)
    print("Warm load of 12 files (50 MiB) among 20 variants: medians")
    for way in ("commit", "lock", "version"):
        first, later, requests = ({client: [] for client in CLIENTS} for _ in range(3))
        for _ in range(ROUNDS):
            for client, project in projects.items():
                arguments = (client, project, way, commit)
                seconds, count = in_new_process(hub, project / "home", time_loads, *arguments)
                first[client].append(1e3 * seconds[0])
                later[client] += [1e3 * value for value in seconds[1:]]
                requests[client].append(count / len(seconds))
        for label, samples in (
            ("requests", requests),
            ("first call, ms", first),
            ("later calls, ms", later),
        ):
            ours, theirs = (statistics.median(samples[client]) for client in CLIENTS)
            print(f"  by {way:8}{label:16}{ours:7.2f}, kernels {theirs:7.2f}: {ours / theirs:.2f}")


def report_locks(hub: LoopbackHub, scratch: Path) -> None:
    names = [f"acme/k{n}" for n in range(100)]
    for name in names:
        hub.publish(name, build({v: variant() for v in (ANYWHERE, "torch-cuda", "torch-rocm")}))
    samples = {(client, size): [] for size in (10, 100) for client in CLIENTS}
    for turn in range(ROUNDS):
        for client, size in samples:
            project = project_of(scratch / f"{client}-{size}-{turn}", names[:size])
            result = in_new_process(hub, project / "home", time_lock, client, project)
            samples[client, size].append(result)
    print("Lock with an empty cache, 3 variants a package: medians")
    for client in CLIENTS:
        few, many = (statistics.median(samples[client, size]) for size in (10, 100))
        print(
            f"  {client:10} 10: {few[0]:.3f} s, {few[1]} requests;  "
            f"100: {many[0]:.3f} s, {many[1]} requests;  ratio {many[0] / few[0]:.1f}"
        )


def main() -> None:
    hub = LoopbackHub()
    hub.organisations["warm"] = True
    hub.publish(WARM_UP, build({ANYWHERE: variant()}))
    with tempfile.TemporaryDirectory() as scratch:
        report_loads(hub, Path(scratch))
        report_signed_loads(hub, Path(scratch, "signed"))
        report_locks(hub, Path(scratch))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
