"""Faster attention: fused for the batches that hold no padding, and for one token where a head reads no more.

ONNX Runtime's tiled attention kernel never writes out the scores, but it takes no mask. So each attention
becomes an `If`: that kernel where the mask is all zeros and the sequences are long, and else the plain steps.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.chunked.cache import cached_folder, empty
from workbench.chunked.prepared import inspect_model, plain_run
from workbench.chunked.text.conversion import example_feed
from workbench.chunked.text.model_files import files_key
from workbench.core.agreement import relative_error
from workbench.core.extras import require
from workbench.models.graph_editing import MICROSOFT, Links, Steps, all_inputs, replace, save

_SHORTEST_FUSED = 64  # on fewer tokens the plain steps measure faster
_TOLERANCE = 1e-5
_HEADS_FIRST, _KEYS_LAST = [0, 2, 1, 3], [0, 2, 3, 1]
_ORDERS = (_HEADS_FIRST, _KEYS_LAST, _HEADS_FIRST)  # of queries, keys and values


class _Attention(NamedTuple):
    inputs: list[str]  # queries, keys and values, each (batch, length, hidden)
    mask: str  # added to the scores; empty if there is none
    scale: float
    output: str


def fused_graph(graph: Path, heads: int | None, has_head: bool = False, is_portable: bool = False) -> Path:
    """A rewritten copy; the graph itself if no attention is found or the copy's outputs differ.

    Args:
        has_head: whether to try the last layer on the first token alone, which is all that most heads read.
        is_portable: whether to keep to standard operators, for another runtime.
    """
    if not heads or (is_portable and not has_head):
        return graph

    def build(folder: Path) -> None:
        onnx, target = require("onnx", "chunked"), folder / "model.onnx"
        feeds = [example_feed([_SHORTEST_FUSED, other]) for other in (_SHORTEST_FUSED, 9)]
        for first_token in (True, False) if has_head else (False,):
            with suppress(
                Exception
            ):  # the source is used instead, and opening it reports any fault of its own
                model = onnx.load(graph)
                rewrite_attention(model, heads, first_token, is_portable)
                save(model, target)
                if relative_error(plain_run(target, feeds), plain_run(graph, feeds)) <= _TOLERANCE:
                    return
            empty(folder)

    key = [files_key([*inspect_model(graph).files, Path(__file__)], ["onnxruntime"]), heads]
    fused = cached_folder("fused", [key, has_head, is_portable], build) / "model.onnx"
    return fused if fused.is_file() else graph


def rewrite_attention(model: Any, heads: int, first_token: bool, is_portable: bool) -> None:
    """In a `ModelProto`, and unchecked. A LookupError says that it has none of the known form."""
    links, attentions = Links(model.graph), []
    for name in links.makers:
        with suppress(LookupError, ValueError):
            attentions.append(_attention_ending_in(links, name))
    last, masks = attentions[-1], set()
    new_nodes = _for_first_token(model.graph, links, attentions.pop()) if first_token else {}
    if first_token:
        steps = Steps(f"{last.output}/first")
        mask = last.mask and steps.add("Slice", last.mask, *np.array([[0], [1], [-2]], np.int64))
        _write_plain(steps, last._replace(mask=mask), heads, last.output)
        new_nodes[last.output] = steps.nodes
    for attention in [] if is_portable else attentions:
        condition = [] if attention.mask in masks else _condition(attention).nodes
        masks.add(attention.mask)
        new_nodes[attention.output] = [*condition, *_choice(attention, heads)]
    replace(model, new_nodes)


def _for_first_token(graph: Any, links: Links, last: _Attention) -> dict[str, list[Any]]:
    """Cut the last attention's queries, and the residuals added after it, down to one token."""

    def on_first_token(node: Any, position: int) -> list[Any]:
        steps = Steps(f"{node.output[0]}/first")
        node.input[position] = steps.add("Slice", node.input[position], *np.array([[0], [1], [1]], np.int64))
        return [*steps.nodes, node]

    projection = links.makers[last.inputs[0]]
    if projection.op_type == "Add":
        projection = next(links.makers[x] for x in projection.input if links.constant_shape(x) is None)
    new_nodes, later = {projection.output[0]: on_first_token(projection, 0)}, {last.output}
    for node in graph.node:
        if later.intersection(all_inputs(node)):
            later.update(node.output)
            for position, name in enumerate(node.input if node.op_type == "Add" else []):
                if name not in later and links.constant_shape(name) is None:
                    new_nodes[node.output[0]] = on_first_token(node, position)
    return new_nodes


def _condition(attention: _Attention) -> Steps:
    """Whether the mask hides nothing and the sequences are long."""
    steps = Steps(f"{attention.mask}/fuse")
    largest = steps.add("ReduceMax", steps.add("Abs", attention.mask or np.zeros(1, np.float32)), keepdims=0)
    hides_nothing = steps.add("Equal", largest, np.array(0, np.float32))
    length = steps.add("Gather", steps.add("Shape", attention.inputs[0]), np.array(1, np.int64))
    is_long = steps.add("Greater", length, np.array(_SHORTEST_FUSED - 1, np.int64))
    steps.add("And", hides_nothing, is_long, output=steps.prefix)
    return steps


def _write_plain(steps: Steps, attention: _Attention, heads: int, output: str = "") -> None:
    queries, keys, values = (
        steps.add("Transpose", steps.add("Reshape", name, np.array([0, 0, heads, -1], np.int64)), perm=order)
        for name, order in zip(attention.inputs, _ORDERS, strict=True)
    )
    scores = steps.add("Mul", steps.add("MatMul", queries, keys), np.array(attention.scale, np.float32))
    weights = steps.add(
        "Softmax", steps.add("Add", scores, attention.mask) if attention.mask else scores, axis=3
    )
    mixed = steps.add("Transpose", steps.add("MatMul", weights, values), perm=_HEADS_FIRST)
    steps.add("Reshape", mixed, np.array([0, 0, -1], np.int64), output=output)


def _choice(attention: _Attention, heads: int) -> list[Any]:
    fused, plain = Steps(f"{attention.output}/fused"), Steps(f"{attention.output}/plain")
    settings: dict[str, Any] = {"domain": MICROSOFT, "num_heads": heads, "scale": attention.scale}
    fused.add("MultiHeadAttention", *attention.inputs, **settings)
    _write_plain(plain, attention, heads)
    outer = Steps(attention.output)
    outer.nodes = [node for node in plain.nodes if node.op_type == "Constant"]
    branches = {"then_branch": fused.as_branch(), "else_branch": plain.as_branch()}
    outer.add("If", f"{attention.mask}/fuse", output=attention.output, **branches)
    return outer.nodes


def _attention_ending_in(links: Links, output: str) -> _Attention:
    """Recognises softmax(q k' * scale + mask) v, as transformers' eager attention exports it."""
    (mixed,) = links.inputs(links.inputs(output, "Reshape")[0], "Transpose", _HEADS_FIRST)
    weights, values = links.inputs(mixed, "MatMul")
    while links.makers[weights].op_type == "Cast":  # a softmax kept in float32, which all of it is here
        (weights,) = links.inputs(weights, "Cast")
    (scaled,), mask = links.inputs(weights, "Softmax"), ""
    if links.makers[scaled].op_type == "Add":
        scaled, mask = links.inputs(scaled, "Add")
    divides = links.makers[scaled].op_type == "Div"
    scores, constant = links.inputs(scaled, "Div" if divides else "Mul")
    factor = links.value(constant).item()
    inputs = [
        links.inputs(links.inputs(name, "Transpose", order)[0], "Reshape")[0]
        for name, order in zip([*links.inputs(scores, "MatMul"), values], _ORDERS, strict=True)
    ]
    return _Attention(inputs, mask, 1 / factor if divides else factor, output)
