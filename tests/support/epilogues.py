"""Random epilogues, as text. They hold odd numbers, ties, masks and arithmetic on reductions."""

import math
import re
from typing import NamedTuple

import torch

from ridgeline import math as m
from tests.support.gemm import coarse

SHAPE = (2, 3, 4)
OPERANDS = {"whole": SHAPE, "row": (4,), "column": (3, 1), "single": (), "outer": (2, 1, 1)}
ARGUMENTS = ["whole", "row", "column", "single", "number", "flags"]  # `outer` is in the closure

_PLAIN = ["0", "1", "2", "3", "-1", "0.5", "-0.25", "1.5", "True", "False", "-0.0"]
_ODD = ["math.inf", "-math.inf", "math.nan", "2**62", "1e300", "5e-324"]
_UNARY = "exp log sqrt rsqrt abs relu leaky_relu tanh sigmoid silu hardswish gelu gelu_tanh"
# x is a value, y any operand, and p and q are masks.
_STEPS = [
    *(f"m.{name}({{x}})" for name in _UNARY.split()),
    *(f"{{x}} {sign} {{y}}" for sign in ("+", "-", "*", "/", "**", "+", "*")),
    *(f"{{y}} {sign} {{x}}" for sign in ("+", "-", "*", "/", "**", "+", "*")),
    *("-{x}", "+{x}", "abs({x})", "{x} * {p}", "rounded({x}, 'bfloat16')"),
    *("m.maximum({x}, {y})", "m.minimum({y}, {x})", "m.leaky_relu({x}, {y})"),
    *("m.clamp({x}, {y})", "m.clamp({x}, -1, {y})", "m.where({p}, {x}, {y})"),
    "m.where({p}, {y}, {x})",
]
_TESTS = [
    *(f"{{x}} {sign} {{y}}" for sign in ("<", "<=", ">", ">=", "==", "!=")),
    *("{y} < {x}", "{p} & {q}", "{p} | {q}", "{p} ^ {q}", "~{p}", "m.cast({x}, 'bool')"),
    *("m.where({x} > 0, {x} < 1, {x} < -1)", "({x} > 0) * ({x} < 1)"),
]
_AXES = [None, 0, 1, -1, (0, 1), (0, 2), (-1, 1), ()]


def rounded(x, dtype):
    """In an epilogue a cast only rounds, and lets the gradient through as it is."""
    if "requires_grad" not in dir(x):  # a stand-in refuses to be asked for its type
        return m.cast(x, dtype) * 1
    return torch.where(x.isfinite(), x + (m.cast(x, dtype).double() - x).detach(), x)


class Program(NamedTuple):
    text: str
    factors: list
    arrays: dict

    def bound(self, arrays):
        """The function, and its `args`."""
        names = {"m": m, "math": math, "rounded": rounded, **arrays}
        exec(self.text, names)
        return names["function"], [arrays[name] for name in ARGUMENTS]


def random_program(random, steps):
    """It is valid: it runs on real arrays, and feeds no reduction back into the tile."""
    torch.manual_seed(random.randrange(2**32))
    sums = ["acc", "up"][: random.choice([1, 1, 2])]
    shapes = [(*SHAPE[:2], 2), *[(2, SHAPE[2])] * len(sums)]
    factors = [coarse(*shape, dtype=torch.float64) for shape in shapes]
    arrays = {name: coarse(*shape, dtype=torch.float64) for name, shape in OPERANDS.items()}
    arrays |= {"number": random.choice([0.5, 2, -1.0]), "flags": torch.rand(4) < 0.5}
    real = {"m": m, "math": math, "rounded": rounded, **arrays}
    real |= {name: factors[0] @ b for name, b in zip(sums, factors[1:], strict=True)}
    stages = dict.fromkeys(arrays, "outside") | dict.fromkeys(sums, "tile")
    floats, masks, lines = [*OPERANDS, *sums], ["flags"], []
    numbers = _PLAIN + _ODD * (random.random() < 0.2)

    def pick(names, stage):
        fitting = [name for name in names if stages[name] in (stage, "outside")]
        return random.choice(fitting[-3:] if random.random() < 0.5 else fitting)

    while len(lines) < steps:
        inside = [name for name in floats if stages[name] != "outside"]
        x = random.choice(random.choice([inside, inside[-2:], inside[-1:], ARGUMENTS[:4]]))
        stage, kind = stages[x], random.random()
        y = random.choice([pick(floats, stage)] * 2 + [random.choice([*numbers, "number"])])
        used = {"x": x, "y": y, "p": pick(masks, stage), "q": pick(masks, stage)}
        form = random.choice(_STEPS if kind < 0.8 else _TESTS)
        found = {stages.get(used[key]) for key in used if f"{{{key}}}" in form}
        stage = stage if stage in found else "outside"
        if kind < 0.15 and stages[x] != "outside":
            reduction, stage = random.choice(["sum", "mean", "max", "min"]), "reduced"
            form = f"m.{reduction}({{x}}, {random.choice(_AXES)}, {random.random() < 0.5})"
        elif kind > 0.95 and stages[used["p"]] != "outside":
            reduction, stage = random.choice(["max", "min"]), "reduced"
            form = f"m.{reduction}({{p}}, {random.choice(_AXES)})"
        # PyTorch has no gradient for a bool's power, and rounds that of a cast after a reduction.
        if ("**" in form and y in ("True", "False")) or ("rounded" in form and stage == "reduced"):
            continue
        name, text = f"v{len(lines)}", form.format(**used | {"y": f"({y})"})
        try:
            real[name] = eval(text, real)
        except (IndexError, RuntimeError):  # shapes that do not fit, or PyTorch's dislike of a bool
            continue
        stages[name] = stage
        (floats if kind < 0.8 else masks).append(name)
        lines.append(f"{name} = {text}")
    inside = [name for name, stage in stages.items() if stage != "outside"]
    unused = [name for name in inside if len(re.findall(rf"\b{name}\b", " ".join(lines))) < 2]
    results = [*unused[-6:], *random.choices(inside, k=random.randrange(3))]
    head = f"def function({', '.join(sums + ARGUMENTS)}):"
    return Program("\n    ".join([head, *lines, f"return {', '.join(results)},"]), factors, arrays)
