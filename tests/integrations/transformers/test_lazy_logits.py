import copy
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32

import ridgeline as rl
from tests.support.logits import Doubling, is_pending, saved_and_loaded
from tests.support.twins import batch, compare, gradients, tiny

USES = {
    "slice": lambda x: x[:, :-1].contiguous(),
    "join": lambda x: torch.cat([x, x.double()]),
    "in place": lambda x: x.mul_(2).clamp_(max=1),
    "in place through a view": lambda x: (x[0].zero_(), x + 0)[1],
    "reshaped in place": lambda x: x.view_as(x).unsqueeze_(0).detach(),
    "function": Doubling.apply,
    "our op": rl.softmax,
    "data": lambda x: (setattr(x, "data", x.data * 2), x.detach())[1],
    "dlpack": lambda x: torch.from_dlpack(torch.to_dlpack(x.detach())),
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().float().numpy()),
    "saved": lambda x: saved_and_loaded(x).detach(),
    "copied": lambda x: copy.deepcopy(x.detach()),
}


@pytest.mark.long
@pytest.mark.parametrize("use", USES)
def test_they_are_a_tensor_like_any_other(device, use):
    def scenario(model, kernelize):
        given = {name: x[:2, :12].contiguous() for name, x in batch(device).items()}
        output = kernelize(model)(**given)
        used = USES[use](output.logits)
        (used.square().mean() + (output.loss if use != "slice" else 0)).backward()
        return {"used": used, **gradients(model)}

    model = tiny(device, "gemma2" if use == "slice" else "llama", num_hidden_layers=1)
    if use == "our op" or device == "cpu":
        compare(scenario, model)
    else:
        compare(scenario, model, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("spare", [0, -1])
def test_few_logits_are_ordinary_on_a_gpu(monkeypatch, family, spare):
    model, given = tiny("cuda", family, num_hidden_layers=1), batch("cuda")
    size = 2 * given["labels"].numel() * model.config.vocab_size
    monkeypatch.setattr("ridgeline.recipes.loss._MOST_EAGER_BYTES", size + spare)

    def scenario(model, kernelize):
        output = kernelize(model)(**given)
        assert is_pending(output.logits) == (kernelize is rl.kernelize and spare < 0)
        output.loss.backward()
        return {"loss": output.loss, "logits": output.logits.detach(), **gradients(model)}

    compare(scenario, model)


def test_those_of_a_hooked_head_may_be_written_before_the_backward(device):
    def scenario(model, kernelize):
        model.lm_head.register_forward_hook(lambda *_: None)
        output = kernelize(model)(**batch(device))
        output.logits.div_(2)
        output.loss.backward()
        return {"logits": output.logits.detach(), **gradients(model)}

    compare(scenario, tiny(device, num_hidden_layers=1))


def test_what_costs_nothing():
    output = rl.kernelize(tiny().bfloat16())(**batch())
    logits, widened = output.logits, convert_to_fp32(output).logits
    assert (logits.shape, logits.dtype, logits.requires_grad) == (
        (2, 12, 131),
        torch.bfloat16,
        True,
    )
    assert widened.dtype == torch.float32
    output.loss.backward()
    assert all(map(is_pending, (logits, widened)))
    assert torch.equal(widened, logits.clone().float())
    assert not any(map(is_pending, (logits, widened)))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.detach()[1, 40].add_(1),
        lambda w: w.data[1, 20:].add_(5),
        lambda w: w.untyped_storage().resize_(0),
    ],
    ids=["counted", "through data", "freed"],
)
def test_they_keep_their_values_when_the_weights_change(change):
    model = rl.kernelize(tiny(vocab_size=1024))
    read, unread = (model(**batch()).logits for _ in range(2))
    before = read.clone()
    change(model.lm_head.weight)
    assert is_pending(unread)
    assert torch.equal(unread, before)


def test_they_keep_their_values_when_the_hidden_state_is_edited():
    def scenario(model, kernelize):
        output = kernelize(model)(**batch(), output_hidden_states=True)
        output.hidden_states[-1].detach().mul_(3)
        return {"logits": output.logits.detach()}

    compare(scenario, tiny())


@pytest.mark.long
def test_a_compiled_model_returns_them_too(compiled):
    model, given = rl.kernelize(tiny(num_hidden_layers=1)), batch()

    def as_accelerate_wraps_it():
        with torch.autocast("cpu", torch.bfloat16):
            return convert_to_fp32(model(**given, use_cache=False))

    expected, output = (
        as_accelerate_wraps_it(),
        compiled(as_accelerate_wraps_it, backend="aot_eager")(),
    )
    assert isinstance(output, type(expected))
    assert list(output) == list(expected)
    assert is_pending(output["logits"])
    assert output.logits is output[1]
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(output)).logits, expected.logits + 0, rtol=0.02, atol=0.05
    )


def test_their_gradient_has_the_losss_part():
    def scenario(model, kernelize):
        output = kernelize(model)(**batch())
        total = output.loss + 1e-4 * output.logits.square().sum()
        return {"gradient": torch.autograd.grad(total, output.logits)[0] + 0}

    compare(scenario, tiny())


def test_ddps_copy_of_the_outputs_leaves_them_lazy():
    class Sink(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, dy: dy)

    logits = rl.kernelize(tiny())(**batch()).logits
    assert is_pending(copied := Sink.apply(logits))
    assert torch.equal(copied, logits)


@pytest.mark.long
def test_compiled_logits_keep_their_edits_and_their_gradient(compiled):
    model, given = rl.kernelize(tiny(num_hidden_layers=1)), batch() | {"use_cache": False}

    def halved():
        output = model(**given)
        output.logits.div_(2)
        return output["logits"], model(**given)

    half, output = compiled(halved, backend="aot_eager")()
    with torch.inference_mode():
        output["loss"].item()
    assert output.logits.requires_grad
    torch.testing.assert_close(half * 2, output.logits)
