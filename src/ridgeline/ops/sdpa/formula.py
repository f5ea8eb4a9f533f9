"""Attention by the framework's own ops: on a CPU, and wherever PyTorch has to see the operations.

Where the ranges can be read, it takes a block of queries at a time with only the keys that they
see. In a trace it takes all at once.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ...arrays.library import is_dtensor, library_of
from ...arrays.library.assertions import is_inspected
from ...spec.dtypes import dtype_name
from .arguments import LONGEST, VECTORS, Call, check_values

_BLOCK = 512


class _Ranges(NamedTuple):
    """Each is (batch, tokens), or (1, tokens)."""

    first: Any  # the keys that a query sees
    end: Any
    is_bad: Any


class _Problem:
    """The arrays are float32, as (batch, key heads, heads for each, tokens, width)."""

    def __init__(self, call: Call) -> None:
        self.call, self.library = call, library_of(call)
        self.xp = self.library.module
        self.tokens = call.q.shape[-3]
        self.keys, self.key_heads = call.k.shape[-3], call.k.shape[-2]
        self.q, self.k, self.v = map(self.by_head, call[:3])
        vectors = [getattr(call, name) for name in VECTORS]
        given = [x for x in vectors if x is not None]
        if given and all(self.library.known(x.sum()) is not None for x in given):
            lists = [None if x is None else x.tolist() for x in vectors[:3]]
            check_values(self.tokens, self.keys, len(given[0]), *lists)
        self.is_traced = is_dtensor(call.q) or not all(map(is_inspected, (call.q, *given)))
        self.ranges = self._ranges()

    def by_head(self, x: Any) -> Any:
        x = self.library.cast(x if self.call.offsets is None else x[None], "float32").swapaxes(1, 2)
        return x.reshape(x.shape[0], self.key_heads, x.shape[1] // self.key_heads, *x.shape[2:])

    def by_token(self, x: Any, dtype: str) -> Any:
        x = x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]).swapaxes(1, 2)
        return self.library.cast(x if self.call.offsets is None else x[0], dtype)

    def _ranges(self) -> _Ranges:
        call, xp = self.call, self.xp
        token = self.library.arange(self.tokens, call.q)[None]
        zero = token * 0
        start, tokens, keys, is_bad = zero, zero + self.tokens, zero + self.keys, zero > 0
        if call.offsets is not None:
            edge = self.library.arange(1, call.q)
            marks = xp.concatenate([edge, call.offsets, edge + self.tokens])
            sequence = xp.searchsorted(marks[1:-1], token, side="right")
            start, tokens = marks[sequence], marks[sequence + 1] - marks[sequence]
            is_inside = sequence < len(call.offsets)
            keys, is_bad = tokens * is_inside, is_bad | (marks[1:] < marks[:-1]).any()

        def of_each(vector: Any, otherwise: Any) -> Any:
            if vector is None:
                return otherwise
            if call.offsets is None:
                return vector[:, None] + zero
            return xp.concatenate([vector, edge])[sequence]

        first, end = of_each(call.key_start, zero), of_each(call.key_end, keys)
        is_bad = is_bad | (first < 0) | (first > end) | (end > keys)
        position = of_each(call.query_start, end - tokens) + (token - start)
        if call.window is not None:
            reach = min(call.window, 2 * LONGEST)
            first, end = xp.maximum(first, position - reach + 1), xp.minimum(end, position + reach)
        if call.causal:
            end = xp.minimum(end, position + 1)
        return _Ranges(first + start + 0 * end, end + start + 0 * first, is_bad)

    def blocks(self) -> Iterator[tuple[slice, slice, Any]]:
        """Queries, keys, and which of those each of these sees."""
        ends = [] if self.call.offsets is None or self.is_traced else self.call.offsets.tolist()
        cuts = () if self.is_traced else {*range(0, self.tokens, _BLOCK), *ends} - {0, self.tokens}
        for begin, stop in pairwise([0, *sorted(cuts), self.tokens]):
            rows, columns = slice(begin, stop), slice(0, self.keys)
            first, end = (x[:, None, None, rows, None] for x in self.ranges[:2])
            if not self.is_traced:
                columns = slice(0, min(1, self.keys))
                if (sees := first < end).any():
                    columns = slice(int(first[sees].min()), int(end[sees].max()))
            key = self.library.arange(self.keys, self.q)[columns]
            yield rows, columns, (first <= key) & (key < end)

    def finite(self, columns: slice) -> tuple[Any, Any, Any]:
        """Keys and values without what is not finite, and the keys that had such an element.

        A hidden key has a weight of 0, but 0 times NaN is NaN.
        """
        pairs = [
            (x[..., columns, :], self.xp.isfinite(x[..., columns, :])) for x in (self.k, self.v)
        ]
        k, v = (self.xp.where(is_finite, x, 0) for x, is_finite in pairs)
        return k, v, ~(pairs[0][1].all(-1) & pairs[1][1].all(-1))[..., None, :]

    def softmax(self, rows: slice, k: Any, is_spoilt: Any, sees: Any) -> tuple[Any, Any, Any]:
        """The weights, their log-sum-exp, and the logits."""
        call, xp = self.call, self.xp
        logits = self.q[..., rows, :] * call.factor @ k.swapaxes(-1, -2)
        if call.softcap is not None:
            logits = xp.tanh(logits / call.softcap) * call.softcap
        seen = xp.where(sees, xp.where(is_spoilt, math.nan, logits), -math.inf)
        sink = self.library.zeros((*seen.shape[:-1], 1), seen) + self.sinks()
        joined = xp.concatenate([seen, sink], -1)
        top = self.library.reduce("max", joined, (-1,), True)
        is_blind = top == -math.inf
        shares = xp.exp(joined - xp.where(is_blind, 0, top))
        total = xp.where(is_blind, 1, shares.sum(-1)[..., None])
        return shares / total, top + xp.log(total), logits

    def sinks(self) -> Any:
        if self.call.sinks is None:
            return -math.inf
        return self.library.cast(self.call.sinks, "float32").reshape(self.key_heads, -1, 1, 1)

    def poisoned(self, x: Any, whole_items: bool = False) -> Any:
        is_bad = self.ranges.is_bad
        is_bad = is_bad.any(-1)[:, None] if whole_items else is_bad
        return self.xp.where(is_bad[:, None, None, :, None], math.nan, x)


def forward(*args: Any, is_final: bool = False) -> list[Any]:
    """The result and its log-sum-exp. If `is_final`, nothing will differentiate it."""
    problem = _Problem(call := Call(*args))
    is_plain = is_final and call.softcap is None and call.sinks is None and not call.return_lse
    own = problem.library.attention if is_plain else None
    pieces = []
    for rows, columns, sees in problem.blocks():
        k, v, is_spoilt = problem.finite(columns)
        if own and not is_spoilt.any():
            out = own(problem.q[..., rows, :], k, v, sees, call.factor)
            out = problem.xp.where(sees.any(-1)[..., None], out, 0)  # even if the query is NaN
            pieces.append((out, out[..., :1]))  # only a GPU's backward would read the second
        else:
            weights, lse, _ = problem.softmax(rows, k, is_spoilt, sees)
            pieces.append((weights[..., :-1] @ v, lse))
    out, lse = (problem.poisoned(problem.xp.concatenate(x, -2)) for x in zip(*pieces, strict=True))
    dtype = dtype_name(call.q.dtype)
    return [problem.by_token(out, dtype), problem.by_token(lse, "float32")[..., 0]]


class _KeySums:
    """Kept in blocks, since adding each sequence's share to all keys would take quadratic time."""

    def __init__(self, problem: _Problem, like: Any) -> None:
        self._problem, self._like = problem, like
        cuts = () if problem.is_traced else range(_BLOCK, problem.keys, _BLOCK)
        self._spans = [*pairwise([0, *cuts, problem.keys])]
        self.blocks = [self._zeros(stop - begin) for begin, stop in self._spans]

    def _zeros(self, keys: int) -> Any:
        shape = self._like.shape
        return self._problem.library.zeros((*shape[:3], keys, shape[-1]), self._like)

    def add(self, x: Any, columns: slice) -> None:
        x = x.sum(2)[:, :, None]
        for at, (begin, stop) in enumerate(self._spans):
            first, end = max(begin, columns.start), min(stop, columns.stop)
            if first < end:
                share = x[..., first - columns.start : end - columns.start, :]
                parts = [self._zeros(first - begin), share, self._zeros(stop - end)]
                self.blocks[at] = self.blocks[at] + self._problem.xp.concatenate(parts, -2)


def backward(*args: Any) -> list[Any]:
    """The gradients of q, k, v and the sinks. It makes the weights again."""
    problem = _Problem(call := Call(*args))
    library, xp, dout = problem.library, problem.xp, problem.by_head(call.dout)
    dlse = None if call.dlse is None else problem.by_head(call.dlse[..., None])
    dq, dsinks = [], library.zeros((), dout)
    dk, dv = _KeySums(problem, problem.k), _KeySums(problem, problem.v)
    for rows, columns, sees in problem.blocks():
        k, v, is_spoilt = problem.finite(columns)
        shares, _, logits = problem.softmax(rows, k, is_spoilt, sees)
        weights = xp.where(sees, shares[..., :-1], 0)
        dweights = dout[..., rows, :] @ v.swapaxes(-1, -2)
        delta = (weights * dweights).sum(-1)[..., None]
        delta = delta if dlse is None else delta - dlse[..., rows, :]
        dlogits = xp.where(sees, weights * (dweights - delta), 0) * call.factor
        if call.softcap is not None:
            dlogits = dlogits * (1 - (logits / call.softcap) ** 2)
        dq.append(dlogits @ k)
        dk.add(dlogits.swapaxes(-1, -2) @ problem.q[..., rows, :], columns)
        dv.add(weights.swapaxes(-1, -2) @ dout[..., rows, :], columns)
        dsinks = dsinks - (shares[..., -1:] * delta).sum((0, 3, 4)).reshape(-1)
    found = [problem.poisoned(xp.concatenate(dq, -2))]
    found += [problem.poisoned(xp.concatenate(x.blocks, -2), whole_items=True) for x in (dk, dv)]
    dsinks = None if call.sinks is None else xp.where(problem.ranges.is_bad.any(), math.nan, dsinks)
    return [*(problem.by_token(x, dtype_name(call.q.dtype)) for x in found), dsinks]
