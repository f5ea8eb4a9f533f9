"""Every error derives from `RidgelineError` and from the built-in that fits its cause."""


class RidgelineError(Exception):
    """Base of every error that Ridgeline raises."""


class ArgumentTypeError(RidgelineError, TypeError):
    """An argument of the wrong kind or dtype, or a wrong number of them."""


class ArgumentValueError(RidgelineError, ValueError):
    """An argument with the wrong shape, layout, device or value."""


class ArgumentIndexError(RidgelineError, IndexError):
    """An axis, a target or a position that is out of range."""


class CompileError(RidgelineError, RuntimeError):
    """A compiler refused a kernel; the message holds its output."""


class LaunchError(RidgelineError, RuntimeError):
    """The CUDA driver refused to load or launch a kernel."""


class SetupError(RidgelineError, RuntimeError):
    """The machine lacks something: a compiler, a driver or an optional package."""


class UnsupportedError(RidgelineError, NotImplementedError):
    """A valid request that Ridgeline cannot serve."""


class AccuracyError(RidgelineError, ArithmeticError):
    """A result is further from its reference than rounding explains."""


class SwapError(RidgelineError, ValueError):
    """`kernelize(use_fallback=False)` would have left a layer alone."""


class RidgelineWarning(UserWarning):
    """Something did not take the fast path, or will not be kept."""
