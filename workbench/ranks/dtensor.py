"""Rivals made of torch's DTensor: tensor parallelism for a `Sequential` of Linear layers, and by batch."""

import math
import secrets
from importlib import import_module
from itertools import cycle
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from workbench.ranks.pool import Ranks
from workbench.ranks.rank import Rank
from workbench.ranks.traffic import all_reduce_bytes, with_headers, written_bytes


def _styles(model: nn.Module, first: str) -> list[tuple[str, nn.Linear, str]]:
    layers = [(name, module) for name, module in model.named_children() if isinstance(module, nn.Linear)]
    order = cycle(["column", "row"] if first == "column" else ["row", "column"])
    return [(name, module, next(order)) for name, module in layers]


def _install(rank: Rank, name: str, model: nn.Module, first: str) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan: Any = {
        key: ColwiseParallel() if style == "column" else RowwiseParallel()
        for key, _, style in _styles(model, first)
    }
    rank.state[name] = parallelize_module(
        model.to(rank.device), DeviceMesh.from_group(rank.group, rank.device.type), plan
    )


@torch.no_grad()
def _forward(rank: Rank, name: str, part: torch.Tensor, gathers: bool) -> tuple[torch.Tensor, float]:
    before_bytes, part = written_bytes(), part.to(rank.device)
    if gathers:
        parts = [torch.empty_like(part) for _ in range(rank.count)]
        torch.distributed.all_gather(parts, part, group=rank.group)
        part = torch.cat(parts, 1)
    output = rank.state[name](part) + 0  # which waits for the last collective
    return output, written_bytes() - before_bytes


class TensorParallel:
    """Layers are cut by column and by row in turn. The inputs start spread over the ranks.

    DTensor needs the ranks to divide the input and every hidden width.
    """

    def __init__(self, model: nn.Module, pool: Ranks, first: str) -> None:
        self._pool, self._name, self._first = pool, f"dtensor {secrets.token_hex(8)}", first
        styles, peers = _styles(model, first), pool.count - 1
        self._reduced = [layer.out_features for _, layer, style in styles if style == "row"]
        self._ends_whole = styles[-1][2] == "row"
        self.input_values = peers * styles[0][1].in_features if first == "column" else 0
        self.values_per_sample = self.input_values + 2 * peers * sum(self._reduced)
        self.moved: dict[str, dict[str, float]] = {}
        pool.run(_install, self._name, model, first)

    @staticmethod
    def fits(model: Any, ranks: int) -> bool:
        if not isinstance(model, nn.Sequential):
            return False
        is_plain = all(isinstance(one, nn.Linear | nn.ReLU | nn.GELU | nn.Tanh) for one in model)
        return is_plain and all(one.in_features % ranks == 0 for one in model if isinstance(one, nn.Linear))

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        count, size = self._pool.count, len(inputs) * inputs.element_size()
        arguments = {
            rank: (self._name, part, self._first == "column")
            for rank, part in enumerate(inputs.chunk(count, 1))
        }
        outputs, sent = zip(
            *(one for _, one in sorted(self._pool.scatter(_forward, arguments).items())), strict=True
        )
        predicted = sum(all_reduce_bytes(width * size, count) for width in self._reduced)
        if self.input_values:  # gloo's ring passes each part on in two halves
            predicted += with_headers(self.input_values * size, 2 * count * (count - 1))
        self.moved["forward"] = {
            "predicted_bytes": predicted,
            "sent_bytes": sum(sent) if self._pool.backend == "gloo" else math.nan,
        }
        return outputs[0] if self._ends_whole else torch.cat(outputs, 1)

    def close(self) -> None:
        self._pool.forget(self._name)


def _replicate(rank: Rank, name: str, model: nn.Module) -> None:
    from torch.distributed.device_mesh import DeviceMesh

    rank.state[name] = {
        "model": model.to(rank.device),
        "mesh": DeviceMesh.from_group(rank.group, rank.device.type),
    }


@torch.no_grad()
def _forward_by_batch(rank: Rank, name: str, part: torch.Tensor) -> list[torch.Tensor]:
    """By `local_map`, as DTensor's own rules cost time, and fail on some convolutions and attention."""
    package = "torch.distributed." + ("tensor" if torch.__version__ >= "2.5" else "_tensor")
    DTensor, Shard = attrgetter("DTensor", "Shard")(import_module(package))
    local_map = import_module(f"{package}.experimental").local_map
    state, part = rank.state[name], part.to(rank.device)

    def tensors(inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = torch.utils._pytree.tree_leaves(state["model"](inputs))
        return tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))

    if "outputs" not in state:
        state["outputs"] = len(tensors(part))
    mapped = local_map(tensors, out_placements=([Shard(0)],) * state["outputs"])
    return [
        one.to_local() for one in mapped(DTensor.from_local(part, state["mesh"], [Shard(0)], run_check=False))
    ]


class BatchParallel:
    """Any model, with its weights replicated and its batch sharded, which the ranks must divide."""

    def __init__(self, model: nn.Module, pool: Ranks) -> None:
        self._pool, self._name = pool, f"dtensor {secrets.token_hex(8)}"
        pool.run(_replicate, self._name, model)

    def __call__(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        """The tensors of the model's result."""
        arguments = {rank: (self._name, part) for rank, part in enumerate(inputs.chunk(self._pool.count))}
        by_rank = [tensors for _, tensors in sorted(self._pool.scatter(_forward_by_batch, arguments).items())]
        return [torch.cat(parts) for parts in zip(*by_rank, strict=True)]

    def close(self) -> None:
        self._pool.forget(self._name)
