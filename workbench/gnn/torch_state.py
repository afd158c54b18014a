"""Whether one of torch's tools is watching the operators that run. None of them can see into a kernel."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_traced() -> bool:
    """By a compiler, a transform, forward-mode AD, or any dispatch or function mode but a default device."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or (
            torch._C._len_torch_function_stack()
            and not all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())
        )
    )


def needs_plain_operators(tensor: Tensor) -> bool:
    """Also for a subclass, and for a gradient without memory: a batch of them, or a symbolic zero."""
    if is_traced() or type(tensor) not in PLAIN_TENSORS:
        return True
    return not torch._C._has_storage(tensor) or tensor._is_zerotensor()


def version_of(tensor: Tensor) -> int | None:
    """It rises with each edit in place. A tensor made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def may_hook_saved_tensors() -> bool:
    """As checkpointing and offloading do."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # older torch cannot tell
    return hooks is None or hooks(True) is not None
