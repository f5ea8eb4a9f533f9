"""rl.optim.AdamW against PyTorch's."""

import copy
import io
import math
import subprocess

import pytest
import torch
from torch import nn

import ridgeline as rl
from ridgeline.optim import launches
from tests.support.processes import environment, python_command

SHAPES = [(3, 5), (), (0, 4), (2**14 + 7,), (129, 300)]


def weights(device, dtype=torch.float32, shapes=SHAPES):
    seeded = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(x, generator=seeded, dtype=dtype).to(device)) for x in shapes]


def give_gradients(params, step):
    seeded = torch.Generator().manual_seed(step)
    for x in params:
        x.grad = torch.randn(x.shape, generator=seeded, dtype=x.dtype).to(x.device)


def train(optimizer, steps, first=0, clip=None, schedule=None):
    params = [x for group in optimizer.param_groups for x in group["params"]]
    for step in range(first, first + steps):
        give_gradients(params, step)
        params[0].grad = None if step == 1 else params[0].grad
        if clip:
            nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()
        if schedule:
            schedule.step()
    return params


@pytest.mark.parametrize(
    ("dtype", "options", "clip"),
    [
        (torch.float32, {}, None),
        (torch.float32, {"betas": (0.0, 0.9), "eps": 0.01, "maximize": True}, 1.0),
        (torch.float32, {"amsgrad": True, "eps": 0.01}, 1e6),
        (torch.float64, {"eps": 0.01}, 3.0),
        (torch.complex64, {"eps": 0.01}, 3.0),
    ],
)
def test_groups_and_a_schedule_as_in_pytorch(device, dtype, options, clip):
    def trained(kind, clip, **more):
        params = weights(device, dtype)
        groups = [{"params": params[:4]}, {"params": params[4:], "lr": 0.1, "weight_decay": 0.3}]
        optimizer = kind(groups, 0.01, **options, **more)
        return train(optimizer, 5, 0, clip, torch.optim.lr_scheduler.StepLR(optimizer, 2))

    ours, theirs = (
        trained(rl.optim.AdamW, None, max_grad_norm=clip),
        trained(torch.optim.AdamW, clip),
    )
    torch.testing.assert_close(ours, theirs)


def test_a_second_moment_that_overflowed_gives_no_nan(device):
    def trained(kind):
        optimizer = kind(params := weights(device))
        give_gradients(params, 0)
        params[-1].grad[0] = 1e25
        optimizer.step()
        return train(optimizer, 2, first=2)

    torch.testing.assert_close(trained(rl.optim.AdamW), trained(torch.optim.AdamW))


def test_clipping_leaves_the_gradients_and_gives_their_norm(device):
    optimizer = rl.optim.AdamW(params := weights(device, torch.bfloat16), max_grad_norm=1.0)
    give_gradients(params, 0)
    before = [x.grad.clone() for x in params]
    optimizer.step()
    torch.testing.assert_close([x.grad for x in params], before, rtol=0, atol=0)
    expected = torch.cat([x.double().flatten() for x in before]).norm()
    torch.testing.assert_close(optimizer.grad_norm, expected.float())


@pytest.mark.parametrize(
    "layout",
    [lambda x: x.mT, lambda x: x[:, ::2], lambda x: x.flatten()[1:]],
    ids=["transposed", "with gaps", "unaligned"],
)
def test_any_strides(device, layout):
    def trained(kind):
        whole = weights(device)[-1].detach()
        train(kind([nn.Parameter(torch.ones(1, device=device)), nn.Parameter(layout(whole))]), 3)
        return whole

    torch.testing.assert_close(trained(rl.optim.AdamW), trained(torch.optim.AdamW))


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.bfloat16, 1), (torch.float16, -1), (torch.float16, 2**-20)]
)
def test_updates_below_half_a_step_are_not_lost(device, dtype, start):
    weight = nn.Parameter(torch.full((2**16,), start, dtype=dtype, device=device))
    kind = torch.finfo(dtype)
    lr = max(abs(start), kind.tiny) * kind.eps / 50
    optimizer = rl.optim.AdamW([weight], lr, weight_decay=0)
    for _ in range(20):
        weight.grad = torch.full_like(weight, 1e-4)
        optimizer.step()
    assert (start - weight.double().mean().item()) / (20 * lr) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_what_is_exact_or_not_finite(device, dtype):
    values = torch.tensor([0, 1, -2, 2**-24, math.nan, torch.finfo(dtype).max], dtype=dtype)
    weight = nn.Parameter(values.repeat(99).to(device))
    weight.grad = torch.ones_like(weight)
    rl.optim.AdamW([weight], 0.0).step()
    torch.testing.assert_close(weight.cpu(), values.repeat(99), rtol=0, atol=0, equal_nan=True)


def test_a_resumed_run_has_the_same_bits_whatever_the_seed(device, dtype):
    expected = train(rl.optim.AdamW(weights(device, dtype), max_grad_norm=5.0), 6)
    torch.manual_seed(1)
    params = train(first := rl.optim.AdamW(weights(device, dtype), max_grad_norm=5.0), 3)
    torch.save(first.state_dict(), file := io.BytesIO())
    second = rl.optim.AdamW(copy.deepcopy(params), max_grad_norm=5.0)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    for optimizer in (copy.deepcopy(first), second):
        torch.testing.assert_close(train(optimizer, 3, first=3), expected, rtol=0, atol=0)


def test_the_state_passes_to_pytorch_and_back(device):
    expected, params, state = train(torch.optim.AdamW(weights(device)), 6), weights(device), None
    for step, kind in enumerate([rl.optim.AdamW, torch.optim.AdamW] * 3):
        optimizer = kind(params)
        optimizer.load_state_dict(state or optimizer.state_dict())
        train(optimizer, 1, first=step)
        state = optimizer.state_dict()
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_skips_a_step_that_overflowed(device, unscales):
    def trained(kind, **options):
        optimizer = kind(params := weights(device), eps=0.01, **options)
        scaler = torch.amp.GradScaler(device, 1024.0)
        for step in range(4):
            loss = sum(x.square().sum() for x in params) * (math.inf if step == 1 else 1)
            scaler.scale(loss).backward()
            if unscales or not options:
                scaler.unscale_(optimizer)
            if not options:
                nn.utils.clip_grad_norm_(params, 2.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return params, float(optimizer.state[params[0]]["step"])

    torch.testing.assert_close(
        trained(rl.optim.AdamW, max_grad_norm=2.0), trained(torch.optim.AdamW)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_grad_scaler_leaves_the_gradients_unscaled(device, dtype):
    optimizer = rl.optim.AdamW(params := weights(device, dtype), max_grad_norm=1.0)
    scaler = torch.amp.GradScaler(device, 2.0**16)
    scaler.scale(sum(x.float().sum() for x in params) / 8).backward()
    scaler.step(optimizer)
    assert all(x.grad.eq(1 / 8).all() for x in params)


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


@pytest.mark.parametrize("around", ["wrapper", "subclass", "hook", "patch"])
def test_code_around_a_scaled_step_finds_it_as_pytorchs(around):
    def trained(kind):
        params, seen = weights("cpu", shapes=[(3,)]), []

        def look(*_):
            seen.append(params[0].grad.clone())

        class Subclass(kind):
            def step(self):
                look()
                super().step()

        optimizer = (Subclass if around == "subclass" else kind)(params)
        if around == "hook":
            optimizer.register_step_pre_hook(look)
        elif around == "patch":
            step = optimizer.step
            optimizer.step = lambda: look() or step()
        elif around == "wrapper":
            optimizer = Wrapper(optimizer)
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1.0, math.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(params[0].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return params, seen

    torch.testing.assert_close(trained(rl.optim.AdamW), trained(torch.optim.AdamW))


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_grad_scaler_does_not_wait_for_a_plain_step(monkeypatch, is_scheduled):
    optimizer, scaler = rl.optim.AdamW(params := weights("cpu")), torch.amp.GradScaler("cpu")
    if is_scheduled:
        torch.optim.lr_scheduler.ConstantLR(optimizer)
    scaler.scale(params[0].sum()).backward()
    monkeypatch.setattr(scaler, "_maybe_opt_step", None)  # which reads the flag of an overflow
    scaler.step(optimizer)
    assert optimizer.state[params[0]]["step"] == 1


def test_accelerate_learns_of_a_skipped_step():
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    scaler, (weight,) = torch.amp.GradScaler("cpu", 4.0), weights("cpu", shapes=[(2,)])
    optimizer = accelerate.optimizer.AcceleratedOptimizer(rl.optim.AdamW([weight]), scaler=scaler)
    for factor in (1.0, math.inf, 2.0):
        before, weight.grad = weight.clone(), None
        scaler.scale(weight.sum() * factor).backward()
        optimizer.step()
        assert optimizer.step_was_skipped == (factor == math.inf) == torch.equal(before, weight)
    assert weight.grad.tolist() == [2, 2]


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"decoupled_weight_decay": False}])
def test_a_group_has_no_option_that_would_be_ignored(option):
    with pytest.raises(rl.errors.RidgelineError, match=next(iter(option))):
        rl.optim.AdamW([{"params": [torch.ones(2, requires_grad=True)], **option}])


@pytest.mark.parametrize("option", ["fused", "foreach", "capturable"])
def test_a_choice_of_pytorchs_implementation_changes_nothing(device, option):
    chosen, usual = weights(device), weights(device)
    train(rl.optim.AdamW(chosen, **{option: True}), 2)
    train(rl.optim.AdamW(usual), 2)
    assert all(map(torch.equal, chosen, usual))


def test_a_gradient_that_is_a_negated_view():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.tensor([1j]).conj().imag
    rl.optim.AdamW([weight], lr=0.5).step()
    assert weight.item() == pytest.approx(0.5)


def test_autograd_sees_the_step():
    optimizer = rl.optim.AdamW(params := weights("cpu"))
    loss = params[0].square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_refusals_change_nothing():
    with pytest.raises(ValueError, match="max_grad_norm: expected None or a number above 0"):
        rl.optim.AdamW(weights("cpu"), max_grad_norm=0)
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        rl.optim.AdamW(weights("cpu") * 2)
    whole = torch.ones(4, 6)
    with pytest.raises(ValueError, match="share their memory"):
        rl.optim.AdamW([{"params": [torch.nn.Parameter(x)]} for x in (whole, whole[:, 1::2])])
    rl.optim.AdamW(map(torch.nn.Parameter, (whole[0], whole[1:, ::2], whole[1:, 1::2])))
    optimizer = rl.optim.AdamW(params := weights("cpu"))
    give_gradients(params, 0)
    params[-1].grad = params[-1].grad.to_sparse()
    with pytest.raises(rl.RidgelineError, match="expected dense gradients"):
        optimizer.step()
    torch.testing.assert_close(params, weights("cpu"), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_captured_step_follows_its_learning_rate_and_never_waits():
    def make(kind, **options):
        return kind(weights("cuda"), torch.tensor(0.01, device="cuda"), capturable=True, **options)

    ours, theirs, graph = (
        make(rl.optim.AdamW, max_grad_norm=1e9),
        make(torch.optim.AdamW),
        torch.cuda.CUDAGraph(),
    )
    params, expected = train(ours, 1), train(theirs, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    theirs.step()
    with torch.cuda.graph(graph):
        ours.step()
    for _ in range(3):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"].mul_(2)
        graph.replay()
        theirs.step()
    torch.testing.assert_close(params, expected)


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_120"])
def test_the_kernels_compile_without_spills(target):
    for name, dtype in (
        ("sum_squares", torch.bfloat16),
        ("update", torch.bfloat16),
        ("update", torch.float32),
    ):
        assert not launches.kernel(name, (dtype,) * 3, False).compile(target)["spill_bytes"]


@pytest.mark.long
def test_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    from tests.support.twins import tiny

    def trained(kind, clips, **options):
        model, tokens = tiny("cpu", "llama"), torch.arange(64).view(8, 8)
        settings = TrainingArguments(
            tmp_path,
            max_steps=3,
            max_grad_norm=clips,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
        )
        data = [{"input_ids": x, "labels": x} for x in tokens]
        given = kind, {"lr": 0.01, "eps": 1e-3, **options}
        Trainer(model, settings, train_dataset=data, optimizer_cls_and_kwargs=given).train()
        return [*model.parameters()]

    torch.testing.assert_close(
        trained(rl.optim.AdamW, 0, max_grad_norm=0.1), trained(torch.optim.AdamW, 0.1)
    )


@pytest.mark.long
def test_fsdp2_on_two_ranks(tmp_path):
    code = f"""
        import copy, os, sys, torch, ridgeline as rl
        from torch import distributed, nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        store = distributed.FileStore({str(tmp_path / "store")!r}, 2)
        distributed.init_process_group("gloo", store=store, rank=int(sys.argv[-1]), world_size=2)
        torch.manual_seed(0)
        whole, x = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 1)), torch.randn(4, 8)
        cut = fully_shard(copy.deepcopy(whole), mesh=init_device_mesh("cpu", (2,)))
        ours = rl.optim.AdamW(cut.parameters(), eps=0.01, max_grad_norm=0.05)
        theirs = torch.optim.AdamW(whole.parameters(), eps=0.01)
        for _ in range(3):
            cut(x).sum().backward(), whole(x).sum().backward()
            norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.05)
            ours.step(), theirs.step(), ours.zero_grad(), theirs.zero_grad()
            torch.testing.assert_close(ours.grad_norm, norm)
        found = [weight.full_tensor() for weight in cut.parameters()]
        torch.testing.assert_close(found, [*whole.parameters()])
        distributed.barrier()
        os._exit(0)  # gloo's threads may abort an interpreter that is shutting down
    """
    variables = environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*python_command(code), rank], env=variables) for rank in "01"]
    assert [rank.wait(200) for rank in ranks] == [0, 0]
