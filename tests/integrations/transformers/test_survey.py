"""A quick part of benchmarks/survey.py: one type for each way of writing a layer."""

import pytest

from benchmarks.survey import survey

EVERYTHING = ("Norms", "MLP", "RoPE", "Attention", "Residual", "Loss")


@pytest.mark.parametrize(
    ("kind", "task", "missing"),
    [
        ("smollm3", "CausalLM", ()),  # layers without RoPE
        ("granite", "CausalLM", ()),  # scaled residuals and logits
        ("glm4", "CausalLM", ()),  # partial, interleaved RoPE and sandwich norms
        ("arcee", "CausalLM", ()),  # squared ReLU
        ("qwen3_5_text", "CausalLM", ()),  # gated norms, multimodal RoPE
        ("olmo3", "CausalLM", ("Residual",)),  # norms after the layers
        ("gpt_neox", "CausalLM", ("Residual",)),  # joined QKV, parallel residuals
        ("gpt_oss", "CausalLM", ("MLP",)),  # experts, and tables for half a head
        ("cohere", "CausalLM", ()),  # a LayerNorm that is written out
        ("llama4_text", "CausalLM", ()),  # RoPE by complex numbers
        ("falcon_h1", "CausalLM", ()),  # multipliers in the MLP
        ("gemma4", "CausalLM", ("RoPE",)),  # its soft cap comes from a method of the config
        ("llava", "ImageTextToText", ()),
        ("roberta", "MaskedLM", ("RoPE",)),
        ("modernbert", "MaskedLM", ()),
        ("bart", "Seq2SeqLM", ("RoPE",)),  # an MLP inside the layer, and a bias of the logits
        ("t5", "Seq2SeqLM", ("RoPE", "Attention")),  # a cast under a condition
    ],
)
def test_a_type_is_fused_and_computes_the_same(kind, task, missing):
    result = survey(kind, task)
    assert result.difference is None
    more = ("Experts",) * (kind == "gpt_oss")
    assert result.fused == tuple(x for x in EVERYTHING if x not in missing) + more
