"""What a kernelized model is going to be used for, and when it may do without a kernel."""

from enum import Flag, auto


class Mode(Flag):
    """The modes of Hugging Face `kernels`. Ridgeline's own layers serve all of them."""

    FALLBACK = auto()
    TRAINING = auto()
    INFERENCE = auto()
    TORCH_COMPILE = auto()


class KernelizeFallback(Flag):
    """The causes for which a layer may keep its own forward."""

    NONE = 0
    NO_LAYER = auto()
    NO_DEVICE = auto()
    NO_COMPATIBLE_PROPERTIES = auto()
    NO_COMPATIBLE_MODE = auto()
    CANNOT_LOAD = auto()
    DEFAULT = NO_LAYER | NO_DEVICE | NO_COMPATIBLE_PROPERTIES | NO_COMPATIBLE_MODE
    ALL = DEFAULT | CANNOT_LOAD


# The modes that a repository may be registered for, from the most specialised to the least.
REGISTERED_MODES = (
    Mode.INFERENCE,
    Mode.INFERENCE | Mode.TORCH_COMPILE,
    Mode.TRAINING,
    Mode.TRAINING | Mode.TORCH_COMPILE,
    Mode.FALLBACK,
)


def needs_of(mode: Mode | None) -> Mode:
    """A caller who names no use is promised all of them."""
    if not mode or mode == Mode.FALLBACK:
        return Mode.TRAINING | Mode.TORCH_COMPILE
    use = Mode.INFERENCE if Mode.INFERENCE in mode else Mode.TRAINING
    return use | (mode & Mode.TORCH_COMPILE)


def serves(registered: Mode, needs: Mode) -> bool:
    """What can train can infer."""
    return needs & ~Mode.INFERENCE in registered or registered == Mode.FALLBACK


def spelled(mode: Mode) -> str:
    return " | ".join(f"Mode.{member.name}" for member in mode)
