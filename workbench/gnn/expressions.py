"""The built-in layers, written in the IR. Biases are added after the whole expression."""

from workbench.gnn import ir
from workbench.gnn.ir import Expression

H, W = ir.features("H"), ir.weight("W")
H_TARGETS = ir.features("Ht", on_targets=True)
# Which diagonals stand around the adjacency. DGL's GraphConv scales by in-degree and by out-degree.
_SCALINGS = {"none": ("", ""), "both": ("D", "D"), "in-out": ("D", "C"), "in": ("D", ""), "out": ("", "C")}


def _propagation(scaling: str, weighted: bool) -> Expression:
    left, right = ([ir.diagonal(name)] if name else [] for name in _SCALINGS[scaling])
    return ir.product(*left, ir.adjacency("A", weighted=weighted), *right)


def linear(has_addend: bool = False) -> Expression:
    return ir.features("Ht", "out") + H @ W if has_addend else H @ W


def linear_message(scaling: str, weighted: bool, transform: bool, has_addend: bool) -> Expression:
    """A traced sum of weighted neighbours, with the matrix before or after it and what it is added to."""
    term = sgc(scaling, weighted, 1, transform)
    return ir.features("Ht", "out" if transform else "in", on_targets=True) + term if has_addend else term


def sgc(scaling: str = "both", weighted: bool = False, hops: int = 2, transform: bool = True) -> Expression:
    """N^K H W (Wu et al. 2019)."""
    return ir.product(*[_propagation(scaling, weighted)] * hops, H, *([W] if transform else []))


def gcn(scaling: str = "both", weighted: bool = False, transform: bool = True) -> Expression:
    """D A D H W (Kipf and Welling 2017)."""
    return sgc(scaling, weighted, 1, transform)


def tagcn(scaling: str = "both", weighted: bool = False, hops: int = 3) -> Expression:
    """The sum over t of N^t H W_t (Du et al. 2017)."""
    step = _propagation(scaling, weighted)
    return ir.total(*(ir.product(*[step] * hop, H, ir.weight(f"W{hop}")) for hop in range(hops + 1)))


def gin(
    scaling: str = "none", weighted: bool = False, bipartite: bool = False, transform: bool = True
) -> Expression:
    """(E + A) H W, with E = (1 + eps) I and W the first matrix of the MLP (Xu et al. 2019)."""
    own, step = ir.diagonal("E"), _propagation(scaling, weighted)
    summed = own @ H_TARGETS + step @ H if bipartite else (own + step) @ H
    return summed @ W if transform else summed


def sage(scaling: str = "in", weighted: bool = False, root: bool = True) -> Expression:
    """The neighbours' mean times W, plus the node's own features times R (Hamilton et al. 2017)."""
    neighbours = _propagation(scaling, weighted) @ H @ W
    return H_TARGETS @ ir.weight("R") + neighbours if root else neighbours


def gat() -> Expression:
    """P H W, where the attention P comes from the scores H W a (Velickovic et al. 2018)."""
    transform, score = ir.weight("W", per_head=True), ir.weight("a", "out", ir.SCORE_WIDTH, per_head=True)
    return ir.attention(ir.adjacency("A"), H @ transform @ score) @ H @ transform
