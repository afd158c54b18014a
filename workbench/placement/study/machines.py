"""The paper's machine, fitted to its single-device times. No gain of any placement enters the fit.

Six times cannot fix eighteen rates, so `machines.csv` holds a sample of the machines that fit, made by:

    python -m workbench.placement.study.fitting
"""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.placement.problem import Operator, Problem, Tensor, assemble
from workbench.placement.study.ir_graph import KINDS, IrGraph

MACHINES_FILE = Path(__file__).with_name("machines.csv")
DEVICES = ("cpu", "gpu")
_ITEM_BYTES = {"cpu": 4, "gpu": 2}  # OpenVINO's default precisions on these two
Rates = Mapping[str, float]  # a row of the file


@cache
def machines() -> pd.DataFrame:
    return pd.read_csv(MACHINES_FILE, index_col="machine")


def _traffic_ms(elements: np.ndarray, rates: Rates, device: str) -> np.ndarray:
    return _ITEM_BYTES[device] * elements / rates[f"{device}_memory_gb_per_s"] / 1e6


def _transfer_ms(elements: np.ndarray, rates: Rates) -> np.ndarray:
    return rates["gpu_link_us"] / 1e3 + 4 * elements / rates["gpu_link_gb_per_s"] / 1e6


def node_ms(graph: IrGraph, rates: Rates, device: str) -> np.ndarray:
    """A kernel takes its start plus the longer of its arithmetic and its memory traffic."""
    work, types = graph.work, np.array([node.type for node in graph.nodes])
    share = sum(rates[f"{device}_{kind}_share"] * (work.kind == k) for k, kind in enumerate(KINDS))
    arithmetic_ms = work.flops / (rates[f"{device}_gflops"] * (share + (work.kind < 0))) / 1e6
    start_us = rates[f"{device}_launch_us"] + rates[f"{device}_convolution_us"] * (types == "Convolution")
    time_ms = work.launches * start_us / 1e3
    time_ms += np.maximum(arithmetic_ms, _traffic_ms(work.elements, rates, device))
    if device == "gpu":  # inputs come from the host, and results go there
        elements = np.array([node.elements for node in graph.nodes])
        time_ms += np.isin(types, ("Parameter", "Result")) * _transfer_ms(elements, rates)
    return time_ms


def problem_on(graph: IrGraph, rates: Rates, name: str, tie_weights: bool = False) -> Problem:
    """The devices take turns, as under OpenVINO's HETERO.

    There a weight that is placed apart from its reader crosses on every call, and so it does here, unless
    `tie_weights` co-locates the two. An epilogue that is cut from its kernel needs one of its own.
    """
    nodes, readers = graph.nodes, [list[int]() for _ in graph.nodes]
    for v, node in enumerate(nodes):
        for parent in node.parents:
            readers[parent].append(v)
    elements = np.array([node.elements for node in nodes])
    send_ms = np.outer(_transfer_ms(elements, rates), [0, 1])
    hosts, receive_ms = graph.work.epilogue_of[graph.work.epilogue_of >= 0], send_ms.copy()
    for d, device in enumerate(DEVICES):
        receive_ms[hosts, d] += rates[f"{device}_launch_us"] / 1e3
        receive_ms[hosts, d] += _traffic_ms(2 * elements[hosts], rates, device)
    label = list(range(len(nodes)))
    for v in reversed(label) if tie_weights else ():
        if graph.is_weight[v] and readers[v]:
            label[v] = label[readers[v][0]]
    cost_ms = np.column_stack([node_ms(graph, rates, device) for device in DEVICES])
    return assemble(
        name,
        "sequential",
        dict.fromkeys(DEVICES, math.inf),
        ["simulated"] * 2,
        [Operator(n.name, cost_ms[v], n.type, n.shape, colocate=label[v]) for v, n in enumerate(nodes)],
        [
            Tensor(node.name, [nodes[r].name for r in readers[v]], send_ms[v], receive_ms[v])
            for v, node in enumerate(nodes)
        ],
    )
