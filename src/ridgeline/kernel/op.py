"""`rl.Op`: a forward and a backward, joined into one differentiable function."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arrays import adapter_of, dynamo_is_tracing
from ..errors import ArgumentTypeError


def _save_arguments(args: tuple[Any, ...], outputs: Any) -> Sequence[Any]:
    return args


class Op:
    """Joins a forward and a backward into a function that PyTorch and `jax.grad` differentiate.

    Call it with positional arguments. It returns what `forward` does.

    Args:
        name: What errors call it.
        forward: Takes the arguments, and returns an array or a tuple of them. A `Kernel` will do.
        backward: Takes `ctx` and a gradient for each output, in that output's shape. Returns a
            gradient, or None, for each argument up to the last array. `ctx.saved` is what `save`
            returned, and `ctx.needs_grad` says which gradients are wanted.
        save: Takes the tuple of arguments and the outputs, and returns a tuple for the backward.
            The default saves the arguments.
    """

    # These, `forward_and_save` and `intermediates` are for the adapters, and for built-in ops.
    is_builtin = False
    takes_none = False  # in `backward`, in place of the zero gradient of an unused output

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        *,
        save: Callable[[tuple[Any, ...], Any], Sequence[Any]] = _save_arguments,
    ) -> None:
        for role, function in (("forward", forward), ("backward", backward), ("save", save)):
            if not callable(function):
                raise ArgumentTypeError(
                    f"Op {name}: {role}: expected a function, got {type(function).__name__}"
                )
        self.name = name
        self.forward = forward
        self.backward = backward
        self.save = save

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        outputs = self.forward(*args)
        saved = self.save(args, outputs)
        if not isinstance(saved, tuple | list):  # a bare array would be taken apart by rows
            raise ArgumentTypeError(
                f"save of {self.name}: expected a tuple, got {type(saved).__name__}"
            )
        return outputs, saved

    def intermediates(self, saved: Sequence[Any]) -> Sequence[Any]:
        return ()

    def __call__(self, *args: Any) -> Any:
        if not self.is_builtin and True in [hasattr(type(x), "is_stand_in") for x in args]:
            raise ArgumentTypeError(f"the fused gradient would ignore the backward of {self.name}")
        if dynamo_is_tracing():
            from ..arrays.torch_autograd import call_op

            return call_op(self, args)
        for arg in args:
            if adapter := adapter_of(arg):
                return adapter.differentiate(self, args)
        return self.forward(*args)

    def __repr__(self) -> str:
        return f"<Op {self.name}>"


class BuiltinOp(Op):
    """An op whose routines all have a `formula`, so that it has derivatives of every order."""

    is_builtin = True
