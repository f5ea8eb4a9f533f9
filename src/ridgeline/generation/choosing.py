"""From a step's logits to its tokens, as transformers' processors and criteria say."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..integrations import generation as theirs
from ..ops.sampling import op as sampling
from ..recording.capture import CAPTURING
from .cache import LONGEST_TAIL
from .text import lent

_SAMPLED = (torch.float32, torch.bfloat16, torch.float16)


class Chooser:
    """`rl.sample` stands for the last processors, if they are its filters. The others run."""

    def __init__(self, processors: Any, config: Any) -> None:
        is_dict = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if is_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if is_dict and config.output_logits else None
        self._samples, self._processors = bool(config.do_sample), processors
        self._filters: dict[str, Any] = {} if self._samples else {"temperature": 0.0}
        self.is_pure = theirs.are_pure(processors)
        if self.is_pure and self._samples and self.scores is None:
            self._processors, self._filters = theirs.split_off_filters(processors)
        if "top_k" in self._filters:
            self._filters["top_k"] = min(self._filters["top_k"], sampling.MOST_CLASSES)
        self._uniform: Iterator[Tensor] = iter(())
        self._banned: dict[int, Tensor] = {}

    def _draw(self, logits: Tensor) -> Tensor:
        if (row := next(self._uniform, None)) is not None:
            return row
        make = torch.rand if self._samples else torch.zeros
        with CAPTURING:
            rows = make((LONGEST_TAIL, len(logits)), dtype=torch.float32, device=logits.device)
        # To split them all now would hold up the first step.
        self._uniform = (rows[at] for at in reversed(range(LONGEST_TAIL)))
        return next(self._uniform)

    def _processed(self, text: Tensor, scores: Tensor) -> Tensor:
        is_copied = False
        for at, processor in enumerate(self._processors):
            if (length := theirs.shortest_text(processor)) is None:
                scores, is_copied = (
                    processor(text, scores.to(torch.float32, copy=not is_copied)),
                    True,
                )
            elif text.shape[1] < length:
                if at not in self._banned:
                    self._banned[at] = processor(text, torch.zeros_like(scores[:1])) < 0
                scores = scores.masked_fill(self._banned[at], -math.inf)
        return scores

    def choose(self, text: Tensor, logits: Tensor) -> Tensor:
        """A token for each row, or -1 where none can be drawn."""
        if self.logits is not None or self.scores is not None or not self.is_pure:
            logits = logits.to(torch.float32, copy=True)
        if self.is_pure:
            scores = self._processed(text, logits)
        else:
            with lent(text) as own:
                scores = self._processors(own, logits)
        self.logits = None if self.logits is None else (*self.logits, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)
        if scores.dtype not in _SAMPLED:  # a processor's. Rounding must not make the largest tie
            scores = (scores - scores.amax(-1, True).nan_to_num(0, 0, 0)).float()
        tokens: Tensor = sampling.routine(
            *sampling.Call(scores, self._draw(scores), **self._filters)
        )
        return tokens
