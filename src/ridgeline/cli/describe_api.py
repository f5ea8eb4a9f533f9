"""ridgeline describe-api"""

from typing import Annotated

import typer

from . import packages
from .output import JsonOption, print_json, printable


def describe_api(
    package: packages.PackageArgument,
    version: packages.VersionOption = None,
    revision: packages.RevisionOption = None,
    repo_type: packages.RepoTypeOption = "kernel",
    # `kernels` asks for it. No code runs, so it changes nothing.
    _: Annotated[bool, typer.Option("--trust-remote-code", hidden=True)] = False,
    as_json: JsonOption = False,
) -> None:
    """List a kernel package's functions and layers, without running its code."""
    from ..hub.survey import api_of

    subject = packages.subject_of(package, version, revision, repo_type)
    variant, symbols = api_of(subject)
    if as_json:
        report = {"format": 1, "package": str(subject), "variant": variant}
        print_json(symbols.model_dump() | report | packages.source_of(subject))
        return
    words = {True: "yes", False: "no", None: "not stated"}
    sections = {
        "Functions": [
            f"{function.name}{function.signature or ''}"
            + "".join(f"\n      {line}" for line in (function.doc or "").splitlines()[:1])
            for function in symbols.functions
        ],
        "Layers": [
            layer.name
            + "".join(f"  {flag}: {words[is_set]}" for flag, is_set in layer.attributes.items())
            for layer in symbols.layers
        ],
        **({"Other exports": symbols.others} if symbols.others else {}),
    }
    print(printable(f"{subject}, {variant}"))
    for title, lines in sections.items():
        print(printable("\n  ".join([f"\n{title}", *(lines or ["none"])])))
