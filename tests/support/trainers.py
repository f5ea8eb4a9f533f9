"""TRL's trainers on a tiny model, with a word for each token."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.models import SIZES, tiny

WORDS = ["<pad>", "<eos>", *(f"w{at}" for at in range(SIZES["vocab_size"] - 2))]


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def saved_model(folder, family="llama", dtype=torch.float32, device="cpu", seed=0, **options):
    """From a folder, where a trainer finds it again for a reference."""
    torch.manual_seed(seed)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    tiny(family, initializer_range=0.2, **ids, **options).to(dtype).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)


def _text(seed, length):
    return "".join(f" w{(seed * 31 + at * at * 7) % 126}" for at in range(length))


def _reward(completions, **_):
    return [float(len(text) % 7) for text in completions]


def trainer(kind, model, folder, given=(), **options):
    """`kind` is "SFT", "DPO", "GRPO" or "Distillation". `given` goes to the trainer itself."""
    import datasets
    import trl

    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"]}.get(kind, [])
    rows = [
        {"prompt": _text(row, 3 + row % 4)}
        | {name: _text(row + 9 + at, 20 - row - 3 * at) for at, name in enumerate(answers)}
        for row in range(8)
    ]
    settings = {
        "use_cpu": model.device.type == "cpu",
        "bf16": False,
        "per_device_train_batch_size": 4,
        "max_steps": 2,
        "logging_steps": 1,
        # Adam and clipping would hide a gradient of the wrong scale.
        "optim": "sgd",
        "max_grad_norm": 0,
        "learning_rate": 0.01,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    settings |= {} if answers else {"max_completion_length": 6}
    settings |= {"num_generations": 2} if kind == "GRPO" else {}
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        **({"reward_funcs": _reward} if kind == "GRPO" else {}) | dict(given),
    )


def logs(trainer):
    """Trains, and gives what each step logged, less its times."""
    trainer.train()
    steps = trainer.state.log_history[:-1]
    return [{name: x for name, x in step.items() if "time" not in name} for step in steps]
