"""Choosing a composition for a graph and widths: the online half of SENSEi."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from workbench.core.checks import one_of
from workbench.core.errors import WorkbenchError
from workbench.gnn.compositions import Candidate
from workbench.gnn.cost_model import CostModel, Work
from workbench.gnn.graph_features import GraphFeatures
from workbench.gnn.ir import SCORE_WIDTH
from workbench.gnn.kernels.dense import MOST_WEIGHT_ELEMENTS
from workbench.gnn.steps import Step
from workbench.gnn.trees import Node

_GRAPH_ONLY_PRIMITIVE = {"sddmm": "entry scaling", "merge": "sort"}
SKIP_ZEROS_BELOW_DENSITY = 0.4


class Problem(NamedTuple):
    """All that the choice depends on."""

    graph: GraphFeatures
    width_in: int
    width_out: int
    heads: int
    trained: frozenset[str]  # the operands that need a gradient
    density: float  # of the input features
    stored_sparse: bool
    on_kernels: bool
    threads: int
    calls_per_graph: int  # work on the graph alone is spread over this many calls
    editable: frozenset[str] = frozenset()  # features that the caller may edit before the backward pass
    keeps_nonzeros: bool = False  # then a GEMM that skips zeros does not read its features again
    widths: tuple[tuple[str, int], ...] = ()  # by name, in an expression of the user's
    dense_kernels: bool = True


def typical_problem(graph: GraphFeatures, width_in: int, width_out: int, **others: Any) -> Problem:
    """One head and dense features, in inference on the kernels and a lasting graph, but for `others`."""
    usual = Problem(
        graph,
        width_in,
        width_out,
        heads=1,
        trained=frozenset(),
        density=1.0,
        stored_sparse=False,
        on_kernels=True,
        threads=torch.get_num_threads(),
        calls_per_graph=100,
    )
    return usual._replace(**others)


@dataclass(frozen=True)
class Plan:
    candidate: Candidate
    methods: tuple[str, ...]
    predicted_ms: float
    copied: frozenset[str]  # the editable features that its backward pass reads


# From the predicted time of each candidate by name, the cheapest first, to the name of the one to run.
Selector = Callable[[dict[str, float], Problem], str]


def cheapest(predicted_ms: dict[str, float], _problem: Problem) -> str:
    """SENSEi's selector."""
    return next(iter(predicted_ms))


def checked_selector(selector: Selector | None) -> Selector:
    if not (selector is None or callable(selector)):
        raise WorkbenchError(
            f"selector must be a function of predicted_ms and problem, not {selector!r:.60}."
        )
    return cheapest if selector is None else selector


def select(selector: Selector, plans: tuple[Plan, ...], problem: Problem) -> Plan:
    """Of candidates that share a name, the selector is offered the cheapest."""
    by_name: dict[str, Plan] = {}
    for plan in plans:
        by_name.setdefault(plan.candidate.name, plan)
    if len(by_name) == 1:
        return plans[0]
    name = selector({name: plan.predicted_ms for name, plan in by_name.items()}, problem)
    return by_name[one_of("candidate", name, by_name)]


@lru_cache(maxsize=4096)
def plans_for(candidates: tuple[Candidate, ...], problem: Problem, model: CostModel) -> tuple[Plan, ...]:
    """Every candidate with its predicted time, the cheapest first."""
    plans = (_Costing(candidate, problem, model).plan() for candidate in candidates)
    return tuple(sorted(plans, key=lambda plan: plan.predicted_ms))


@lru_cache(maxsize=16_384)
def _predict_ms(model: CostModel, work: Work, threads: int) -> float:
    return model.predict_ms(work, threads)


def forget_plans() -> None:
    """So that the next selection is made from nothing, as when its cost is measured."""
    plans_for.cache_clear()
    _predict_ms.cache_clear()


class _Costing:
    """Lists the primitives that a candidate runs, forward and backward, and adds up their times."""

    def __init__(self, candidate: Candidate, problem: Problem, model: CostModel) -> None:
        self.candidate, self.problem, self.model = candidate, problem, model
        self.widths = {
            "in": problem.width_in,
            "out": problem.width_out,
            SCORE_WIDTH: 2,
            **dict(problem.widths),
        }

    def plan(self) -> Plan:
        methods, total_ms, copied = [], 0.0, set()
        for step in self.candidate.steps:
            step_ms, method = min(
                (self._ms(self._step(step, method)), method) for method in self._methods(step)
            )
            methods.append(method)
            total_ms += step_ms
            copied |= {step.x.text} if self._needs_copy(step, method) else set()
        total_ms += (
            self._ms(self._gradient_sums()) + self._ms(self._graph_only()) / self.problem.calls_per_graph
        )
        return Plan(self.candidate, tuple(methods), total_ms, frozenset(copied))

    def _needs_copy(self, step: Step, method: str) -> bool:
        if step.x.text not in self.problem.editable or (
            method == "skip zeros" and self.problem.keeps_nonzeros
        ):
            return False
        return any(map(self._trained, (step.operand, step.left, step.right, step.own)))

    def _ms(self, works: Iterator[Work]) -> float:
        return sum(_predict_ms(self.model, work, self.problem.threads) for work in works)

    def _trained(self, node: Node | None) -> bool:
        return node is not None and any(inner.text in self.problem.trained for inner in node.walk())

    def _rows(self, node: Node) -> float:
        return self.problem.graph.targets if node.on_targets else self.problem.graph.sources

    def _heads(self, node: Node) -> int:
        return self.problem.heads if node.per_head else 1

    def _pass_over(self, node: Node) -> Work:
        return Work("elementwise", self._rows(node), self._heads(node) * self.widths[node.width])

    def _methods(self, step: Step) -> list[str]:
        if step.op != "gemm":
            return [""]
        methods = ["blas"]
        if self.problem.on_kernels and self.problem.dense_kernels:
            size = self.widths[step.x.width] * self.widths[step.result.width] * self._heads(step.result)
            methods += ["tiled"] * (size <= MOST_WEIGHT_ELEMENTS)
            methods += ["skip zeros"] * (
                step.x.op == "leaf" and self.problem.density < SKIP_ZEROS_BELOW_DENSITY
            )
        return methods

    def _step(self, step: Step, method: str) -> Iterator[Work]:
        is_sparse_input = self.problem.stored_sparse and step.x.op == "leaf"
        if self._needs_copy(step, method):
            yield self._pass_over(step.x)
        if step.op == "gemm":
            yield from self._sparse_gemm(step) if is_sparse_input else self._gemm(step, method)
        else:
            if is_sparse_input:
                yield self._pass_over(step.x)
            yield from {"spmm": self._spmm, "attend": self._attend}.get(step.op, self._elementwise)(step)
        if step.op in ("spmm", "gemm"):
            yield from self._unfused(step, fuses=self.problem.on_kernels and method != "blas")

    def _unfused(self, step: Step, fuses: bool) -> Iterator[Work]:
        """The passes for scalings and sums that a product cannot do on the way."""
        for scaling, node in ((step.left, step.result), (step.right, step.x), (step.own, step.x)):
            if scaling is not None and (not fuses or self._trained(scaling)):
                yield from [self._pass_over(node)] * (1 + self._trained(step.result) + self._trained(scaling))
        if not fuses:
            yield from [self._pass_over(step.result)] * ((step.addend is not None) + (step.own is not None))

    def _elementwise(self, step: Step) -> Iterator[Work]:
        yield from [self._pass_over(step.result)] * (2 if self._trained(step.x) and step.op != "add" else 1)

    def _gemm(self, step: Step, method: str) -> Iterator[Work]:
        assert step.operand is not None
        rows, groups = self._rows(step.x), self._heads(step.x)
        depth, width = (
            self.widths[step.x.width],
            self.widths[step.result.width] * self._heads(step.result) // groups,
        )
        density = self.problem.density if method == "skip zeros" else 1.0
        yield Work(method, rows, width, depth, groups, density=density)
        if self._trained(step.operand):
            yield Work(f"{method} gradient", rows, width, depth, groups, density=density)
        if self._trained(step.x):
            yield Work("blas" if method == "blas" else "tiled", rows, depth, width, groups)
        if step.operand.op == "fold":
            inner, outer = (self.widths[node.width] for node in step.operand.args)
            fold = Work("blas", depth, outer, inner, self._heads(step.operand))
            yield from [fold] * (3 if self._trained(step.operand) else 1)

    def _sparse_gemm(self, step: Step) -> Iterator[Work]:
        rows, depth = self._rows(step.x), self.widths[step.x.width]
        width = self.widths[step.result.width] * self._heads(step.result)
        features = GraphFeatures(rows, depth, rows * depth * self.problem.density)
        yield from [Work("spmm", rows, width, graph=features, weighted=True)] * (
            1 + self._trained(step.operand)
        )

    def _spmm(self, step: Step) -> Iterator[Work]:
        assert step.operand is not None
        graph, fuses = self.problem.graph, self.problem.on_kernels
        if step.operand.op == "merge":
            graph = graph._replace(entries=graph.entries + graph.targets)
        width, weighted = self.widths[step.x.width], step.operand.weighted
        work = Work("spmm", graph.targets, width, graph=graph, weighted=weighted)
        yield work._replace(gathers_scale=fuses and step.right is not None)
        if self._trained(step.x):
            yield work._replace(rows=graph.sources, gathers_scale=fuses and step.left is not None)
        if self._trained(step.operand):
            yield Work("entry dots", graph.targets, width, graph=graph)

    def _attend(self, step: Step) -> Iterator[Work]:
        graph, width, heads = self.problem.graph, self.widths[step.x.width], self._heads(step.result)
        yield Work("attention", graph.targets, width, heads=heads, graph=graph)
        if self._trained(step.result):
            yield Work("attention gradient", graph.targets, width, heads=heads, graph=graph)
        if self._trained(step.x):
            yield from [Work("spmm", graph.sources, width, graph=graph, weighted=True)] * heads

    def _gradient_sums(self) -> Iterator[Work]:
        """Autograd adds up the gradients of whatever several steps read."""
        readers = Counter(
            node for step in self.candidate.steps for node in step.inputs if self._trained(node)
        )
        for node, count in readers.items():
            yield from [self._pass_over(node)] * (count - 1)

    def _graph_only(self) -> Iterator[Work]:
        for node in self.candidate.tree.walk():
            if node.op in _GRAPH_ONLY_PRIMITIVE:
                work = Work(
                    _GRAPH_ONLY_PRIMITIVE[node.op], self.problem.graph.targets, 1, graph=self.problem.graph
                )
                # Learned values go through torch's gathers, forward and backward.
                yield from [work] * (10 if self._trained(node) else 1)
