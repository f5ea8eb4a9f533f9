"""The parts that the schema of `build.toml` is made of. Each refusal suggests a fix."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from ..errors import RidgelineError
from ..hub.request import stays_inside

_KINDS = {
    "list_type": "a list",
    "string_type": "a string",
    "int_type": "an integer",
    "dict_type": "a table",
    "model_type": "a table",
}


class KeyMistake(ValueError):
    """A mistake in one key of the table that is being checked."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def spelled(value: object) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def guess(given: str, known: Collection[str]) -> str:
    close = get_close_matches(given.strip().lower(), known, 1, 0.6)
    return f"Did you mean {spelled(close[0])}?" if close else f"Choose from: {', '.join(known)}"


def one_of(*choices: str) -> AfterValidator:
    def check(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{spelled(text)} is unknown. {guess(text, choices)}")
        return text

    return AfterValidator(check)


def matching(pattern: str, expected: str, fix: Callable[[str], str] = str.strip) -> AfterValidator:
    def check(text: str) -> str:
        if re.fullmatch(pattern, text, re.ASCII):
            return text
        fixed = fix(text)
        advice = f". Write {spelled(fixed)}" if re.fullmatch(pattern, fixed, re.ASCII) else ""
        raise ValueError(f"expected {expected}, got {spelled(text)}{advice}")

    return AfterValidator(check)


def checked_by(check: Callable[[str], object]) -> AfterValidator:
    def run(text: str) -> str:
        try:
            check(text)
        except RidgelineError as error:
            raise ValueError(str(error).partition(": ")[2]) from None
        return text

    return AfterValidator(run)


def _project_path(text: str) -> str:
    path = posixpath.normpath(text)
    # nvcc hands paths to a shell, and ninja has no way to spell some characters.
    if odd := re.search(r"[\\$`\"'|;,&<>*?\x00-\x1f]", path):
        advice = ": use / between folders" if odd[0] == "\\" else ""
        raise ValueError(f"expected a path with no {spelled(odd[0])}, got {spelled(text)}{advice}")
    if not text or not (path == "." or stays_inside(path)):
        raise ValueError(f"expected a path inside the project, got {spelled(text)}")
    return path


ProjectPath = Annotated[str, AfterValidator(_project_path)]
Flag = Annotated[str, matching(r"[^\x00-\x1f]+", "a flag on one line")]


class Table(BaseModel):
    model_config = ConfigDict(
        frozen=True, strict=True, alias_generator=lambda name: name.replace("_", "-")
    )

    @classmethod
    def misplaced(cls, key: str) -> str | None:
        """Advice for a key that belongs elsewhere."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [str(field.alias) for field in cls.model_fields.values()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                raise KeyMistake(key, f"unknown key. {cls.misplaced(key) or guess(key, known)}")
        return given


def _wrong_kind(kind: str, given: object) -> str:
    fixed: object = None
    if kind == "list_type" and not isinstance(given, dict):
        fixed = [given]
    elif kind == "int_type" and (digits := re.match(r"v?(\d{1,9})\b", str(given))):
        fixed = int(digits[1])
    advice = "" if fixed is None else f". Write {spelled(fixed)}"
    if kind == "string_type" and isinstance(given, int | float):
        advice = ". Put it in quotes"
    return f"expected {_KINDS[kind]}, got {spelled(given)}{advice}"


def explain(errors: ValidationError, examples: dict[str, str]) -> str:
    """The first mistake, as "key: problem". `examples` has a value for each required key."""
    error = errors.errors()[0]
    place, cause = list(error["loc"]), error.get("ctx", {}).get("error")
    if isinstance(cause, KeyMistake):
        place.append(cause.key)
    if error["type"] == "missing":
        example = examples.get(str(place[-1]))
        problem = "this key is required" + (f". Add {example}" if example else "")
    elif error["type"] in _KINDS:
        problem = _wrong_kind(error["type"], error["input"])
    else:
        problem = str(cause or f"{error['msg'].lower()}, got {spelled(error['input'])}")
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place if p != "[key]")
    return f"{key.removeprefix('.')}: {problem}" if key else problem
