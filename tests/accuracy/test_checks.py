"""The checker accepts right answers and rejects plausible wrong ones."""

import pytest
import torch

from ridgeline.accuracy import Reference, check_close, check_no_worse, random_rows, references
from ridgeline.errors import AccuracyError


def norm(x, eps=1e-6, order=lambda squares: squares.sum(-1, keepdim=True)):
    wide = x.float()
    return (wide * (order(wide.square()) / x.shape[-1] + eps).rsqrt()).to(x.dtype)


def one_after_another(squares):
    return sum(squares.flip(-1).split(1, -1))


def with_element(y, value):
    y[3, y[3].float().abs().argsort()[y.shape[1] // 2]] = value
    return y


WRONG = {
    "zeros": torch.zeros_like,
    "one NaN": lambda x: with_element(norm(x), torch.nan),
    "one infinity": lambda x: with_element(norm(x), torch.inf),
    "one zeroed element": lambda x: with_element(norm(x), 0),
    "wrong eps": lambda x: norm(x, eps=1e-5),
    "wrong shape": lambda x: norm(x)[:1],
}


@pytest.fixture
def x(dtype):
    return random_rows((16, 1024), dtype, "cpu")


def test_another_order_of_summing_is_accepted(x):
    reference = references.rms_norm(x)[0]
    check_close(norm(x), reference)
    check_close(norm(x, order=one_after_another), reference)
    check_no_worse(norm(x, order=one_after_another), norm(x), reference.value)


@pytest.mark.parametrize("fault", WRONG)
def test_faults_are_rejected(x, fault):
    reference, wrong = references.rms_norm(x)[0], WRONG[fault](x)
    for rounds_between in (False, True):
        with pytest.raises(AccuracyError):
            check_close(wrong, reference, rounds_between=rounds_between)
    with pytest.raises(AccuracyError):
        check_no_worse(wrong, norm(x), reference.value)


def test_a_softmax_with_no_max_subtraction_is_rejected(x):
    reference = Reference(x.double().softmax(-1), 1024)
    check_close(x.float().softmax(-1).to(x.dtype), reference)
    naive = x.float().exp() / x.float().exp().sum(-1, keepdim=True)
    with pytest.raises(AccuracyError):
        check_close(naive.to(x.dtype), reference)


def test_a_loss_on_the_wrong_targets_is_rejected(x):
    def loss(logits, targets):
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")[:, None]

    targets = torch.arange(16)
    reference = Reference(loss(x.double(), targets), 1024)
    check_close(loss(x.float(), targets), reference)
    with pytest.raises(AccuracyError):
        check_close(loss(x.float(), targets.roll(1)), reference)


def test_overflow_and_underflow_are_rounding():
    exact = torch.tensor([[1e6], [-1e6], [1e-9]], dtype=torch.float64)
    check_close(exact.half(), Reference(exact))
    with pytest.raises(AccuracyError):
        check_close(-exact.half(), Reference(exact))


def test_a_short_row_may_have_the_error_of_a_longer_sum():
    exact = torch.tensor([3.0, 4.0], dtype=torch.float64)
    check_no_worse((exact * (1 + 8e-7)).float(), exact.float(), exact)
    with pytest.raises(AccuracyError):
        check_no_worse((exact * (1 + 1e-5)).float(), exact.float(), exact)
