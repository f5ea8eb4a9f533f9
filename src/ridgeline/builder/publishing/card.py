"""A repository's card, from the project's CARD.md: a Jinja template, as for kernel-builder."""

from pathlib import Path

from jinja2 import StrictUndefined, TemplateSyntaxError
from jinja2.sandbox import SandboxedEnvironment

from ...errors import PackageError
from ...hub import files
from ...hub.builds import LocalBuilds
from ..checks import modules_of
from ..checks.layers import layers_in
from ..contents import TEMPLATES
from ..project import SIZE_LIMIT


def card_of(project: Path, builds: LocalBuilds, repo_id: str, has_benchmark: bool) -> bytes:
    path = project / "CARD.md"
    path = path if path.exists() else TEMPLATES / "project/CARD.md.in"
    facts = builds.metadata(builds.names[0])
    modules = modules_of(builds.folder(builds.names[0]), facts)
    names = modules.parsed[()].exports() or ()
    values = {
        "name": facts.name,
        "repo_id": repo_id,
        "version": facts.version,
        "license": facts.license.lower(),
        "upstream": facts.upstream,
        "source": facts.source,
        "functions": [name for name in names if name != "layers" and name.isidentifier()],
        "layers": list(layers_in(modules)),
        "has_benchmark": has_benchmark,
    }
    text = files.read_text(path, SIZE_LIMIT)
    jinja = SandboxedEnvironment(
        trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined
    )
    try:
        return jinja.from_string(text).render(values).encode()
    except TemplateSyntaxError as error:
        raise PackageError(f"{path}, line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template is code, and may raise anything
        raise PackageError(f"{path}: {error}. It may use {', '.join(values)}") from None
