"""Under torch.compile, attention gets a matrix only where the ranges would have to be read."""

import pytest
import torch
from torch.nn import functional

import ridgeline as rl
from tests.support.twins import batch, tiny

PADDED = torch.arange(12).expand(2, 12) > 2
CASES = {
    "plain": ("llama", {}, {"use_cache": False}, False),
    "new cache": ("llama", {}, {"use_cache": True}, False),
    "padded": ("llama", {}, {"attention_mask": PADDED.long()}, True),
    "packed": ("llama", {}, {"position_ids": torch.arange(12)[None] % 5, "use_cache": False}, True),
    "long window": ("mistral", {"sliding_window": 13}, {"use_cache": False}, False),
    "short window": ("mistral", {"sliding_window": 8}, {"use_cache": False}, False),
}


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_a_compiled_model_has_the_mask_that_it_needs(compiled, case, monkeypatch):
    monkeypatch.setattr("ridgeline.recipes.attention.is_faster", lambda *_: True)
    family, settings, inputs, needs_mask = CASES[case]
    model, tokens, masks = tiny(family=family, num_hidden_layers=1, **settings), batch(), []

    def look(graph, _):
        calls = (
            x for x in graph.graph.nodes if x.target is functional.scaled_dot_product_attention
        )
        masks.extend(call.kwargs["attn_mask"] for call in calls)
        return graph

    with torch.no_grad():
        expected = model(tokens["input_ids"], **inputs).logits
        found = compiled(rl.kernelize(model), backend=look)(tokens["input_ids"], **inputs).logits
    assert [mask is not None for mask in masks] == [True] * needs_mask
    torch.testing.assert_close(found[:, 3:], expected[:, 3:], atol=1e-4, rtol=1e-4)
