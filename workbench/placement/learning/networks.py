"""The layers that both HSDAG recipes use, and the setting in which any policy trains."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

FORBIDDEN = -1e4  # the logit of a device that a node cannot take
_MASK_STARTS = 2**20


@contextmanager
def training(seed: int) -> Iterator[None]:
    """Seeded and on one thread, which is fastest for such small networks. The caller's settings come back."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)


def floats(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, dtype=np.float32))


class Dropout(nn.Module):
    """Each mask is a random stretch of one long one, since drawing them anew takes as long as the layers."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share, self._long_mask = share, torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        if not self.share:
            return x
        if len(self._long_mask) < x.numel() + _MASK_STARTS:
            self._long_mask = nn.functional.dropout(torch.ones(x.numel() + _MASK_STARTS), self.share)
        return x * self._long_mask.narrow(0, int(torch.randint(_MASK_STARTS, ())), x.numel()).view_as(x)


def mlp(inputs: int, hidden: int, outputs: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(inplace=True), Dropout(dropout), nn.Linear(hidden, outputs)
    )


def standardised(values: np.ndarray) -> Tensor:
    """Over the batch, which is the first axis."""
    return floats((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9))


class Graph(NamedTuple):
    edges: Tensor  # (2, E), parents above children
    normalised: Tensor  # sparse: D^-1/2 (A + I) D^-1/2 of the symmetric A

    @staticmethod
    def of(count: int, edges: np.ndarray) -> "Graph":
        directed = torch.from_numpy(np.ascontiguousarray(edges.T))
        both_ways = torch.cat([directed, directed.flip(0)], dim=1)
        index, weights = gcn_norm(both_ways, num_nodes=count, dtype=torch.float32)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            return Graph(directed, to_torch_csr_tensor(index, weights, size=count))


class Encoder(nn.Module):
    """A two-layer MLP, then two GCN layers with a residual and LayerNorm; and the score of each edge."""

    def __init__(self, inputs: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.embed = mlp(inputs, hidden, hidden, dropout)
        self.convolutions = nn.ModuleList(GCNConv(hidden, hidden, normalize=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(2))
        self.dropout = Dropout(dropout)
        self.edge_scorer = mlp(hidden, hidden, 1)

    def forward(self, x_NF: Tensor, graph: Graph, state_NH: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Node vectors z, and for each edge s = sigmoid(MLP(z_u * z_v)) as a logit."""
        z_NH = self.embed(x_NF) + state_NH
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            z_NH = norm(z_NH + self.dropout(convolution(z_NH, graph.normalised).relu()))
        parents, children = graph.edges
        return z_NH, self.edge_scorer(z_NH.index_select(0, parents) * z_NH.index_select(0, children))[:, 0]
