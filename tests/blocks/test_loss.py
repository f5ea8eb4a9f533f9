import copy
import gc
import weakref

import pytest
import torch
from torch.nn import functional

import ridgeline as rl
from ridgeline import blocks
from ridgeline.blocks import loss as loss_block
from tests.support.blocks import KINDS, assert_agrees, draw, layer, linear
from tests.support.logits import Doubling, is_pending, saved_and_loaded


def reference(x, head, target, scale=None, softcap=None, **options):
    logits = linear(x, head) * (scale or 1)
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    return functional.cross_entropy(logits.flatten(0, -2), target, **options), logits


def arguments(device="cpu", kind="biased", dtype=torch.float32):
    like = torch.empty(0, device=device, dtype=dtype)
    target = torch.randint(40, (12,), device=device)
    target[3] = -100
    return draw(2, 6, 32, like=like), layer(kind, 40, 32, like), target


def check(use, args, options=None, **more):
    """`use` takes the loss and the logits, and only what it returns is still held afterwards."""

    def through(block):
        return lambda *args: use(*block(*args, **options or {}))

    return assert_agrees(through(blocks.linear_loss), through(reference), *args, **more)


OPTIONS = {
    "usual": {},
    "scaled and capped": {"scale": 0.7, "softcap": 2.0},
    "smoothed sum": {"label_smoothing": 0.2, "reduction": "sum"},
    "unreduced": {"reduction": "none"},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_the_loss_alone_and_beside_the_logits(device, options):
    check(lambda loss, logits: loss, arguments(device), OPTIONS[options])
    check(lambda loss, logits: (loss, logits), arguments(device), OPTIONS[options])


@pytest.mark.parametrize("options", OPTIONS)
def test_logits_that_are_made_at_once_may_be_written_before_the_backward(device, options):
    def eager(*args):
        loss, logits = blocks.linear_loss(*args, is_lazy=False, **OPTIONS[options])
        assert type(logits) is torch.Tensor
        return loss, logits.mul_(2)

    def stock(*args):
        loss, logits = reference(*args, **OPTIONS[options])
        return loss, logits.mul_(2)

    assert_agrees(eager, stock, *arguments(device))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(device, kind):
    check(lambda loss, logits: loss + logits.square().mean(), arguments(device, kind))


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        loss, logits, *_ = check(lambda *both: both, arguments(device), tolerance=0.03)
    assert (loss.dtype, logits.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("order", ["second", "batched"])
def test_higher_derivatives(device, order):
    for use in (lambda *both: both, lambda loss, logits: loss):
        check(use, arguments(device), OPTIONS["scaled and capped"], order=order)


def test_torch_func():
    x, head, target = arguments()
    found, expected = (
        torch.func.grad(lambda x, block=block: block(x, head, target)[0])(x)
        for block in (blocks.linear_loss, reference)
    )
    torch.testing.assert_close(found, expected)


USES = {
    "slice": lambda x: x[:, :-1].contiguous(),
    "join": lambda x: torch.cat([x, x.double()]),
    "in place": lambda x: x.mul_(2).clamp_(max=1),
    "in place through a view": lambda x: (x[0].zero_(), x + 0)[1],
    "reshaped in place": lambda x: x.view_as(x).unsqueeze_(0).detach(),
    "function": Doubling.apply,
    "our op": lambda x: rl.softmax(x.float()),
    "data": lambda x: (setattr(x, "data", x.data * 2), x.detach())[1],
    "dlpack": lambda x: torch.from_dlpack(torch.to_dlpack(x.detach())),
    "list": lambda x: torch.tensor(x.tolist(), device=x.device),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()).to(x.device),
    "saved": lambda x: saved_and_loaded(x).detach(),
    "copied": lambda x: copy.deepcopy(x.detach()),
}


@pytest.mark.parametrize("use", USES)
def test_the_logits_are_a_tensor_like_any_other(device, use):
    check(lambda loss, logits: loss * USES[use](logits), arguments(device))


def by_grad(loss, logits):
    return torch.autograd.grad(loss, logits)[0]


def by_retaining(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def by_second_grad(loss, logits):
    (first,) = torch.autograd.grad(loss, logits, create_graph=True)
    return by_grad(first.square().sum(), logits)


@pytest.mark.parametrize("weight", [0, 0.1], ids=["alone", "with more"])
@pytest.mark.parametrize("find", [by_grad, by_retaining, by_second_grad])
def test_the_losss_gradient_passes_through_the_logits(device, find, weight):
    def found(block):
        loss, logits = block(*args, softcap=2.0)
        return find(loss + weight * logits.square().mean() if weight else loss, logits)

    args = arguments(device)
    torch.testing.assert_close(found(blocks.linear_loss), found(reference))


def test_new_data_leaves_the_logits_in_the_graph():
    def found(block):
        loss, logits = block(*args)
        logits.data = torch.zeros(logits.shape)
        return by_grad(loss, logits)

    args = arguments()
    torch.testing.assert_close(found(blocks.linear_loss), found(reference))


def test_a_hook_outlives_the_logits_and_changes_their_gradient(device):
    def hooked(loss, logits):
        logits.register_hook(lambda gradient: gradient.clamp(min=0))
        return loss

    check(hooked, arguments(device))


def test_what_costs_nothing(monkeypatch):
    monkeypatch.setattr(loss_block, "_logits", None)
    x, head, target = arguments(dtype=torch.bfloat16)
    loss, logits = blocks.linear_loss(x, head, target)
    widened = logits.float()
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((2, 6, 40), x.dtype, True)
    logits.register_hook(lambda gradient: gradient)  # as FSDP does
    loss.backward()
    monkeypatch.undo()
    (expected,) = torch.autograd.grad(blocks.linear_loss(x, head, target)[0], x)
    assert torch.equal(x.grad, expected)
    assert torch.equal(widened, logits.clone().float())
    assert not any(map(is_pending, (logits, widened)))


def stepped(x, head):
    torch.optim.AdamW([head.weight, head.bias], lr=1, fused=True).step()


CHANGES = {
    "a step": stepped,
    "part of a row": lambda x, head: head.weight.data[1, 20:].add_(5),
    "the bias": lambda x, head: head.bias.data[3].add_(5),
    "the input": lambda x, head: x.data.mul_(2),
    "freed": lambda x, head: head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_and_their_gradient_keep_the_values_of_the_forward(device, change):
    def found(block):
        torch.manual_seed(0)
        x, head, target = arguments(device)
        loss, logits = block(x, head, target)
        (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
        loss.backward()
        CHANGES[change](x, head)
        target.zero_()
        return logits + 0, gradient + 0

    torch.testing.assert_close(found(blocks.linear_loss), found(reference))


@pytest.mark.parametrize("is_cast", [False, True], ids=["frozen", "autocast"])
def test_the_input_may_change_before_the_backward_where_pytorch_allows_it(device, is_cast):
    def edited(block):
        def run(x, head, target):
            with torch.autocast(device, torch.bfloat16, enabled=is_cast):
                loss, logits = block(hidden := x + 0, head, target)
            hidden.mul_(3)
            return loss, logits

        return run

    x, head, target = arguments(device)
    head.weight.requires_grad_(is_cast)
    assert_agrees(edited(blocks.linear_loss), reference, x, head, target, tolerance=0.03)


@pytest.mark.parametrize("is_read", [False, True])
def test_the_copy_of_the_weight_goes_with_the_logits(is_read):
    loss, logits = blocks.linear_loss(*arguments())
    weight = weakref.ref(logits.cell.source.copies[1])
    gc.disable()
    try:
        if is_read:
            logits.argmax(-1)
            loss.backward()
        else:
            del logits
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    args = arguments()
    with mode():
        found = blocks.linear_loss(*args)
    torch.testing.assert_close(found, reference(*args))
    assert not found[1].requires_grad


def test_ddps_copy_of_the_outputs_leaves_them_lazy():
    class Sink(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, dy: dy)

    _, logits = blocks.linear_loss(*arguments())
    assert is_pending(copied := Sink.apply(logits))
    assert torch.equal(copied, logits)


@pytest.mark.parametrize("inside", [False, True], ids=["read outside", "read inside"])
def test_compiled(device, compiled, inside):
    @lambda function: compiled(function, backend="aot_eager")
    def traced(*args):
        loss, pending = blocks.linear_loss(*args, softcap=2.0)
        return loss, pending.now().div_(2) if inside else pending.float()

    def block(x, head, target):
        loss, logits = traced(x, head, target)
        head.weight.data += 1
        logits = logits * 2 if inside else logits.lazily() + 0
        head.weight.data -= 1
        return loss, logits

    assert_agrees(block, lambda *args: reference(*args, softcap=2.0), *arguments(device))


def test_compiled_under_autocast(device, compiled):
    def block(*args):
        with torch.autocast(device, torch.bfloat16):
            loss, pending = blocks.linear_loss(*args)
        return loss, pending.now()

    traced = compiled(block, backend="aot_eager")
    assert_agrees(traced, reference, *arguments(device), tolerance=0.03)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_has_its_own_logits():
    x, head, target = arguments("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(blocks.linear_loss(x, head, target)[0], x)
    with torch.cuda.graph(graph, stream=stream):
        loss, logits = blocks.linear_loss(x, head, target)
        (dx,) = torch.autograd.grad(loss, x)
    for _ in range(2):
        x.data.normal_()
        graph.replay()
        expected = reference(twin := x.detach().requires_grad_(), head, target)
        torch.testing.assert_close((loss, logits + 0), expected)
        torch.testing.assert_close(dx, torch.autograd.grad(expected[0], twin)[0])
