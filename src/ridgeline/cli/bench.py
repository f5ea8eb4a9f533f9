"""ridgeline bench"""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import ArgumentValueError
from . import bench_report, packages
from .bench_package import bench_package
from .output import DeviceOption, JsonOption, RoundsOption, print_json, progress

_FOR_OPS = ("shape", "dtype", "backward", "peers", "sweep")
_FOR_PACKAGES = ("version", "revision", "repo_type", "trust", "trust_all", "check")


def _refuse(context: typer.Context, names: tuple[str, ...], use: str) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source and source.name == "COMMANDLINE":
            spelling = "/".join([*option.opts, *option.secondary_opts])
            raise ArgumentValueError(f"{spelling} applies only to {use}")


def bench(
    context: typer.Context,
    ops: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OP | REPO_OR_PATH",
            help="Row ops such as rms_norm; the default is all. Or gemm, gemm_types, "
            "grouped_gemm, conv, attention or moe. Or one package, as owner/name or a folder, "
            "whose own benchmark scripts are run.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="ROWSxWIDTH, or MxNxK for gemm, or BATCHxCHANNELSxSIDExOUTxFILTERxSTRIDE"
            "[xGROUPS] for conv, or BATCHxTOKENSxHEADSxKEYHEADSxWIDTH for attention, or "
            "TOKENSxHIDDENxINNERxEXPERTSxK for moe; may be repeated."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    device: DeviceOption = None,
    backward: Annotated[bool, typer.Option(help="Also time forward plus backward.")] = True,
    peers: Annotated[
        str | None,
        typer.Option(help="Some of eager,compile,liger,quack, or none. The default is all."),
    ] = None,
    rounds: RoundsOption = 9,
    plot: Annotated[Path | None, typer.Option(help="Draw a chart into this file.")] = None,
    sweep: Annotated[
        bool, typer.Option(help="For products and conv, on a GPU: time every config.")
    ] = False,
    version: packages.VersionOption = None,
    revision: packages.RevisionOption = None,
    repo_type: packages.RepoTypeOption = "kernel",
    trust: packages.TrustOption = None,
    trust_all: packages.TrustAllOption = False,
    check: packages.CheckOption = True,
    as_json: JsonOption = False,
) -> None:
    """Verify and time ops beside their peers, or a package.

    A package is run by its own benchmark scripts.
    """
    from ..bench import gemm as gemm_bench
    from ..bench import machine, suites
    from ..bench import ops as op_bench
    from ..bench import plot as plotting

    names = [name for name in ops or () if name.lower() not in (*suites.SUITES, *gemm_bench.SUITES)]
    if plot:
        plotting.check_can_plot(plot)
    if package := next((n for n in names if "/" in n or Path(n).is_dir()), None):
        _refuse(context, _FOR_OPS, "ops")
        if ops != [package]:
            raise ArgumentValueError(f"expected one package or some ops, got {' '.join(ops or ())}")
        subject = packages.subject_of(package, version, revision, repo_type)
        trusted = packages.trust_of(trust, trust_all)
        charts = {plot: "light"} if plot else {}
        bench_package(subject, device, trusted, check, rounds, as_json, charts)
        return
    _refuse(context, _FOR_PACKAGES, "a package")
    place = machine.pick_dtype(dtype), machine.pick_device(device)
    if suite := next((x.lower() for x in ops or () if x.lower() in gemm_bench.SUITES), None):
        _refuse(context, ("peers",), "row ops")
        if suite == "gemm_types":
            _refuse(context, ("dtype",), "the other suites")
        if len(ops or ()) > 1:
            raise ArgumentValueError(f"expected {suite} or some row ops, got {' '.join(ops or ())}")
        if sweep and not shape and suite == "gemm":
            raise ArgumentValueError("--sweep: expected a --shape, such as 4096x4096x1024")
        products = gemm_bench.pick_cases(suite, shape or [], *place, backward)
        report = gemm_bench.run(suite, products, rounds, sweep, progress)
        print_report = bench_report.print_products
    else:
        _refuse(context, ("sweep",), "gemm, gemm_types, grouped_gemm and conv")
        cases = op_bench.pick_cases(ops or [], shape or [], *place, backward)
        report = op_bench.run(cases, op_bench.pick_contenders(peers), rounds, progress)
        print_report = bench_report.print_row_ops
    (print_json if as_json else print_report)(report)
    if plot:
        plotting.plot(report, plot)
