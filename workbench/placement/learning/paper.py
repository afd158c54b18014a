"""HSDAG as its paper describes it (Duan et al., arXiv 2405.14185)."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.utils import scatter

from workbench.core.checks import number, whole_number
from workbench.placement import graphs
from workbench.placement.learning import features as node_features
from workbench.placement.learning.coarsening import coarsen
from workbench.placement.learning.networks import FORBIDDEN, Encoder, Graph, floats, mlp, training
from workbench.placement.learning.parsing import parse
from workbench.placement.search.scoring import Scorer
from workbench.placement.task import Found, Task

_HIDDEN = 128
_DROPOUT = 0.2
_STEPS = 20  # an episode
_REPLAYED_NODES = 2000
_SAMPLES = 100 * _STEPS
_DISCOUNT = 0.95  # the released code's; the paper's was not found


class PaperPolicy(nn.Module):
    def __init__(self, inputs: int, devices: int) -> None:
        super().__init__()
        self.encoder = Encoder(inputs, _HIDDEN, _DROPOUT)
        self.member = mlp(_HIDDEN, _HIDDEN, _HIDDEN)
        self.group = mlp(_HIDDEN, _HIDDEN, _HIDDEN)
        self.head = mlp(_HIDDEN, _HIDDEN, devices, _DROPOUT)

    def forward(
        self, x_NF: Tensor, graph: Graph, state_NH: Tensor, allowed_ND: Tensor, group_N: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each node's group, and each group's vector and log-probabilities. Given groups are kept."""
        z_NH, logits_E = self.encoder(x_NF, graph, state_NH)
        if group_N is None:
            group_N = torch.from_numpy(parse(len(z_NH), graph.edges.T.numpy(), logits_E.detach().numpy()))
        count, (parents, children) = int(group_N.max()) + 1, group_N[graph.edges]
        # Mean inner score times inner edge count: the only way by which gradient reaches the edge scorer.
        inner_G = scatter(logits_E.sigmoid() * (parents == children), parents, dim_size=count)
        alone_G = torch.bincount(group_N) == 1
        vectors_GH = (
            self.group(scatter(self.member(z_NH), group_N, dim_size=count)) * (inner_G + alone_G)[:, None]
        )
        allowed_GD = scatter(allowed_ND, group_N, dim_size=count, reduce="min")
        return group_N, vectors_GH, (self.head(vectors_GH) + FORBIDDEN * (1 - allowed_GD)).log_softmax(dim=1)


class _Step(NamedTuple):
    state_NH: Tensor
    group_N: Tensor
    choice_G: Tensor
    discounted_reward: float


def hsdag_paper(
    task: Task,
    *,
    features: Collection[str] = node_features.PAPER_FEATURES,
    learning_rate: float = 1e-4,
    updates: int = 4,
) -> Found:
    """REINFORCE on 1 / latency with no baseline; the answer is the best placement ever sampled.

    Args:
        updates: Adam steps on each episode. The released code takes 1, at a rate of 1e-3.
    """
    problem, features = task.problem, node_features.checked(features)
    learning_rate, updates = number("learning_rate", learning_rate), whole_number("updates", updates, 1)
    coarse, scorer = coarsen(problem, chains=True), Scorer(task, _SAMPLES)
    x = node_features.of_structure(coarse, features, sorted(set(problem.types)))
    x = np.hstack([x, node_features.of_costs(coarse)]) if "cost" in features else x
    with training(task.seed):
        x_NF, allowed_ND = floats(x), floats(np.isfinite(coarse.cost_ms))
        policy, graph = PaperPolicy(x.shape[1], len(problem.devices)), Graph.of(coarse.count, coarse.edges)
        optimizer = torch.optim.Adam(policy.parameters(), learning_rate, fused=True)
        # An episode is replayed a few steps at a time, as one graph of so many copies, which the cache holds.
        at_once = max(n for n in (1, 2, 4, 5, 10, _STEPS) if n == 1 or n * coarse.count <= _REPLAYED_NODES)
        copies = Graph.of(
            at_once * coarse.count, graphs.side_by_side([(coarse.count, coarse.edges)] * at_once)
        )
        replayed = x_NF.repeat(at_once, 1), copies, allowed_ND.repeat(at_once, 1)
        steps: list[_Step] = []
        state_NH = torch.zeros(coarse.count, _HIDDEN)
        while scorer.batch(1):
            with torch.no_grad():
                group_N, vectors_GH, log_p_GD = policy(x_NF, graph, state_NH, allowed_ND)
            choice_G = torch.multinomial(log_p_GD.exp(), 1)[:, 0]
            latency_s = scorer(choice_G[group_N].numpy()[None, coarse.node_of]).cost_ms[0] / 1e3
            steps.append(_Step(state_NH, group_N, choice_G, _DISCOUNT ** len(steps) / max(latency_s, 1e-9)))
            state_NH = (state_NH + vectors_GH[group_N]).clamp(-1e4, 1e4)
            if len(steps) == _STEPS and scorer.batch(1):
                for _ in range(updates):
                    optimizer.zero_grad()
                    for first in range(0, _STEPS, at_once):
                        _loss(policy, steps[first : first + at_once], *replayed).backward()
                    optimizer.step()
                steps, state_NH = [], torch.zeros_like(state_NH)
    return scorer.found()


def _loss(policy: PaperPolicy, steps: list[_Step], x_NF: Tensor, copies: Graph, allowed_ND: Tensor) -> Tensor:
    """-sum_i gamma^i r_i log p(placement_i)."""
    counts = torch.tensor([len(step.choice_G) for step in steps])
    group_N = torch.cat(
        [step.group_N + first for step, first in zip(steps, counts.cumsum(0) - counts, strict=True)]
    )
    log_p_GD = policy(x_NF, copies, torch.cat([step.state_NH for step in steps]), allowed_ND, group_N)[2]
    weights = torch.tensor([step.discounted_reward for step in steps], dtype=torch.float32)
    chosen_G = log_p_GD.gather(1, torch.cat([step.choice_G for step in steps])[:, None])[:, 0]
    return -(weights.repeat_interleave(counts) * chosen_G).sum()
