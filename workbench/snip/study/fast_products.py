"""Large float32 products by oneDNN, on a CPU where that is clearly faster than torch's default, MKL."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from workbench.core.timing import compare

_WORTH_IT = 1.2


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype != torch.float32 or right.dtype != torch.float32 or min(*left.shape, *right.shape) < 64:
        return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def _is_faster() -> bool:
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    left, right = torch.ones(256, 576), torch.ones(1536, 576).T
    times = compare(
        {"default": partial(torch.mm, left, right), "onednn": partial(_by_onednn, left, right)}, budget_s=0.2
    )
    return bool(times.speedup.iloc[1] > _WORTH_IT)


@contextmanager
def fast_products(is_large: bool = True) -> Iterator[None]:
    """Within the block every `mm` of the process is replaced, backward ones too. Time nothing in it."""
    if not (is_large and _is_faster()):
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl("mm", _by_onednn, "CPU")
        yield
    finally:
        library._destroy()
