"""The families of transformers models, as data over the shared recipes."""

from dataclasses import replace
from typing import Any

from torch import nn

from .. import layers
from ..activations import GELUS, SILU
from ..recipe import (
    ATTENTION,
    GEGLU_MLP,
    GELU_MLP,
    LINEAR_LOSS,
    RESIDUAL,
    RMS_NORM,
    SWIGLU_MLP,
    Recipe,
    words_of,
)
from ..trials import gated_trials, norm_trials
from ..wrappers import CHECKPOINTING, wrappers_of
from . import mlp, trials
from .attention import Attention
from .block import DecoderLayer, bert_output
from .head import Head
from .helpers import Helpers, Home
from .parameters import NEW_CACHE, OLD_CACHE, has_renamed_cache, parameters_of

LLAMA_NORM = Recipe(RMS_NORM, layers.llama_rms_norm, norm_trials, insists=True)
SWIGLU = Recipe(SWIGLU_MLP, layers.swiglu_mlp, gated_trials, ("act_fn", SILU), insists=True)
_CENTERED_NORM = LLAMA_NORM._replace(forward=layers.zero_centered_rms_norm)
_GEGLU = Recipe(GEGLU_MLP, layers.geglu_mlp, gated_trials, ("act_fn", GELUS))
_BERT_OUTPUT = Recipe(RESIDUAL, bert_output, trials.output_trials)

_WINDOW = ("sliding_window", "sliding_window")
_LLAMA: dict[str, Any] = {
    "RMSNorm": LLAMA_NORM,
    "MLP": SWIGLU,
    "Attention": Attention(),
    "DecoderLayer": DecoderLayer(),
    "ForCausalLM": Head(),
}
_GEMMA = _LLAMA | {"RMSNorm": _CENTERED_NORM, "MLP": _GEGLU}
_GEMMA2 = _GEMMA | {
    "Attention": Attention(settings=(_WINDOW, ("softcap", "attn_logit_softcapping"))),
    "DecoderLayer": DecoderLayer(
        "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    ),
    "ForCausalLM": Head(softcap="final_logit_softcapping"),
}
_NORM_AND_MLP = {"RMSNorm": LLAMA_NORM, "MLP": SWIGLU}

# A class is named by its family and then by its part.
FAMILIES: dict[str, dict[str, Any]] = {
    "Llama": _LLAMA,
    "Mistral": _LLAMA | {"Attention": Attention(config_settings=("sliding_window",))},
    "Qwen2": _LLAMA | {"Attention": Attention(settings=(_WINDOW,))},
    "Qwen3": _LLAMA | {"Attention": Attention(norms="heads", settings=(_WINDOW,))},
    "Gemma": _GEMMA,
    "Gemma2": _GEMMA2,
    "Gemma3": _GEMMA2 | {"Attention": Attention(norms="transposed", settings=(_WINDOW,))},
    "Phi3": _LLAMA
    | {
        "MLP": Recipe(
            SWIGLU_MLP, layers.joined_swiglu_mlp, trials.joined_trials, ("activation_fn", SILU)
        ),
        "Attention": Attention(
            is_joined=True, has_partial_tables=True, config_settings=("sliding_window",)
        ),
        "DecoderLayer": DecoderLayer("resid_attn_dropout", after_mlp="resid_mlp_dropout"),
    },
    "Olmo2": {  # its residual sums follow the norms, so there is nothing to put them into
        "RMSNorm": Recipe(RMS_NORM, layers.olmo_rms_norm, norm_trials),
        "MLP": SWIGLU,
        "Attention": Attention(norms="tokens", keeps_dtype=True),
        "ForCausalLM": Head(),
    },
    "GPT2": {
        "MLP": Recipe(GELU_MLP, mlp.gpt2_mlp, trials.gpt2_trials, ("act", GELUS)),
        "LMHeadModel": Head(
            "transformer",
            output="CausalLMOutputWithCrossAttentions",
            outputs=(*Head.outputs, "cross_attentions"),
        ),
    },
    "Bert": {
        "Intermediate": Recipe(
            GELU_MLP,
            mlp.bert_intermediate,
            trials.intermediate_trials,
            ("intermediate_act_fn", GELUS),
        ),
        "SelfOutput": _BERT_OUTPUT,
        "Output": _BERT_OUTPUT,
        "ForMaskedLM": Head(
            "bert",
            ("cls", "predictions", "decoder"),
            "transform",
            is_causal=False,
            output="MaskedLMOutput",
            outputs=("hidden_states", "attentions"),
        ),
    },
    **dict.fromkeys(("Mistral3", "Mistral4", "Mixtral", "Ministral", "Ministral3"), _NORM_AND_MLP),
    **dict.fromkeys(("Qwen2Moe", "Qwen2VL", "Qwen2_5_VL"), _NORM_AND_MLP),
    **dict.fromkeys(("Qwen3Moe", "Qwen3VLText", "Qwen3VLMoeText"), _NORM_AND_MLP),
    **dict.fromkeys(
        ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe"), _NORM_AND_MLP | {"RMSNorm": _CENTERED_NORM}
    ),
}
CLASSES = {family + part: x for family, parts in FAMILIES.items() for part, x in parts.items()}

_LOSSES = (
    ("transformers.loss.loss_utils", "ForCausalLMLoss"),
    ("transformers.loss.loss_utils", "fixed_cross_entropy"),
    ("torch.nn.functional", "cross_entropy"),
)
_ATTENTION_WORDS = """
    _attn_implementation ALL_ATTENTION_FUNCTIONS apply_rotary_pos_emb attention_dropout
    attention_mask attn_logit_softcapping config contiguous dropout eager_attention_forward
    get_interface getattr head_dim hidden_states k_norm k_proj layer_idx num_attention_heads
    num_key_value_heads o_proj past_key_values position_embeddings q_norm q_proj qkv_proj reshape
    scaling shape sliding_window softcap training transpose update v_proj view
"""
_BLOCK_WORDS = """
    attention_mask hidden_states input_layernorm mlp position_embeddings position_ids
    post_attention_layernorm post_feedforward_layernorm pre_feedforward_layernorm
    resid_attn_dropout resid_mlp_dropout self_attn use_cache
"""
_HEAD_WORDS = """
    attention_mask attentions bert CausalLMOutputWithCrossAttentions CausalLMOutputWithPast cls
    config cross_attentions CrossEntropyLoss encoder_attention_mask encoder_hidden_states
    final_logit_softcapping hidden_states input_ids inputs_embeds int isinstance labels
    last_hidden_state lm_head logits logits_to_keep loss loss_function MaskedLMOutput model
    position_ids return_dict slice slice_logits_to_keep tanh token_type_ids torch transformer
    use_cache view vocab_size
"""


def recipe_of(base: type[nn.Module]) -> Recipe | None:
    is_theirs = base.__module__.startswith("transformers.models.")
    found = CLASSES.get(base.__name__) if is_theirs else None
    if not isinstance(found, Attention | DecoderLayer | Head):
        return found
    home, parameters = base.__module__, parameters_of(base)
    is_renamed = has_renamed_cache(parameters)
    if isinstance(found, Attention):
        rotary = Helpers((home, "apply_rotary_pos_emb"), (home, "rotate_half"))
        forward: Any = replace(found, home=Home(home), helpers=rotary, has_renamed_cache=is_renamed)
        words = _words(_ATTENTION_WORDS, *(NEW_CACHE, "kwargs") * is_renamed)
        return Recipe(ATTENTION, forward, trials.attention_trials, words=words)
    cache = NEW_CACHE if is_renamed else OLD_CACHE
    if isinstance(found, DecoderLayer):
        checkpoints = CHECKPOINTING in wrappers_of(base.forward)
        forward = replace(found, parameters=parameters, checkpoints=checkpoints)
        return Recipe(RESIDUAL, forward, trials.block_trials, words=_words(_BLOCK_WORDS, cache))
    forward = replace(
        found,
        parameters=parameters,
        helpers=Helpers(*_LOSSES),
        outputs=tuple(cache if name == OLD_CACHE else name for name in found.outputs),
        slicer_home=Home(home) if "slice_logits_to_keep" in words_of(base) else None,
    )
    return Recipe(LINEAR_LOSS, forward, trials.head_trials, words=_words(_HEAD_WORDS, cache))


def _words(text: str, *more: str) -> frozenset[str]:
    return frozenset((*text.split(), *more))
