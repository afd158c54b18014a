"""torch's element-wise functions, activations and norms on values."""

import math
from functools import reduce
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.gnn.layers.tracing.algebra import ONE, ZERO, Literal, Value, apply, folded
from workbench.gnn.layers.tracing.values import fusable

_HALF, MINUS_ONE = Literal(0.5), Literal(-1)


def where(condition: Any, x: Any, y: Any) -> Value:
    fusable(
        condition.is_mask if type(condition) is Value else getattr(condition, "dtype", None) is torch.bool
    )
    return apply("where", condition, x, y)


def _if_less(a: Any, b: Any, x: Any, y: Any) -> Value:
    return apply("where", apply("lt", a, b), x, y)


def add(x: Any, y: Any, *, alpha: float = 1) -> Value:
    return apply("add", x, y if alpha == 1 else y * alpha)


def sub(x: Any, y: Any, *, alpha: float = 1) -> Value:
    return apply("sub", x, y if alpha == 1 else y * alpha)


def power(x: Value, exponent: float) -> Value:
    fusable(type(x) is Value and not x.is_mask and type(exponent) in (int, float))
    fusable(abs(exponent) in (0.5, 1, 2, 3, 4))
    raised = (
        apply("sqrt", x) if abs(exponent) == 0.5 else reduce(mul, [x] * (int(abs(exponent)) - 1), x * ONE)
    )
    return raised if exponent > 0 else ONE / raised


def absolute(x: Value) -> Value:
    return _if_less(x, ZERO, x * MINUS_ONE, apply("where", apply("eq", x, ZERO), ZERO, x))


def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    fusable(type(x) is Value and (min, max) != (None, None) and not x.is_mask)
    fusable(all(bound is None or type(bound) in (int, float, Literal) for bound in (min, max)))
    x = x if min is None else _if_less(x, min, min, x)
    return x if max is None else _if_less(max, x, max, x)


def maximum(x: Any, y: Any) -> Value:
    return _if_less(x, y, y, _if_less(y, x, x, apply("add", x, y) * _HALF))


def minimum(x: Any, y: Any) -> Value:
    return _if_less(x, y, x, _if_less(y, x, y, apply("add", x, y) * _HALF))


def relu(x: Value) -> Value:
    return apply("where", apply("le", x, ZERO), ZERO, x)


def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return _if_less(ZERO, x, x, x * negative_slope)


def prelu(x: Value, weight: Tensor) -> Value:
    fusable(type(x) is Value and isinstance(weight, Tensor) and len(x.shape) > 1)
    return _if_less(ZERO, x, x, x * weight.view(-1, *[1] * (len(x.shape) - 2)))


def elu(x: Value, alpha: float = 1.0) -> Value:
    return _if_less(ZERO, x, x, apply("expm1", clamp(x, max=ZERO)) * alpha)


def selu(x: Value) -> Value:
    return elu(x, 1.6732632423543772) * Literal(1.0507009873554805)


def hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """Unlike `clamp`, it has no gradient at its bounds."""
    return apply(
        "where", apply("le", x, min_val), min_val, apply("where", apply("le", max_val, x), max_val, x)
    )


def softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    fusable(threshold < 80)
    scaled = x if beta == 1 else x * beta
    smooth = apply("log1p", apply("exp", clamp(scaled, max=threshold)))
    return _if_less(threshold, scaled, x, smooth if beta == 1 else smooth / beta)


def gelu(x: Value, approximate: str = "none") -> Value:
    fusable(approximate in ("none", "tanh"))
    if approximate == "none":
        return x * _HALF * (apply("erf", x * Literal(math.sqrt(0.5))) + ONE)
    inner = (x + x * x * x * Literal(0.044715)) * Literal(math.sqrt(2 / math.pi))
    return x * _HALF * (apply("tanh", inner) + ONE)


def dropout(x: Value, p: float = 0.5, training: bool = True) -> Value:
    """The mask is drawn as torch draws it, so a seed gives the original's result."""
    fusable(0 <= p <= 1 and not x.is_mask)
    if not (training and p):
        return x
    return x * functional.dropout(torch.ones(x.shape, dtype=torch.float32, device="cpu"), p, inplace=True)


def total(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return folded("bucket", x, dim, keepdim)


def mean(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    sums = total(x, dim, keepdim)
    return sums / Literal(x.node.size // sums.node.size)


def norm(
    x: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Value:
    fusable(p in (1, 2, "fro") and out is dtype is None)
    if p == 1:
        return total(absolute(x), dim, keepdim)
    squares = total(x * x, dim, keepdim)
    is_zero = apply("eq", squares, ZERO)  # where torch's gradient is zero
    return apply("where", is_zero, ZERO, apply("sqrt", apply("where", is_zero, ONE, squares)))


def vector_norm(x: Value, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Value:
    fusable(type(dim) is int)
    return norm(x, 2 if ord is None else ord, dim, keepdim)


def normalize(x: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Any = None) -> Value:
    return x / clamp(norm(x, p, dim, True, out), eps)


def cosine_similarity(x: Value, y: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    fusable(type(x) is type(y) is Value and x.shape == y.shape)
    return total(normalize(x, 2, dim, eps) * normalize(y, 2, dim, eps), dim)


def softmax(x: Value, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
    fusable(dtype is None and type(_stacklevel) is int)
    powers = apply("exp", x - folded("peak", x, dim, True))
    return powers / total(powers, dim, True)


def _affine(x: Value, weight: Any, bias: Any) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def layer_norm(
    x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    fusable(type(x) is Value and tuple(normalized_shape) == x.shape[-1:])
    centred = x - mean(x, -1, True)
    return _affine(centred * (ONE / apply("sqrt", mean(centred * centred, -1, True) + eps)), weight, bias)


def batch_norm(
    x: Value, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:  # fmt: skip
    fusable(type(x) is Value and len(x.shape) == 2 and not training and running_var.shape == x.shape[1:])
    return _affine((x - running_mean) * (running_var + eps).rsqrt(), weight, bias)


def to_float(x: Value, dtype: Any = torch.float32) -> Value:
    fusable(type(x) is Value and dtype is torch.float32)
    return x * ONE if x.is_mask else x
