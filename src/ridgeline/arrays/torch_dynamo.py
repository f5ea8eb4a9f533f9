"""Imported only while torch.compile traces, since `allow_in_graph` takes seconds to import."""

from typing import Any

import torch

from .opaque import BY_NAME
from .routine import by_token


def call_by_token(token: str, *args: Any) -> Any:
    """Dynamo puts this call in its graph unread; the later stages run it on fake tensors."""
    return by_token(token)(*args)


def call_by_name(name: str, *args: Any) -> Any:
    return BY_NAME[name](*args)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def constant_by_name(name: str, *args: Any) -> Any:
    return BY_NAME[name](*args)


# A graph would drop a kernel whose only effect is through an address.
call_outside_graph = torch.compiler.disable(call_by_token, reason="this kernel writes no tensor")
torch.compiler.allow_in_graph([call_by_token, call_by_name])
