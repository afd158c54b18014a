"""A convolutional network in int8: ONNX Runtime's static quantisation, with the weights' scales of `int8`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.core.extras import require
from workbench.models.graph_editing import Links, inner_values, replace
from workbench.models.int8 import int8_weights

Feeds = Sequence[Mapping[str, np.ndarray]]
_HEAD = ("Gemm", "MatMul", "GlobalAveragePool", "Flatten", "Softmax", "Sigmoid")
_WATCHED_FEEDS = 16


def quantize_convolutions(model: Any, feeds: Feeds, target: Path, float_share: float = 0.0) -> None:
    """A range is the mean of the feeds' own, which clips outliers; so each feed should be one example.

    The head stays in float32, with that share of the convolutions whose tensors int8 resolves worst.
    """
    onnx, tools = require("onnx", "onnx"), require("onnxruntime.quantization", "onnx")
    links, names = Links(model.graph), {node.name for node in model.graph.input}
    feeds = [{name: feed[name] for name in feed if name in names} for feed in feeds]
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}{number}"
    convolutions = [n for n in model.graph.node if n.op_type == "Conv" and links.constant_shape(n.input[1])]
    means, crests = _observed(model, convolutions, feeds[:_WATCHED_FEEDS])
    convolutions.sort(key=lambda node: -max(crests[node.input[0]], crests[node.output[0]]))
    count, scales = math.ceil(float_share * len(convolutions)), {}
    for node in convolutions[count:]:
        bias = links.value(node.input[2]) if node.input[2:] and node.input[2] else 0
        weight, bias, steps = _rounded(links.value(node.input[1]), bias, means[node.input[0]])
        node.input[1:] = own = [f"{node.name}/weight", f"{node.name}/bias"]
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (weight, bias), own))
        scales[own[0]] = [
            {"axis": 0, "scale": np.array(each), "zero_point": np.array(0, np.int8)} for each in steps
        ]
    last = max((place for place, node in enumerate(model.graph.node) if node.op_type == "Conv"), default=0)
    head = [node.name for node in model.graph.node[last:] if node.op_type in _HEAD]
    kept, waiting = head + _with_followers(convolutions[:count], links), iter(feeds)
    replace(model, {})  # which drops the old weights
    tools.quantize_static(
        model,
        target,
        SimpleNamespace(get_next=lambda: next(waiting, None)),
        per_channel=True,
        reduce_range=True,  # for weights that have no scales of ours
        activation_type=tools.QuantType.QUInt8,
        nodes_to_exclude=kept,
        extra_options={"CalibMovingAverage": True, "TensorQuantOverrides": scales},
    )


def _rounded(weight: np.ndarray, bias: Any, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights on their grid, a bias that cancels their error on the mean input, and their scales."""
    by_channel = np.moveaxis(weight, 1, -1)  # the order in which the kernels pair them
    codes, scales = int8_weights(by_channel.reshape(len(weight), -1).T)
    rounded = np.moveaxis((codes * scales).T.reshape(by_channel.shape), -1, 1)
    lost = (weight - rounded).reshape(*weight.shape[:2], -1).sum(2)
    by_group = mean.reshape(-1, weight.shape[1])
    correction = (lost * by_group.repeat(len(weight) // len(by_group), 0)).sum(1)
    return np.ascontiguousarray(rounded), (bias + correction).astype(np.float32), scales


def _observed(model: Any, convolutions: list[Any], feeds: Feeds) -> tuple[dict[str, Any], dict[str, float]]:
    """For each tensor beside a convolution: its channels' means, and its range over their typical spread."""
    names = list(dict.fromkeys(name for node in convolutions for name in (node.input[0], node.output[0])))
    means, crests = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    for name, value in inner_values(model, names, feeds):
        channels = value.swapaxes(0, 1).reshape(value.shape[1], -1)
        means[name] += channels.mean(1) / len(feeds)
        crests[name] += np.ptp(channels) / (np.median(channels.std(1)) + 1e-12)
    return means, crests


def _with_followers(convolutions: list[Any], links: Links) -> list[str]:
    """The sum or activation after each must stay in float32 too, or it would round that one's output."""
    return [
        each.name
        for node in convolutions
        for each in (node, *links.readers[node.output[0]])
        if each is node or each.op_type != "Conv"
    ]
