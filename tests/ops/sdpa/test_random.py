"""Seeded random calls, whose lengths lie around the edges of the tiles."""

import random

import pytest
import torch

from tests.support.attention import check, draw

LENGTHS = (1, 2, 31, 47, 63, 64, 65, 79, 81, 96, 127, 128, 129, 191, 193, 257, 300)


def random_case(seed):
    pick = random.Random(seed)
    case = {
        "width": pick.choice((64, 128)),
        "causal": pick.random() < 0.6,
        "window": pick.choice((None, None, 1, 2, 17, 64, 65, 130, 2**40)),
    }
    if pick.random() < 0.4:
        keys = queries = [pick.choice((0, *LENGTHS[:13])) for _ in range(pick.randint(1, 4))]
        case |= {"lengths": keys, "tokens": pick.choice((0, 1, 70))}
    else:
        case |= {"batch": pick.randint(1, 3), "tokens": pick.choice(LENGTHS)}
        case["keys"] = pick.choice((*LENGTHS, case["tokens"], 700))
        keys, queries = ([case[name]] * case["batch"] for name in ("keys", "tokens"))
    if pick.random() < 0.7:  # all three or none, since each set is another kernel
        spans = [sorted(pick.choice((0, n, pick.randint(0, n))) for _ in range(2)) for n in keys]
        case["key_start"], case["key_end"] = zip(*spans, strict=True)
        case["query_start"] = [pick.randint(-m, n) for m, n in zip(queries, keys, strict=True)]
    return case


@pytest.mark.parametrize("seed", range(40))
def test_a_random_call(where, seed):
    torch.manual_seed(seed)
    check(*draw(where, **random_case(seed)))
