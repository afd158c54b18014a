"""The graph as PyG data. It is apart from the other observations because it brings in torch."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch_geometric.data import Batch, Data

from workbench.placement.env.episodes import Episodes
from workbench.placement.env.observations import Flat


class ComparableData(Data):
    """Gymnasium's checks compare observations with `==`."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Data) or set(self.keys()) != set(other.keys()):
            return False
        return all(torch.equal(value, other[key]) for key, value in self)

    __hash__ = Data.__hash__


class GraphSpace(spaces.Space):
    """Data with the edges and the shapes of `example`, and values from 0 to 1."""

    def __init__(self, example: Data) -> None:
        super().__init__()
        self.example = example

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> Data:
        drawn = self.example.clone()
        for key in ("x", "state"):
            drawn[key] = torch.from_numpy(self.np_random.random(drawn[key].shape, np.float32))
        return drawn

    def contains(self, x: Any) -> bool:
        if not isinstance(x, Data) or set(x.keys()) != set(self.example.keys()):
            return False
        return torch.equal(x.edge_index, self.example.edge_index) and all(
            x[key].shape == self.example[key].shape and bool(((x[key] >= 0) & (x[key] <= 1)).all())
            for key in ("x", "state")
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphSpace) and self.contains(other.example)

    def __repr__(self) -> str:
        return f"GraphSpace({self.example})"


class Pyg(Flat):
    def __init__(self, episodes: Episodes) -> None:
        super().__init__(episodes)
        self._edges = torch.from_numpy(episodes.task.problem.edges.T.copy())
        self._first_batch: Any = None

    def spaces(self) -> tuple[Any, Any]:
        return GraphSpace(self.of_each()[0]), GraphSpace(self.of_all())

    def of_all(self) -> Any:
        if self._first_batch is None:  # joining graphs is slow, and only two of their tensors ever change
            self._first_batch = Batch.from_data_list(self.of_each())
        batch, rows = copy.copy(self._first_batch), torch.from_numpy(super().of_all())
        batch.state, nodes = rows.tensor_split([self.episodes.state_width], dim=1)
        batch.x, batch.edge_index = nodes.reshape(-1, self.episodes.node_width), batch.edge_index.clone()
        return batch

    def of_each(self) -> Any:
        rows, width = torch.from_numpy(super().of_all()), self.episodes.state_width
        return [
            ComparableData(
                row[width:].view(-1, self.episodes.node_width), self._edges.clone(), state=row[None, :width]
            )
            for row in rows
        ]
