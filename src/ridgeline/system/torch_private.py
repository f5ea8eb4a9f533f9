"""The private names of PyTorch's that Ridgeline needs. Any release may drop one."""

from functools import reduce

from ..errors import SetupError
from .modules import imported

FOR_OPS = """
    _C._are_functorch_transforms_active _C._autograd._top_saved_tensors_default_hooks
    _C._dynamo.guards _C._functorch.is_legacy_batchedtensor _C._is_any_autocast_enabled
    _C._is_tracing _C._len_torch_dispatch_stack _add_batch_dim _remove_batch_dim
    _C._is_fwd_grad_enabled utils._python_dispatch.TorchDispatchMode utils._pytree.tree_leaves
    _amp_foreach_non_finite_check_and_unscale_ _assert_async _foreach_add_
    utils._python_dispatch._get_current_dispatch_mode
    _subclasses.FakeTensor autograd.forward_ad._current_level Tensor._base Tensor._version
""".split()  # noqa: SIM905
FOR_MODELS = """
    _C._autograd._get_current_graph_task_keep_graph _C._disabled_torch_function_impl
    _C._dispatch_has_kernel_for_dispatch_key _C._len_torch_function_stack
    _C._DisableAutocast _C._ExcludeDispatchKeyGuard _C._dynamo.guards._reinterpret_tensor
    _C.DispatchKeySet _C._parse_dispatch_key nn.utils.parametrize._cache_enabled
    _functorch.pyfunctorch.temporarily_clear_interpreter_stack
    _C.DisableTorchFunction _foreach_copy_ nn.Module._call_impl
    _C._dynamo.guards._empty_strided_cuda _C._get_fp32_precision_getter
    _C._get_cublas_allow_bf16_reduced_precision_reduction _C._get_cublas_allow_fp16_accumulation
    _C._get_cublas_allow_fp16_reduced_precision_reduction
    _C._set_throw_on_mutable_data_ptr Tensor._make_wrapper_subclass nn.Module._compiled_call_impl
    nn.Module._wrapped_call_impl nn.modules.module._global_backward_hooks
    nn.modules.module._global_backward_pre_hooks nn.modules.module._global_forward_hooks
    nn.modules.module._global_forward_pre_hooks overrides._get_current_function_mode_stack
    _guards.CompileContext.current_compile_id utils._python_dispatch._disable_current_modes
    utils._python_dispatch._get_current_dispatch_mode_stack
    utils._python_dispatch.return_and_correct_aliasing utils._pytree.tree_map_only
    _C._pop_torch_dispatch_stack _C._push_on_torch_dispatch_stack
""".split()  # noqa: SIM905


def missing(names: list[str] = FOR_OPS + FOR_MODELS) -> str | None:
    """A sentence on the first of them that the imported PyTorch lacks."""
    torch = imported("torch")
    for name in names:
        try:
            reduce(getattr, name.split("."), torch)
        except AttributeError:
            return f"PyTorch {torch.__version__} has no torch.{name}, which Ridgeline needs"
    return None


def require_for_ops() -> None:
    if lack := missing(FOR_OPS):
        raise SetupError(f"{lack}; install a release that the README names")
