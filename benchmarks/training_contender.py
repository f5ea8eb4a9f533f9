"""One contender on one model, in a process that training.py starts.

Nothing here imports Ridgeline before the first step, which has to pay for that import.
"""

import gc
import math
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import transformers
from remote import serve
from torch import Tensor

PROMPT_TOKENS = 16
SAMPLED = 256  # elements of each gradient, and logits of each token, that go back for checking


class Contender:
    def __init__(self, name: str, folder: str, device: str, batch: int, tokens: int) -> None:
        transformers.logging.set_verbosity_error()
        self.name, self.device = name, torch.device(device)
        self.on_gpu = self.device.type == "cuda"
        self.config = transformers.AutoConfig.from_pretrained(folder)
        if name == "Liger":
            liger = import_module("liger_kernel.transformers")
            getattr(liger, f"apply_liger_kernel_to_{self.config.model_type}")()
        seeded = torch.Generator().manual_seed(0)
        tokens_on_host = torch.randint(self.config.vocab_size, (batch, tokens), generator=seeded)
        self.batch = tokens_on_host.to(self.device)
        self.model = self.forward = self._build(torch.bfloat16)
        self._release()

    def _build(self, dtype: torch.dtype) -> Any:
        with self.device:
            return transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype)

    def _weights(self) -> list[Tensor]:
        return [weight for _, weight in sorted(self.model.named_parameters())]

    def _release(self) -> None:
        self.model.zero_grad()
        for weight in self._weights():
            weight.untyped_storage().resize_(0)
        if self.on_gpu:
            torch.cuda.empty_cache()

    @contextmanager
    def _loaded(self, *, training: bool) -> Iterator[None]:
        """Weights come from the seed for each turn, so that a waiting process holds no memory."""
        seeded = torch.Generator(self.device).manual_seed(0)
        neutral = 0.0 if self.config.model_type.startswith("gemma") else 1.0  # for a norm
        try:
            for weight in self._weights():
                weight.untyped_storage().resize_(weight.nbytes)
                weight.detach().normal_(neutral if weight.ndim == 1 else 0, 0.02, generator=seeded)
            self.model.train(training)
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            gc.collect()
            raise
        finally:
            self._release()

    def _seconds(self, call: Callable[[], object]) -> float:
        synchronize = torch.cuda.synchronize if self.on_gpu else torch.cpu.synchronize
        synchronize()
        started = time.perf_counter()
        call()
        synchronize()
        return time.perf_counter() - started

    def _peak_gib(self) -> float | None:
        """Since the last time that it was read."""
        if not self.on_gpu:
            return None
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak / 2**30

    def _apply(self) -> None:
        if self.name == "Ridgeline":
            import_module("ridgeline").kernelize(self.model)
        if self.name == "torch.compile" and self.forward is self.model:
            self.forward = torch.compile(self.model)

    def _backward(self) -> Tensor:
        loss = self.forward(input_ids=self.batch, labels=self.batch, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def _step(self) -> None:
        self._backward()
        self.model.zero_grad()

    def first_step(self) -> dict[str, Any]:
        """Times it, and then runs another, whose results stand for those of the timed steps."""
        with self._loaded(training=True):
            applying = self._seconds(self._apply)
            result: dict[str, Any] = {"first_step_s": applying + self._seconds(self._step)}
            result["loss"] = self._backward().item()
            gradients = [weight.grad.flatten() for weight in self._weights()]
            norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]
            result["gradient_norm"] = torch.stack(norms).norm().item()
            samples = [each[:: len(each) // SAMPLED | 1] for each in gradients]
            result["sample"] = torch.cat(samples).tolist()
            del gradients, samples
        if self.name == "Ridgeline":
            report = import_module("ridgeline").kernel_report(self.model)
            result |= {"kernelize_s": applying, "swapped": sum(each.swapped for each in report)}
        return result

    def steps(self, count: int) -> tuple[list[float], float | None]:
        with self._loaded(training=True):
            self._step()
            self._peak_gib()
            return [self._seconds(self._step) for _ in range(count)], self._peak_gib()

    def _generate(self, count: int, **options: bool) -> Any:
        prompt = self.batch[:1, :PROMPT_TOKENS]
        return self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            pad_token_id=0,
            **options,
        )

    def warm_decoding(self, count: int) -> tuple[list[int], list[list[float]]]:
        """Attention plans each length once. Returns the tokens and some of their logits."""
        with self._loaded(training=False):
            output = self._generate(count, return_dict_in_generate=True, output_logits=True)
            logits = torch.cat(output.logits)[:, :SAMPLED]
            return output.sequences[0, -count:].tolist(), logits.tolist()

    def decode(self, count: int) -> float:
        """Seconds a token. The short prompt's pass, which gives the first, counts as one."""
        with self._loaded(training=False):
            self._generate(2)
            return self._seconds(lambda: self._generate(count)) / count

    def import_trainer(self) -> None:
        import_module("transformers.trainer")

    def trainer(self, weights: str, steps: int) -> dict[str, Any]:
        """Replaces the model, so this is for a process that does nothing else."""
        del self.model, self.forward
        gc.collect()
        self.model = self.forward = self._build(getattr(torch, weights))
        with self._loaded(training=True), tempfile.TemporaryDirectory() as folder:
            self._apply()
            arguments = transformers.TrainingArguments(
                folder,
                bf16=True,
                use_cpu=not self.on_gpu,
                max_steps=steps,
                per_device_train_batch_size=len(self.batch),
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                logging_nan_inf_filter=False,
            )
            rows = [{"input_ids": row, "labels": row} for row in self.batch.cpu()]
            trainer = transformers.Trainer(self.model, arguments, train_dataset=rows)
            trainer.remove_callback(transformers.PrinterCallback)
            self._peak_gib()
            result = {"loss": trainer.train().training_loss, "peak_gib": self._peak_gib()}
            trainer.optimizer.state.clear()
        if not math.isfinite(result["loss"]):
            raise ValueError(f"the loss is {result['loss']}")
        return result


if __name__ == "__main__":
    serve(Contender)
