"""What a rewritten layer keeps between calls: its graphs, and its choice of composition."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.gnn import expressions
from workbench.gnn.compositions import Candidate, candidates_of
from workbench.gnn.cost_model import ANALYTIC, CostModel, this_machines_model
from workbench.gnn.execution import Call, GraphOperands, fits_kernels, run_steps
from workbench.gnn.graph_cache import Structure, find_structure, private_copy
from workbench.gnn.graph_features import GraphFeatures, rounded
from workbench.gnn.kernel_primitives import keeps_nonzeros
from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.kernels.indexing import same_contents
from workbench.gnn.kernels.zero_skipping import sampled_density
from workbench.gnn.layers.replay import Replayer
from workbench.gnn.pattern import Pattern, as_constants
from workbench.gnn.selection import (
    SKIP_ZEROS_BELOW_DENSITY,
    Plan,
    Problem,
    Selector,
    cheapest,
    plans_for,
    select,
)
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.tape import taped
from workbench.gnn.torch_state import may_hook_saved_tensors

_KEPT_GRAPHS = 2  # training and validation, say
_CALLS_PER_LASTING_GRAPH = 100
_SKIP_ZEROS_FROM_WIDTH = 64


@dataclass(frozen=True)
class Policy:
    """How a layer chooses and runs. All but the selector and the race are for the study's ablations."""

    kernels: bool = True
    cost_model: CostModel | None = None  # None is this machine's
    folding: bool = True  # False leaves GAT the paper's two candidates
    composition: str | None = None  # a candidate's name, to take in place of the selector's
    selector: Selector = cheapest
    race: bool = True  # False keeps a traced layer even where the original is faster
    dense_kernels: bool = True  # False leaves every GEMM to BLAS
    replay: bool = True


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    structure: Structure
    operands: GraphOperands
    key: Hashable = None
    weights: Tensor | None = None
    calls: int = 1  # how many it is expected to serve


class _SparseFeatures(NamedTuple):
    structure: Structure
    values: Tensor
    matrix: SparseMatrix


@dataclass(frozen=True)
class Decision:
    plans: tuple[Plan, ...]
    chosen: Plan
    problem: Problem
    cost_model: CostModel


@dataclass(eq=False)
class Tracing:
    """What a layer keeps from its traced calls."""

    verdicts: dict[Hashable, Any] = field(default_factory=dict)
    kept: tuple[list[Any], ...] = ()  # what the last calls derived from their graphs, the latest first
    new_graphs: int = 0  # how many calls in a row have met one
    undecided: int = 0  # how many trials in a row have not come to a verdict
    report: Any = None  # of the last call, if it was traced

    def keep(self, derived: list[Any]) -> None:
        self.kept = (derived, *(older for older in self.kept if older != derived))[:_KEPT_GRAPHS]


@dataclass(eq=False)
class Engine:
    policy: Policy = field(default_factory=Policy)
    graphs: list[PreparedGraph] = field(default_factory=list)
    features: _SparseFeatures | None = None
    # PyG's own cache, the features that it fits, and our form of it
    pinned: tuple[Any, Any, PreparedGraph] | None = None
    replayer: Replayer = field(default_factory=Replayer)
    decision: Decision | None = None
    fallback_reason: str | None = None
    edge_counts: tuple[int, ...] = ()  # of the last graphs
    tracing: Tracing = field(default_factory=Tracing)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles start afresh: all but the policy can be rebuilt."""
        return Engine, () if self.policy == Policy() else (self.policy,)

    def meets_new_graph(self, edges: int) -> bool:
        """Whether the layer seems to be fed mini-batches, going by their numbers of edges alone."""
        if edges in self.edge_counts:
            return False
        is_full, self.edge_counts = (
            len(self.edge_counts) == _KEPT_GRAPHS,
            (edges, *self.edge_counts)[:_KEPT_GRAPHS],
        )
        return is_full and self.policy.race and not (torch.is_grad_enabled() and may_hook_saved_tensors())

    def structure(
        self, key: Hashable, indices: tuple[Tensor, ...], build: Callable[..., Pattern]
    ) -> Structure:
        return find_structure(key, indices, build, [graph.structure for graph in self.graphs])

    def sparse_features(
        self, key: Hashable, indices: tuple[Tensor, ...], values: Tensor, build: Callable[..., Pattern]
    ) -> SparseMatrix:
        """The last call's matrix, and so its transpose too, if the contents are the same."""
        kept = self.features
        structure = find_structure(key, indices, build, [kept.structure] if kept else [])
        if not (kept and kept.structure is structure and same_contents(kept.values, values)):
            copy = private_copy(values)
            with as_constants():
                self.features = kept = _SparseFeatures(
                    structure, copy, SparseMatrix.from_edges(structure.pattern, copy)
                )
        return kept.matrix

    def prepare(
        self,
        structure: Structure,
        key: Hashable,
        weights: Tensor | None,
        make: Callable[[Tensor | None], dict[str, Any]],
        learned: bool = False,
    ) -> PreparedGraph:
        """The graph's operands from `make(weights)`, which depends on nothing but the structure and `key`."""
        if torch.is_grad_enabled() and (learned or (weights is not None and weights.requires_grad)):
            self._remember(PreparedGraph(structure, GraphOperands({})))
            return PreparedGraph(structure, GraphOperands(make(weights), learned=True))
        for graph in self.graphs:
            if graph.structure is structure and graph.key == key and _same(graph.weights, weights):
                if graph is not self.graphs[0]:
                    self._remember(graph)
                return graph
        copy = None if weights is None else private_copy(weights)
        with as_constants():
            operands = GraphOperands(make(copy))
        # A layer that keeps meeting new graphs is being fed mini-batches.
        calls = 1 if len(self.graphs) == _KEPT_GRAPHS else _CALLS_PER_LASTING_GRAPH
        return self._remember(PreparedGraph(structure, operands, key, copy, calls))

    def _remember(self, graph: PreparedGraph) -> PreparedGraph:
        others = [kept for kept in self.graphs if (kept.structure, kept.key) != (graph.structure, graph.key)]
        self.graphs = [graph, *others][:_KEPT_GRAPHS]
        return graph

    def run(
        self, candidates: tuple[Candidate, ...], graph: PreparedGraph, call: Call, width_out: int
    ) -> Tensor:
        trained = _trained(graph.operands.values) if graph.operands.learned else ()
        # A checkpoint runs the call again and must get the same plan, whatever graphs came between.
        may_run_again = torch.is_grad_enabled() and may_hook_saved_tensors()
        calls = _CALLS_PER_LASTING_GRAPH if may_run_again else graph.calls
        self.decision = decision = self._decide(
            candidates, graph.structure.features, call, width_out, trained, calls
        )
        return _execute(decision, graph.operands, call)

    def linear(
        self,
        x: Tensor | SparseMatrix,
        weight: Tensor,
        bias: Tensor | None,
        record: bool = False,
        addend: Tensor | None = None,
    ) -> Tensor:
        """`x @ weight + bias + addend`, by the cheapest method."""
        rows = rounded(x.pattern.shape[0] if isinstance(x, SparseMatrix) else len(x))
        call = Call({"H": x, "W": weight}, bias, unchanging=frozenset({"H", "Ht"}))
        if addend is not None:
            call.operands["Ht"] = addend
        candidates = candidates_of(expressions.linear, addend is not None)
        decision = self._decide(candidates, GraphFeatures(rows, rows, 0), call, weight.shape[1], (), 1)
        if record:
            self.decision = decision
        return _execute(decision, GraphOperands({}), call)

    def _decide(
        self,
        candidates: tuple[Candidate, ...],
        graph: GraphFeatures,
        call: Call,
        width_out: int,
        trained: tuple[str, ...],
        calls: int,
    ) -> Decision:
        x = call.operands[call.features[0]]
        stored_sparse = isinstance(x, SparseMatrix)
        on_kernels = self.policy.kernels and fits_kernels(x.values if stored_sparse else x)
        if stored_sparse:
            rows, width_in = x.pattern.shape
            density = rounded(x.pattern.entries / (rows * width_in), 2)
        else:
            width_in = x.shape[1]
            density = _rounded_density(x) if on_kernels and width_in >= _SKIP_ZEROS_FROM_WIDTH else 1.0
        is_training = torch.is_grad_enabled()
        editable = (
            frozenset(call.features) - call.unchanging if is_training and not stored_sparse else frozenset()
        )
        problem = Problem(
            graph,
            width_in,
            width_out,
            call.heads,
            frozenset(trained + _trained(call.operands) if is_training else ()),
            density,
            stored_sparse,
            on_kernels,
            torch.get_num_threads(),
            calls,
            editable,
            bool(editable) and density < 1 and keeps_nonzeros(x),
            call.widths,
            self.policy.dense_kernels,
        )
        model = (self.policy.cost_model or this_machines_model()) if on_kernels else ANALYTIC
        plans = plans_for(candidates, problem, model)
        if not self.policy.folding:
            plans = tuple(plan for plan in plans if "fold" not in plan.candidate.primitives)
        last, forced = self.decision, self.policy.composition
        if last is not None and last.plans is plans and last.problem == problem:
            return last
        selector = self.policy.selector if forced is None else lambda *_: forced
        return Decision(
            plans, plans[0] if len(plans) == 1 else select(selector, plans, problem), problem, model
        )


@taped
def _rounded_density(x: Tensor) -> float:
    density = sampled_density(x)
    return rounded(density, 2) if density < SKIP_ZEROS_BELOW_DENSITY else 1.0


def _execute(decision: Decision, operands: GraphOperands, call: Call) -> Tensor:
    plan = decision.chosen
    for name in plan.copied:  # the library allows `h += layer(h)`, as it saves the aggregate and not `h`
        x = call.operands[name]
        if isinstance(x, Tensor):
            call.operands[name] = new_floats(*x.shape).copy_(x) if fits_kernels(x) else x.clone()
    return run_steps(plan.candidate.steps, plan.methods, operands, call, decision.problem.on_kernels)


def _trained(operands: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, operand in operands.items() if operand.requires_grad)


def _same(kept: Tensor | None, given: Tensor | None) -> bool:
    return kept is given if kept is None or given is None else same_contents(kept, given)
