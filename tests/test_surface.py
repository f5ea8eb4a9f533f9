"""The public surface is exactly what the manual documents."""

import inspect
import re
from enum import Enum
from functools import reduce
from pathlib import Path

import pytest

import ridgeline as rl

ROOT = Path(__file__).parent.parent
FOR_MAINTAINERS = ("architecture.md", "adding-an-op.md")
PAGES = [
    page.read_text()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.name not in FOR_MAINTAINERS
]
# The words of each page's code.
WORDS = [
    set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", page, re.S))))
    for page in PAGES
]
MODULES = {"rl": rl, "spec": rl.spec, "nn": rl.nn, "optim": rl.optim, "math": rl.math}
PUBLIC = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
}

# For the arguments and members of these, the manual refers to PyTorch and to `kernels`.
BORROWED = ("ridgeline.nn.", "ridgeline.optim.", "ridgeline.hub.", "ridgeline.bench.")
BORROWED += ("ridgeline.swap.devices", "ridgeline.swap.repositories")
# Private, with no underscore since other floors use them.
INTERNAL_MEMBERS = {
    "rl.Kernel": {"code"},
    "rl.Op": {"forward_and_save", "intermediates", "is_builtin", "takes_none"},
    "spec.Tensor": {"folds", "is_output", "is_written"},
    "spec.Var": {"is_integer"},
}
# The manual passes their arguments by position.
BY_POSITION = ("spec.ceil_div", "spec.maximum", "spec.minimum")


def undocumented(owner, words):
    """Those that are on no page that names `owner`."""
    return set(words).difference(*(page for page in WORDS if owner.partition(".")[2] in page))


def members_of(kind):
    found = set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("ridgeline.")):
        assigned = re.findall(r"self\.(\w+)(?=(?::[^=\n]+|(?:, \S+)*) = )", inspect.getsource(base))
        found |= {*vars(base), *inspect.get_annotations(base), *assigned}
    return {name for name in found if not name.startswith("_")}


def test_what_can_be_listed_is_exported():
    assert sorted(dir(rl)) == sorted([*rl.__all__, "math", "nn", "optim", "__version__"])
    assert {*rl._HOMES, *rl.ops.__all__} <= {*rl.__all__}
    for module in (rl.spec, rl.nn, rl.optim, rl.math):
        listed = {name for name, x in vars(module).items() if not inspect.ismodule(x)}
        assert {name for name in listed if not name.startswith("_")} == {*module.__all__}


def test_every_export_is_documented():
    assert [name for name in PUBLIC if undocumented(name, [name.partition(".")[2]])] == []


def test_every_documented_name_is_exported():
    text = "\n".join(PAGES)
    for path in set(re.findall(r"(?<![\w./])(?:rl\.|ridgeline\.|(?=spec\.))(\w+(?:\.\w+)*)", text)):
        first, *rest = path.split(".")
        assert first in dir(rl), path
        if first in MODULES and rest:
            assert f"{first}.{rest[0]}" in PUBLIC, path
        reduce(getattr, [first, *rest], rl)


def test_every_argument_and_member_is_documented():
    arguments, members = {}, {}
    for name, value in PUBLIC.items():
        if inspect.ismodule(value) or value.__module__.startswith(BORROWED):
            continue
        is_class = inspect.isclass(value)
        if is_class:
            members[name] = undocumented(name, members_of(value))
        if name not in BY_POSITION and not (is_class and issubclass(value, Enum | Exception)):
            arguments[name] = undocumented(name, inspect.signature(value).parameters)
    assert {name: found for name, found in arguments.items() if found} == {}
    assert {name: found for name, found in members.items() if found} == INTERNAL_MEMBERS


SIGNATURES = [
    found
    for block in re.findall(r"^```text\n(.*?)^```", "\n".join(PAGES), re.M | re.S)
    for found in re.findall(r"^(rl\.\w+)\((.*?=.*?)\) *(?:#.*)?$", block.replace(",\n", ","), re.M)
]


@pytest.mark.parametrize(("name", "text"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_a_documented_signature_is_the_real_one(name, text):
    """One that ends in `...` is a beginning. The ops' `device` is documented once for all."""
    stand_in = eval(f"lambda {text.removesuffix(', ...')}: None")
    documented = list(inspect.signature(stand_in).parameters.values())
    real = list(inspect.signature(PUBLIC[name]).parameters.values())
    if name.removeprefix("rl.") in rl.ops.__all__:
        real = [parameter for parameter in real if parameter.name != "device"]
    if text.endswith(", ..."):
        real = real[: len(documented)]
    assert [(x.name, x.kind) for x in documented] == [(x.name, x.kind) for x in real]
    for said, found in zip(documented, real, strict=True):
        assert said.default in (..., found.default), said.name
