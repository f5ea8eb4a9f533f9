"""The documentation's examples run, and its links and commands are real."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
import typer

import ridgeline as rl
from ridgeline import cli
from tests.support.loopback_hub import WRITER, build, variant

pytestmark = pytest.mark.usefixtures("hub")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = typer.main.get_command(cli.app)


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def code_of(page):
    return "\n".join(blocks_of(page, "python"))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


EXAMPLES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.long] * ("import trl" in code_of(page)))
    for page in PAGES
    if code_of(page)
]


@pytest.mark.parametrize("page", EXAMPLES)
@patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1")  # trainers set other variables too
def test_examples_run(device, page, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL's
    code = code_of(page).replace("torch.cuda.is_available()", str(device == "cuda"))
    monkeypatch.setitem(sys.modules, "page", ModuleType("page"))  # torch.compile looks it up
    names = vars(sys.modules["page"])
    exec(compile(code, page.name, "exec"), names)
    assert names["device"] == device
    for kernel in (value for value in names.values() if isinstance(value, rl.Kernel)):
        dtypes = dict.fromkeys(kernel.code.interface.dtype_variables, "bfloat16")
        assert kernel.compile("sm_90a", **dtypes)["spill_bytes"] == 0


def shell_lines_of(page):
    lines = "".join(blocks_of(page, "sh")).replace("&&", "\n").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.fixture
def follow(hub, ridgeline, monkeypatch, tmp_path):
    """Types a page's shell lines, in this process since each new one would import PyTorch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def type_in(page):
        for program, *words in shell_lines_of(page):
            words = [word.replace("/shared", str(tmp_path)) for word in words]
            if program == "ridgeline":
                ridgeline(*words)
            elif program == "cd":
                monkeypatch.chdir(*words)
            elif program == "export":
                monkeypatch.setenv(*words[0].split("=", 1))
            elif program == "git":
                author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
                subprocess.run(["git", *author, *words], check=True)
            elif program == "hf":
                monkeypatch.setenv("HF_TOKEN", WRITER)
            else:  # one would leave the machine, and test_prebuilt.py runs the starter's tests
                assert program in ("pip", "pytest")

    return type_in


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*it is a dirty build")  # as Ridgeline's checkout may be
def test_the_authors_guide_ends_in_a_package_that_loads(follow):
    follow(page := ROOT / "docs" / "authoring.md")
    exec(blocks_of(page, "text")[0], names := {"rl": rl})
    assert names["relu"].squared_relu(torch.tensor([-1.0, 3.0])).tolist() == [0, 9]


def test_the_package_guide_fills_a_mirror_that_needs_no_hub(follow, hub, tmp_path, pretend_gpu):
    page = ROOT / "docs" / "packages.md"
    (tmp_path / "pyproject.toml").write_text(*blocks_of(page, "toml"))
    hub.organisations["kernels-community"] = True
    files = variant("silu_and_mul = list.append", backend={"type": "cuda"})
    hub.publish("kernels-community/activation", build({"torch-cuda": files}))
    follow(page)
    hub.stop()
    pretend_gpu((9, 0))
    exec(blocks_of(page, "text")[0], names := {"rl": rl, "out": [], "x": 1})
    assert names["out"] == [1]


def test_every_shell_line_names_a_real_command_script_or_target():
    for program, *words in (line for page in PAGES for line in shell_lines_of(page)):
        if program == "ridgeline":
            COMMAND.commands[words[0]].make_context(words[0], words[1:])  # it only parses
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    text = "".join(page.read_text() for page in PAGES)
    scripts = re.findall(r"python ((?:benchmarks|examples)/\S+\.py)", text)
    assert [script for script in scripts if not (ROOT / script).is_file()] == []


def options_of(command):
    """The long spellings of each option."""
    for option in command.params:
        if spellings := {x for x in (*option.opts, *option.secondary_opts) if x.startswith("--")}:
            yield spellings
    for inner in getattr(command, "commands", {}).values():
        yield from options_of(inner)


def test_the_options_are_those_that_the_pages_name():
    def named_in(*pages):
        text = "".join(prose_of(ROOT / "docs" / f"{page}.md") for page in pages)
        return set(re.findall(r"[` ](--[a-z][a-z-]*)", text))

    named, options = named_in("commands", "packages", "authoring", "packs"), [*options_of(COMMAND)]
    assert [spellings for spellings in options if not spellings & named] == []
    assert named.difference(*options, ["--help"]) == set()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`]*`", "", prose_of(page))
        for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"](docs/{page.name}) |" not in readme.read_text()] == []
