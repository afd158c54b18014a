"""What all rewritten layers share: the fallback, and the checks that keep the kernels safe."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch_geometric.nn import MLP
from torch_geometric.nn import Linear as PygLinear

from workbench.gnn.compositions import Candidate
from workbench.gnn.graph_cache import Structure
from workbench.gnn.kernels.finite import all_finite
from workbench.gnn.layers.engine import Engine
from workbench.gnn.layers.replay import signature_of
from workbench.gnn.pattern import MOST_ENTRIES
from workbench.gnn.sparse_inputs import build_from_sparse, sparse_parts
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.torch_state import PLAIN_TENSORS, is_traced

Features = Tensor | SparseMatrix
MOST_HOPS = 12  # deriving the candidates takes seconds beyond this
ONLY_A_SMALL_PRODUCT = "its cache leaves one small product, which torch does soonest"


class UnhandledError(Exception):
    """This call must run on the library's own code. Raise it before anything random has been drawn."""


class Rewritten:
    """Mixed in before a library's layer, whose attributes, parameters and `forward` signature it keeps."""

    if TYPE_CHECKING:  # the rest is the library layer's

        def __getattr__(self, name: str) -> Any: ...

    @cached_property
    def _engine(self) -> Engine:
        return Engine()

    def candidates(self) -> tuple[Candidate, ...]:
        """Those for an unweighted graph; a call may meet others."""
        raise NotImplementedError

    def check_options(self) -> None:
        """Raise `UnhandledError` if the layer is set up in a way that we do not handle."""

    def __prepare_scriptable__(self) -> nn.Module:
        warnings.warn(
            "TorchScript runs the library's own layers, and puts them back into the model that it was given. "
            "Call gnn.optimize again to go on with that model.",
            stacklevel=2,
        )
        layer: Any = object.__new__(library_class(self))
        layer.__setstate__({name: value for name, value in vars(self).items() if name != "_engine"})
        return layer

    def _fast_or_original(self, fast: Callable[..., Any], *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._original(*arguments)
        try:
            check_mode()
            out = self._replayed_or_run(fast, arguments)
        except UnhandledError as reason:
            why_not = str(reason)
        else:
            self._engine.fallback_reason = None
            return out
        return self._otherwise(why_not, arguments, {})

    def _otherwise(self, why_not: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that the layer's own rewrite does not handle."""
        raise NotImplementedError

    def _original(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _replayed_or_run(self, fast: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        signature, replayer = signature_of(arguments), self._engine.replayer
        if signature is not None and (out := replayer.replay(self, signature, arguments)) is not None:
            return out
        require("parametrizations" not in self._modules, "it is parametrized")
        self.check_options()
        self._engine.tracing.report = None
        return fast(*arguments) if signature is None else replayer.run(self, fast, signature, arguments)

    def _features(self, x: Any) -> Features:
        require(
            type(x) in PLAIN_TENSORS and x.is_floating_point() and not x.is_nested,
            "the features are not a floating-point tensor",
        )
        require(x.dim() == 2 and x.numel() > 0, "the features are empty or not a matrix")
        require(x.is_cpu or x.is_cuda, "the device is neither the CPU nor CUDA")
        require(not torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda"), "autocast is on")
        if x.layout == torch.strided:
            return x.resolve_neg().contiguous()
        require(not (x.requires_grad and torch.is_grad_enabled()), "sparse features need a gradient")
        indices, values = checked_sparse_parts(x)
        shape = (x.shape[0], x.shape[1])
        return self._engine.sparse_features(
            (x.layout, shape, "features"), indices, values, lambda *copies: build_from_sparse(copies, shape)
        )

    def _feature_pair(self, x: Any) -> tuple[Features, Features]:
        """The sources' features and the targets'."""
        if not isinstance(x, tuple | list):
            features = self._features(x)
            return features, features
        require(len(x) == 2 and x[1] is not None, "the targets have no features")
        sources = self._features(x[0])
        targets = sources if x[1] is x[0] else self._features(x[1])
        require(
            _alike(sample_of(sources), sample_of(targets)), "sources and targets differ in dtype or device"
        )
        return sources, targets

    def _apply_linear(self, module: Any, hidden: Any) -> Any:
        """`module(hidden)`, on our GEMM if it is a plain linear layer."""
        if not is_plain_linear(module):
            return module(hidden)
        try:
            features = self._features(hidden)
            parameters = linear_parts(module, features)
        except UnhandledError:
            return module(hidden)
        return self._engine.linear(features, *parameters)

    def _split_mlp(
        self, mlp: Any, x: Features
    ) -> tuple[tuple[Tensor, Tensor | None] | None, Callable[[Tensor], Any]]:
        """An MLP's first matrix and bias, if it starts with a plain linear layer, and the rest of it."""

        def run_sequence(hidden: Tensor) -> Any:
            is_ours = True  # nobody else has seen `hidden`, so it may be overwritten
            for module in list(mlp)[1:]:
                if is_ours and type(module) is nn.ReLU and not has_hooks(module):
                    hidden, is_ours = hidden.relu_(), False
                else:
                    hidden, is_ours = self._apply_linear(module, hidden), is_plain_linear(module)
            return hidden

        if is_plain_linear(mlp):
            return linear_parts(mlp, x), lambda hidden: hidden
        if type(mlp) is nn.Sequential and not has_hooks(mlp) and len(mlp) and is_plain_linear(mlp[0]):
            return linear_parts(mlp[0], x), run_sequence
        if type(mlp) is MLP and not has_hooks(mlp) and is_plain_linear(mlp.lins[0]):
            lins = [lambda hidden: hidden, *(partial(self._apply_linear, lin) for lin in list(mlp.lins)[1:])]
            return linear_parts(mlp.lins[0], x), partial(MLP.forward, _WithLinears(mlp, lins))
        return None, (lambda hidden: hidden) if mlp is None else mlp


class _WithLinears:
    """PyG's MLP as its own `forward` sees it, with other functions for its linear layers."""

    def __init__(self, mlp: MLP, lins: list[Any]) -> None:
        self._mlp, self.lins = mlp, lins

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mlp, name)


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnhandledError(otherwise)


def library_class(module: Any) -> type:
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, Rewritten))


def check_mode() -> None:
    """Tracers, transforms and global hooks cannot see into the kernels."""
    require(not is_traced(), "the call is being traced or transformed")
    hooks = (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
    require(not hooks, "every module is hooked")


def shape_of(x: Features) -> tuple[int, ...]:
    return x.pattern.shape if isinstance(x, SparseMatrix) else x.shape


def sample_of(x: Features) -> Tensor:
    """A tensor with the features' dtype and device."""
    return x.values_like(x.pattern.columns) if isinstance(x, SparseMatrix) else x


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device


def has_hooks(module: nn.Module) -> bool:
    hooks = (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    return bool(hooks) or ("forward" in vars(module) and is_replaced(module, "forward"))


def is_replaced(module: object, method: str) -> bool:
    """PyG's profiler and explainers put the class's own method back on the instance, which does not count."""
    given = vars(module).get(method)
    return given is not None and given != getattr(type(module), method).__get__(module)


def is_plain_linear(module: Any) -> bool:
    return type(module) in (nn.Linear, PygLinear) and not has_hooks(module)


def checked(tensor: Any, x: Features, shape: tuple[int, ...], what: str) -> Tensor:
    """A parameter or edge weight that fits the features. If it does not, the library's own error says why."""
    fits = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and tensor.shape == shape
    if not (fits and _alike(tensor, sample_of(x))):
        raise UnhandledError(f"{what} does not match the features in shape, dtype or device")
    return tensor


def checked_weight(weight: Any, x: Features, shape: tuple[int, ...], what: str = "a weight") -> Tensor:
    """Where a weight's NaN or infinity shows depends on the order of the products, and on skipped zeros."""
    require(all_finite(checked(weight, x, shape, what)), f"{what} is NaN or infinite")
    return weight


def check_unread_features(structure: Structure, x: Features) -> None:
    """Zero times NaN is NaN, so a weight's gradient shows such a row in one order of the products alone."""
    if torch.is_grad_enabled() and isinstance(x, Tensor) and len(unread := structure.unread_sources):
        is_finite = all_finite(x.detach().index_select(0, unread))
        require(is_finite, "a node without outgoing edges has NaN or infinite features")


def checked_bias(bias: Tensor | None, x: Features, width: int) -> Tensor | None:
    return None if bias is None else checked(bias, x, (width,), "the bias").contiguous()


def linear_parts(linear: Any, x: Features, inputs: int = 1) -> tuple[Tensor, Tensor | None]:
    """The in x out matrix and the bias of a linear layer that takes `inputs` copies of x side by side."""
    require(is_plain_linear(linear), "a linear part is uninitialised, hooked or replaced")
    weight = linear.weight
    require(type(weight) in PLAIN_TENSORS and weight.numel(), "a linear part is uninitialised or empty")
    checked_weight(weight, x, (weight.shape[0], inputs * shape_of(x)[1]))
    return with_contiguous_gradient(weight).t(), checked_bias(linear.bias, x, weight.shape[0])


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """For a tensor that we transpose. Flattening is free, and its backward pass undoes the transposition."""
    is_wanted = torch.is_grad_enabled() and tensor.requires_grad and tensor.is_contiguous()
    return tensor.view(-1).view_as(tensor) if is_wanted else tensor


def bias_free(linear: Any, x: Features) -> Tensor:
    """The matrix of a linear layer whose bias, if it had one, would not commute with aggregation."""
    weight, bias = linear_parts(linear, x)
    require(bias is None, "a linear part has a bias of its own")
    return weight


def saved_by_linear(weight: Tensor) -> frozenset[str]:
    """`Call.unchanging` where the library multiplies the features as given by `weight`, and so saves them."""
    return frozenset({"H"} if weight.requires_grad else ())


def check_indices(indices: Tensor, x: Features) -> None:
    require(indices.dtype in (torch.int32, torch.int64), "the edge indices are not 32- or 64-bit integers")
    require(indices.device == sample_of(x).device, "the graph and the features lie on different devices")
    require(indices.shape[-1] + shape_of(x)[0] <= MOST_ENTRIES, "the graph has 2^31 entries or more")


def checked_sparse_parts(matrix: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    is_plain = (
        matrix.layout in (torch.sparse_csr, torch.sparse_coo) and matrix.dim() == 2 and not matrix.dense_dim()
    )
    require(is_plain, "a sparse input is not a CSR or COO matrix")
    indices, values = sparse_parts(matrix)
    require(len(values) + max(matrix.shape) <= MOST_ENTRIES, "a sparse input has 2^31 entries or more")
    return indices, values


def dropout_mask(structure: Structure, heads: int, like: Tensor, rate: float) -> Tensor:
    """Attention's mask, drawn in the library's edge order so that a seed gives the library's own result."""
    mask = nn.functional.dropout(like.new_ones(structure.pattern.entries, heads), rate, inplace=like.is_cpu)
    mask = mask.index_select(0, structure.pattern.origin)
    return mask.t().contiguous()


def score_weight(as_source: Tensor, as_target: Tensor, x: Features, heads: int, width: int) -> Tensor:
    """Attention's two vectors (1 x heads x width) as the IR's `a`."""
    vectors = [checked_weight(vector, x, (1, heads, width)) for vector in (as_source, as_target)]
    return with_contiguous_gradient(torch.cat(vectors)).permute(2, 1, 0).reshape(width, 2 * heads)
