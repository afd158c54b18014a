"""Every convolution of `torch_geometric.nn.conv`, set up for a graph, with its arguments."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn import conv
from torch_geometric.utils import degree

Case = tuple[nn.Module, tuple[Any, ...]]
HEADS, EDGE_WIDTH, RELATIONS = 4, 16, 4
_METADATA = (["a", "b"], [("a", "to", "b"), ("b", "to", "a")])


def convolution_names() -> list[str]:
    """Aliases count once."""
    classes = dict.fromkeys(getattr(conv, name) for name in conv.__all__ if name != "MessagePassing")
    return sorted(cls.__name__ for cls in classes)


def mlp(*widths: int) -> nn.Module:
    return nn.Sequential(nn.Linear(widths[0], widths[1]), nn.ReLU(), nn.Linear(widths[1], widths[-1]))


class Inputs:
    """Random features of one width for a graph."""

    def __init__(self, edge_index: Tensor, nodes: int, width: int) -> None:
        self.edge_index, self.nodes, self.width, self.edges = edge_index, nodes, width, edge_index.shape[1]
        self.x = torch.randn(nodes, width)

    @cached_property
    def edge_attr(self) -> Tensor:
        return torch.randn(self.edges, EDGE_WIDTH)

    @cached_property
    def edge_type(self) -> Tensor:
        return torch.randint(RELATIONS, (self.edges,))

    @cached_property
    def positions(self) -> Tensor:
        return torch.rand(self.nodes, 3)

    @property
    def by_type(self) -> tuple[dict[str, Tensor], dict[Any, Tensor]]:
        """Two types of node, with half of the edges going each way."""
        halves = (self.edge_index[:, start::2].contiguous() for start in (0, 1))
        return {"a": self.x, "b": torch.randn_like(self.x)}, dict(zip(_METADATA[1], halves, strict=True))


def convolution(name: str, given: Inputs) -> Case:
    """With PyG's defaults, four heads where it has heads, and small sizes for what has no default."""
    x, edges, w = given.x, given.edge_index, given.width
    plain, h, cls = (x, edges), w // HEADS, getattr(conv, name)

    def featured() -> tuple[Any, ...]:
        return x, edges, given.edge_attr

    def typed() -> tuple[Any, ...]:
        return x, edges, given.edge_type

    def placed() -> tuple[Any, ...]:
        return x, given.positions, edges

    def signed() -> tuple[Any, ...]:
        return x, *given.by_type[1].values()

    def histogram() -> Tensor:
        return degree(edges[1], given.nodes, torch.long).bincount()

    def mesh() -> tuple[Any, ...]:
        faces = torch.arange(given.nodes).repeat_interleave(4)
        return x, torch.stack([torch.randint(given.nodes, faces.shape), faces])

    special: dict[str, Callable[[], Case]] = {
        **dict.fromkeys(("AGNNConv", "LGConv", "SimpleConv", "WLConvContinuous"), lambda: (cls(), plain)),
        **dict.fromkeys(
            ("GATConv", "GATv2Conv", "SuperGATConv", "TransformerConv"), lambda: (cls(w, h, HEADS), plain)
        ),
        **dict.fromkeys(("RGCNConv", "FastRGCNConv", "RGATConv"), lambda: (cls(w, w, RELATIONS), typed())),
        **dict.fromkeys(("HGTConv", "HANConv"), lambda: (cls(w, w, _METADATA, HEADS), given.by_type)),
        "APPNP": lambda: (cls(10, 0.1), plain),
        "AntiSymmetricConv": lambda: (cls(w), plain),
        "CGConv": lambda: (cls(w, EDGE_WIDTH), featured()),
        "ChebConv": lambda: (cls(w, w, 3), plain),
        "CuGraphRGCNConv": lambda: (cls(w, w, RELATIONS), typed()),
        "DNAConv": lambda: (cls(w, HEADS), (torch.stack([x, -x], dim=1), edges)),
        "DirGNNConv": lambda: (cls(pyg.GraphConv(w, w)), plain),
        "DynamicEdgeConv": lambda: (cls(mlp(2 * w, w), 6), (x,)),
        "EdgeConv": lambda: (cls(mlp(2 * w, w)), plain),
        "FAConv": lambda: (cls(w), (x, x.flip(0), edges)),
        "FeaStConv": lambda: (cls(w, w, HEADS), plain),
        "FusedGATConv": lambda: (cls(w, w, add_self_loops=False), plain),
        "GCN2Conv": lambda: (cls(w, 0.1, 0.5, 1), (x, x.flip(0), edges)),
        "GINConv": lambda: (cls(mlp(w, w)), plain),
        "GINEConv": lambda: (cls(mlp(w, w), edge_dim=EDGE_WIDTH), featured()),
        "GMMConv": lambda: (cls(w, w, 3, 3), (x, edges, given.edge_attr[:, :3].sigmoid())),
        "GPSConv": lambda: (cls(w, pyg.ResGatedGraphConv(w, w), HEADS), (*plain, torch.arange(len(x)) // 32)),
        "GatedGraphConv": lambda: (cls(w, 2), plain),
        "GravNetConv": lambda: (cls(w, w, 4, 16, 6), (x,)),
        "HEATConv": lambda: (
            cls(w, h, 2, RELATIONS, 8, EDGE_WIDTH, 8, HEADS, root_weight=False),
            (*plain, torch.arange(len(x)) % 2, given.edge_type, given.edge_attr),
        ),
        "HeteroConv": lambda: (cls({kind: pyg.GraphConv(w, w) for kind in _METADATA[1]}), given.by_type),
        "MeshCNNConv": lambda: (cls(w, w), mesh()),
        "NNConv": lambda: (cls(w, 8, nn.Linear(EDGE_WIDTH, 8 * w)), featured()),
        "PANConv": lambda: (cls(w, w, 2), plain),
        "PDNConv": lambda: (cls(w, w, EDGE_WIDTH, 16), featured()),
        "PNAConv": lambda: (
            cls(w, w, ["mean", "min", "max"], ["identity", "amplification"], histogram()),
            plain,
        ),
        "PPFConv": lambda: (cls(mlp(w + 4, w)), (x, given.positions, given.positions.flip(1), edges)),
        "PointGNNConv": lambda: (cls(mlp(w, 3), mlp(w + 3, w), mlp(w, w)), placed()),
        "PointNetConv": lambda: (cls(mlp(w + 3, w)), placed()),
        "PointTransformerConv": lambda: (cls(w, w), placed()),
        "SSGConv": lambda: (cls(w, w, 0.1, 3), plain),
        "SignedConv": lambda: (cls(w, w, True), signed()),
        "SplineConv": lambda: (cls(w, w, 3, 3), (x, edges, given.edge_attr[:, :3].sigmoid())),
        "WLConv": lambda: (cls(), (x.argmax(dim=1), edges)),
        "XConv": lambda: (cls(w, w, 3, 4), (x, given.positions)),
    }
    return special.get(name, lambda: (cls(w, w), plain))()
