"""A model's matrix products in int8, with scales that never depend on the rest of the batch.

- Weights get a scale for each column. Without VNNI, x86 adds two neighbouring products in 16 bits, so the
  scale also keeps each such pair of weights within 128. No CPU saturates, and it costs less than a bit.
- An input's outlier channels are scaled down and its weights up (SmoothQuant; Xiao et al., 2023).
- Normalised inputs get a fixed scale. Those after an activation have no bound, and get one for each token.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import isclose, prod
from typing import Any, NamedTuple

import numpy as np

from workbench.models.graph_editing import MICROSOFT, Links, Steps, inner_values, replace

# `quantize`'s `by_token` and `float_share`, by name. Each is slower and more accurate than the one before.
FORMS = {
    "": (False, 0.0),
    "all scales by token": (True, 0.0),
    "a fifth in float32": (True, 0.2),
    "half in float32": (True, 0.5),
}
_HEADROOM = 1.1  # a fixed scale reaches this far beyond the values seen
_FEWEST_ROWS = 256  # fewer do not show an input's range
_LEAST_OF = {"FastGelu": -0.1701, "Relu": 0.0}
_LEVELS_BELOW_ZERO = 24  # of 256, for GELU's dip
_KEPT_ROWS_PER_FEED = 8
_TINY = np.float32(1e-12)


class _Product(NamedTuple):
    weight: str
    bias: str
    output: str
    is_transposed: bool


@dataclass
class _Seen:
    """What an input held in calibration, by channel."""

    least: Any = 0
    most: Any = 0
    total: Any = 0.0
    count: int = 0
    rows: list[np.ndarray] = field(default_factory=list)

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, values.shape[-1])
        self.least, self.most = np.minimum(self.least, rows.min(0)), np.maximum(self.most, rows.max(0))
        self.total, self.count = self.total + rows.sum(0, np.float64), self.count + len(rows)
        self.rows.append(rows[:: -(-len(rows) // _KEPT_ROWS_PER_FEED)].copy())


class _Coding(NamedTuple):
    """An input becomes round(x * gains / step) + zero."""

    gains: np.ndarray | None
    zero: int
    step: float | None = None  # None: the token's largest value sets it
    least_step: float = float(_TINY)

    def decoded(self, rows: np.ndarray) -> np.ndarray:
        scaled = rows if self.gains is None else rows * self.gains
        step = self.step or np.maximum(abs(scaled).max(1, keepdims=True) / (255 - self.zero), self.least_step)
        return np.clip(np.rint(scaled / step), -self.zero, 255 - self.zero) * step


def quantize(
    model: Any, feeds: Iterable[Mapping[str, np.ndarray]], by_token: bool = False, float_share: float = 0.0
) -> int:
    """Rewrite a `ModelProto` for ONNX Runtime, and return how many products are now in int8.

    Args:
        feeds: inputs on which the ranges are measured.
        by_token: whether every input gets a scale for each token, which is slower and never clips.
        float_share: the share of the weights that stay in float32, those of the least accurate products.
    """
    replace(model, _fast_gelus(Links(model.graph)))
    links = Links(model.graph)
    if not (groups := _products(model.graph, links)):
        return 0
    seen = {name: _Seen() for name in groups}
    for name, values in inner_values(model, list(groups), feeds):
        seen[name].add(values)
    new_nodes, errors, sizes = {}, dict.fromkeys(groups, 0.0), {}
    order = {node.output[0]: place for place, node in enumerate(model.graph.node)}
    for name, products in groups.items():
        weights = [
            links.value(each.weight).T if each.is_transposed else links.value(each.weight)
            for each in products
        ]
        maker = links.makers[name].op_type if name in links.makers else ""
        coding = _coding(seen[name], np.hstack(weights), maker, by_token or seen[name].count < _FEWEST_ROWS)
        steps = Steps(f"{name}/coded")
        codes, step = _write_coding(steps, name, coding, len(weights[0]), _opset(model))
        for product, weight in zip(products, weights, strict=True):
            bias = links.value(product.bias) if product.bias else 0
            own = Steps(f"{product.output}/product")
            error = _write_product(own, product.output, (codes, step), coding, weight, bias, seen[name])
            errors[name] = max(error, errors[name])
            new_nodes[product.output] = own.nodes
        new_nodes[min((product.output for product in products), key=order.__getitem__)][:0] = steps.nodes
        sizes[name] = sum(weight.size for weight in weights)
    spare = float_share * sum(sizes.values())
    for name in sorted(groups, key=lambda name: -errors[name]):
        if spare > 0:
            spare -= sizes[name]
            for product in groups[name]:
                del new_nodes[product.output]
    replace(model, new_nodes)
    return len(new_nodes)


def int8_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of an (inputs, outputs) matrix, and each column's scale."""
    pairs = weight[: len(weight) - 1 : 2] + weight[1::2]
    scales = np.maximum(np.maximum(abs(weight).max(0), abs(pairs).max(0, initial=0)) / 127, _TINY)
    return np.rint(weight / scales).astype(np.int8), scales.astype(np.float32)


def _products(graph: Any, links: Links) -> dict[str, list[_Product]]:
    """By their input. Beside products on tokens, a Gemm with transposed weights is a head, and stays."""
    groups: dict[bool, dict[str, list[_Product]]] = {False: defaultdict(list), True: defaultdict(list)}
    for node in graph.node:
        is_plain = all((each.i == 0 or each.name == "transB") and each.f in (0, 1) for each in node.attribute)
        if node.op_type not in ("MatMul", "Gemm") or not is_plain:
            continue
        (source, weight, *biases), output = node.input, node.output[0]
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        shape = (links.constant_shape(weight) or ())[:: -1 if is_transposed else 1]
        if len(shape) != 2 or links.value(weight).dtype != np.float32:
            continue
        with suppress(LookupError):
            added, after = links.only_reader(output, "Add")
            if not biases and links.constant_shape(added) == shape[1:]:
                biases, output = [added], after
        if all(links.constant_shape(bias) == shape[1:] for bias in biases):
            groups[is_transposed][source].append(_Product(weight, "".join(biases), output, is_transposed))
    return groups[False] or groups[True]


def _coding(seen: _Seen, weight: np.ndarray, maker: str, by_token: bool) -> _Coding:
    if maker in _LEAST_OF:
        zero = _LEVELS_BELOW_ZERO if _LEAST_OF[maker] else 0
        return _Coding(None, zero, least_step=max(-_LEAST_OF[maker] / _LEVELS_BELOW_ZERO, float(_TINY)))
    reach, weight_size = np.maximum(-seen.least, seen.most), np.sqrt(np.square(weight).mean(1))
    # A channel that was quiet in calibration must not be boosted until it clips.
    reach, weight_size = (np.maximum(each, 0.25 * np.median(each) + _TINY) for each in (reach, weight_size))
    gains = np.sqrt(weight_size / reach).astype(np.float32)
    if by_token or weight.shape[0] > weight.shape[1]:  # a narrowing product follows an activation
        return _Coding(gains, 128)
    least, most = _HEADROOM * float((seen.least * gains).min()), _HEADROOM * float((seen.most * gains).max())
    step = max((most - least) / 255, float(_TINY))
    return _Coding(gains, round(-least / step), step)


def _write_coding(steps: Steps, name: str, coding: _Coding, width: int, opset: int) -> tuple[str, str]:
    """The names of the codes, and of each token's step where there is one."""
    scaled, zero = (
        name if coding.gains is None else steps.add("Mul", name, coding.gains),
        np.uint8(coding.zero),
    )
    if coding.step:
        return steps.add("QuantizeLinear", scaled, np.float32(coding.step), zero, domain=MICROSOFT), ""
    sizes, last = scaled if coding.gains is None else steps.add("Abs", scaled), np.array([-1], np.int64)
    largest = steps.add("ReduceMax", sizes, last) if opset >= 18 else steps.add("ReduceMax", sizes, axes=[-1])
    step = steps.add("Mul", largest, np.float32(1 / (255 - coding.zero)))
    step = steps.add("Max", step, np.float32(coding.least_step))
    by_row = steps.add("Reshape", step, last)
    zeros = steps.add("Expand", zero, steps.add("Shape", by_row))
    rows = steps.add("Reshape", scaled, np.array([-1, width], np.int64))
    codes = steps.add("QuantizeLinear", rows, by_row, zeros, axis=0, domain=MICROSOFT)
    return steps.add("Reshape", codes, steps.add("Shape", scaled)), step


def _write_product(
    steps: Steps,
    output: str,
    coded: tuple[str, str],
    coding: _Coding,
    weight: np.ndarray,
    bias: Any,
    seen: _Seen,
) -> float:
    """Returns the relative error on rows of the calibration."""
    gains = 1 if coding.gains is None else coding.gains[:, None]
    codes, scales = int8_weights(weight / gains)
    # The mean input meets the weights' rounding errors in every token, so the bias can cancel that.
    mean = (seen.total / seen.count).astype(np.float32)
    correction = mean @ (weight - codes * scales * gains)
    bias = (bias + correction).astype(np.float32)
    inputs = (coded[0], codes, np.float32(coding.step or 1), scales, np.uint8(coding.zero), "")
    if coding.step:
        steps.add("MatMulIntegerToFloat", *inputs, bias, output=output, domain=MICROSOFT)
    else:
        unscaled = steps.add("MatMulIntegerToFloat", *inputs, domain=MICROSOFT)
        steps.add("Add", steps.add("Mul", unscaled, coded[1]), bias, output=output)
    rows = np.concatenate(seen.rows)[:256]
    exact, rounded = rows @ weight, coding.decoded(rows) @ (codes * scales) + correction
    return float(np.linalg.norm(rounded - exact) / (np.linalg.norm(exact - exact.mean(0)) + _TINY))


def _fast_gelus(links: Links) -> dict[str, list[Any]]:
    """GELU by tanh in the place of each by erf. They differ by under 5e-4, a small part of int8's step."""
    found = {}
    for node in links.makers.values():
        with suppress(LookupError, ValueError):
            source, output = (node.input[0], node.output[0]) if node.op_type == "Gelu" else _gelu(links, node)
            steps = Steps(output)
            steps.add("FastGelu", source, output=output, domain=MICROSOFT)
            found[output] = steps.nodes
    return found


def _gelu(links: Links, erf: Any) -> tuple[str, str]:
    """The input and the output of x * (1 + erf(x / sqrt 2)) / 2, with the factors in any order."""
    source, root = links.inputs(links.inputs(erf.output[0], "Erf")[0], "Div")
    one, output = links.only_reader(erf.output[0], "Add")
    factors: list[str] = []
    while len(factors) < 2:
        factor, output = links.only_reader(output, "Mul")
        is_plain = factor == source or links.constant_shape(factor) is not None
        factors += [factor] if is_plain else links.inputs(factor, "Mul")
    factors.remove(source)
    root_2, plus, *halves = (links.value(name).item() for name in (root, one, *factors))
    constants = (root_2, plus, prod(halves))
    if not all(isclose(a, b, rel_tol=1e-4) for a, b in zip(constants, (2**0.5, 1, 0.5), strict=True)):
        raise LookupError(output)
    return source, output


def _opset(model: Any) -> int:
    return max(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
