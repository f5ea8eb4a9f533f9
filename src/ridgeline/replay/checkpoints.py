"""Under gradient checkpointing, a layer has to run the same code again, whatever has changed."""

from collections.abc import Iterator
from typing import Any

import torch

_LOGS = "_ridgeline_logs"


def log_of(key: Any) -> list[Any] | Iterator[Any] | None:
    """In a checkpoint, a list to add this call's choice to. In its replay, those choices in turn.

    Outside one, and in a reentrant one, which compares nothing, it is None.
    """
    pack = (torch._C._autograd._top_saved_tensors_default_hooks(False) or (None,))[0]
    if pack is None or getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    inner = getattr(pack, "__wrapped__", pack)
    held = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
    if "frame" in held:
        logs = vars(held["frame"].cell_contents).setdefault(_LOGS, {})
        return logs.setdefault(key, [])  # type: ignore[no-any-return]
    frame = held["target_frame_ref"].cell_contents() if "target_frame_ref" in held else None
    replays = vars(pack).setdefault(_LOGS, {})
    return replays.setdefault(key, iter(getattr(frame, _LOGS, {}).get(key, ())))  # type: ignore[no-any-return]
