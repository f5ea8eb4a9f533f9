"""The loop of one call: the prompt's pass, and then a step for each token."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ArgumentValueError
from ..integrations import generation as theirs
from ..ops.sampling.op import NOTHING_TO_DRAW
from .cache import LONGEST_TAIL
from .choosing import Chooser
from .step import Step
from .text import Text, lent
from .tracing import Request


class Call(NamedTuple):
    """What transformers hands to its own loop."""

    model: Any
    prompt: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    inputs: dict[str, Any]  # for the forward


class Loop:
    """Unless code of the user's has to see each token first, the GPU runs ahead of the host.

    The steps that it has taken past the end are dropped.
    """

    def __init__(self, call: Call, step: Step, request: Request) -> None:
        self._call, self._step, self._counts = call, step, request.counts.clone()
        self._cache = theirs.cache_to_fill(request.cache)
        self._chooser = Chooser(call.processors, call.config)
        self._stops = theirs.stops_of(call.criteria, call.config, len(call.prompt))
        self._text = Text(call.prompt, self._stops.ends, self._stops.pad)
        self.runs_ahead = self._chooser.is_pure and self._stops.are_known
        # At the model's last position, a step that stock would not take could fault.
        # Embeddings, padding or a cache set the text's length apart from its positions.
        last = theirs.longest_text(call.model) + call.prompt.shape[1] - request.first
        self._risky = range(last - self._text.most_ahead, last + 2)
        self._unsent: deque[Any] = deque()
        self._opened = self._full = 0  # the text's length when the tail is empty, and when full

    def start(self) -> None:
        """The prompt's pass, and the first token."""
        model, prompt, _, _, config, _, inputs = self._call
        output = model._prefill(prompt, config, inputs | {theirs.cache_name(): self._cache})
        self._text.reserve(1)
        self._append(output.logits[:, -1])
        self._opened = self._full = self._text.length

    def fits_its_cache(self) -> bool:
        return self._step.fits(self._cache)

    def _open(self) -> None:
        text, cache = self._text, self._cache
        self._step.cache.append_to(cache, text.length - self._opened)
        self._counts[:-1] += text.length - self._opened
        room = min(LONGEST_TAIL, self._stops.length - text.length)
        self._opened, self._full = text.length, text.length + room
        text.reserve(room)
        self._step.open(cache, room, self._counts.clone())

    def _append(self, logits: Tensor) -> None:
        self._text.append(self._chooser.choose(self._text.so_far(), logits), self._step.tokens)

    def _is_careful(self) -> bool:
        return not self.runs_ahead or self._text.length in self._risky

    def _is_over(self) -> bool:
        return self._text.has_ended or self._text.seen >= self._stops.length

    def _see(self) -> None:
        text = self._text
        self._unsent.append(text.see_next())
        if self._is_careful() and text.seen == text.length:
            with lent(text.so_far()) as own:
                text.end(self._call.criteria(own, self._chooser.scores))
            self._step.tokens.copy_(own[:, -1:])

    def _queue(self) -> None:
        """The steps that need not wait for the host. A full tail does: it cannot be taken back."""
        text = self._text
        while not self._is_over() and text.length < self._stops.length:
            if text.length - text.seen >= (1 if self._is_careful() else text.most_ahead):
                return
            if text.length == self._full:
                if self._full != self._opened and text.seen < text.length:
                    return
                self._open()
            self._append(self._step.run())

    def keep_busy(self) -> None:
        """Goes on as far as it can at once, unseen from outside the call."""
        while self._text.has_news() and not self._is_over():
            self._see()
        self._queue()

    def _send(self) -> None:
        while self._unsent:
            if (tokens := self._unsent.popleft()).min() < 0:
                raise ArgumentValueError(f"generate: no token can be drawn: {NOTHING_TO_DRAW}")
            if self._call.streamer is not None:
                self._call.streamer.put(torch.from_numpy(tokens))

    def finish(self) -> Any:
        """Gives what `generate` returns."""
        text, cache, (_, prompt, _, _, config, streamer, _) = self._text, self._cache, self._call
        try:
            self._send()
            while not self._is_over():
                self._queue()
                self._see()
                self._send()
        finally:  # a conversation may go on from a reply that was cut short
            if theirs.is_users(cache) or (config.return_dict_in_generate and self._is_over()):
                self._step.cache.append_to(cache, max(text.seen - self._opened, 0))
        if streamer is not None:
            streamer.end()
        sequences, count = text.so_far(text.seen).contiguous(), text.seen - prompt.shape[1]
        if not config.return_dict_in_generate:
            return sequences
        scores, logits = (x and x[:count] for x in (self._chooser.scores, self._chooser.logits))
        return theirs.output(sequences, scores, logits, cache)
