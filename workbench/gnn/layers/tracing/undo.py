"""Taking back a traced call that had to be given up half-way, so that the original can run in its place."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from workbench.gnn.layers.tracing.facts import leaves_of, storage_of


def is_dgl_graph(given: Any) -> bool:
    return hasattr(type(given), "update_all") and hasattr(given, "_edge_frames")


def _tables_of(given: Any) -> list[dict[str, Any]]:
    if isinstance(given, BaseData):
        return [store._mapping for store in given.stores]
    return (
        [frame._columns for frame in (*given._node_frames, *given._edge_frames)]
        if is_dgl_graph(given)
        else []
    )


class Undo:
    def __init__(self, layer: Any, arguments: tuple[Any, ...]) -> None:
        self._layer, self._given, self._random_state = layer, leaves_of(arguments), torch.get_rng_state()
        tables = [vars(layer), *(table for each in self._given for table in _tables_of(each))]
        self._tables = [(table, table.copy()) for table in tables]
        self._edits: list[tuple[Tensor, Tensor, Any]] = []

    @cached_property
    def _lasting_memory(self) -> set[int]:
        held = [*self._given, *self._layer.parameters(), *self._layer.buffers()]
        held += [item for _, table in self._tables for item in table.values()]
        held += [getattr(item, "storage", None) for item in held]  # of DGL's columns
        return {storage_of(item) for item in held if isinstance(item, Tensor)}

    def before_edit(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self._lasting_memory:
            self._edits.append((tensor, tensor.detach().clone(), tensor.grad_fn))

    def apply(self) -> bool:
        """Whether all is as it was. Autograd does not forget an edit."""
        torch.set_rng_state(self._random_state)
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for tensor, before, _ in reversed(self._edits):
            tensor.data.copy_(before)
        return all(tensor.grad_fn is history for tensor, _, history in self._edits)
