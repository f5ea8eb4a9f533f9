import pytest
import torch
import transformers

import ridgeline as rl
from tests.support.twins import batch, compare, tiny

WAYS = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
    "no cache": {"use_cache": False},
}


def generate(model, tokens, mask, count, **options):
    output = model.generate(
        tokens,
        attention_mask=mask,
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return output.sequences, torch.stack(output.logits)


@pytest.mark.long
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_generation_gives_the_same_tokens(device, family, way, padded):
    tokens = batch(device)["input_ids"][: 2 if padded else 1, :7]
    if padded:
        tokens[0, :3] = 0
    texts = []

    def scenario(model, kernelize):
        text, logits = generate(kernelize(model).eval(), tokens, tokens != 0, 6, **WAYS[way])
        texts.append(text.tolist())
        return {"logits": logits}

    # In 16 bits, near ties would go either way.
    compare(scenario, tiny(device, family), torch.float32)
    assert texts[0] == texts[1]


def test_decoding_in_bfloat16(device):
    tokens = batch(device)["input_ids"][:1, :10]

    @torch.no_grad()
    def scenario(model, kernelize):
        output = kernelize(model).eval()(tokens[:, :5], use_cache=True)
        logits = [output.logits]
        for token in tokens[:, 5:].split(1, dim=1):
            output = model(token, past_key_values=output.past_key_values)
            logits.append(output.logits)
        return {"logits": torch.cat(logits, dim=1)}

    compare(scenario, tiny(device), torch.bfloat16)


@pytest.mark.long
@pytest.mark.hub
def test_a_real_model_says_the_same():
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the Hub is out of reach: {error}")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "Why is the sky blue?"}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    inputs = prompt["input_ids"], prompt["attention_mask"], 24
    expected, stock_logits = generate(model, *inputs)
    text, logits = generate(rl.kernelize(model), *inputs)
    assert text.tolist() == expected.tolist()
    assert 0 < (logits - stock_logits).norm() < 1e-4 * stock_logits.norm()
    assert "the fast loop" in str(rl.kernel_report(model))
