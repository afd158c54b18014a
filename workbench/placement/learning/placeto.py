"""Placeto (Addanki et al., arXiv 1906.08879): improve a placement one node a step."""

import numpy as np
import torch
from scipy import signal
from torch import Tensor, nn

from workbench.core.checks import number
from workbench.core.errors import WorkbenchError
from workbench.placement import graphs
from workbench.placement.learning import features
from workbench.placement.learning.coarsening import Coarse, coarsen
from workbench.placement.learning.networks import FORBIDDEN, floats, mlp, training
from workbench.placement.search.scoring import Scorer
from workbench.placement.search.simple import SAMPLES
from workbench.placement.task import Found, Task

_HIDDEN = 16
_ROUNDS = 2  # of message passing, in each direction
_EPISODES = 8  # side by side
_STEPS_PER_UPDATE = 16
_MOST_NODES = 4000  # its matrices are dense


class PlacetoPolicy(nn.Module):
    """Messages go down and up the graph. The node then sees its ancestors, descendants and the rest."""

    def __init__(self, coarse: Coarse, fixed_NF: Tensor) -> None:
        super().__init__()
        self.devices = coarse.cost_ms.shape[1]
        self.fixed_NF = fixed_NF
        children_NN = floats(graphs.adjacency(coarse.count, coarse.edges).toarray())
        self.neighbours_2NN = torch.stack([children_NN.T, children_NN])
        above = graphs.ancestors(coarse.count, coarse.edges)
        itself = np.eye(coarse.count, dtype=bool)
        sets = np.stack([itself, above, above.T, ~(itself | above | above.T)], axis=1)
        self.pools_N4N = floats(sets) / floats(sets.sum(axis=2, keepdims=True)).clamp(min=1)
        self.embed_fixed = nn.Linear(fixed_NF.shape[1], _HIDDEN)
        self.embed_device = nn.Embedding(self.devices, _HIDDEN)
        self.embed_turn = nn.Embedding(3, _HIDDEN)  # visited, current or still to come
        self.updates = nn.ModuleList(nn.Linear(_HIDDEN, _HIDDEN) for _ in range(2))
        self.head = mlp(8 * _HIDDEN, 4 * _HIDDEN, self.devices)

    def forward(self, device_NB: Tensor, node: int) -> Tensor:
        """Logits (episodes by devices) for moving `node`."""
        count, episodes = device_NB.shape
        turn_N = (torch.arange(count) - node).sign() + 1
        x_NBH = (self.embed_fixed(self.fixed_NF) + self.embed_turn(turn_N))[:, None] + self.embed_device(
            device_NB
        )
        pooled = []
        for neighbours_NN, update in zip(self.neighbours_2NN, self.updates, strict=True):
            z_NBH = x_NBH
            for _ in range(_ROUNDS):
                z_NBH = x_NBH + update((neighbours_NN @ z_NBH.flatten(1)).view_as(x_NBH)).relu()
            pooled.append((self.pools_N4N[node] @ z_NBH.flatten(1)).view(4, episodes, _HIDDEN))
        return self.head(torch.cat(pooled).transpose(0, 1).flatten(1))


def placeto(
    task: Task,
    *,
    learning_rate: float = 0.003,
    entropy: float = 0.01,
    discount: float = 0.5,
    chains: bool = True,
) -> Found:
    """An episode visits each node of a random placement once. A step's reward is the time that it saves.

    Every step scores a placement, and so counts as a sample.
    """
    problem, scorer = task.problem, Scorer(task, SAMPLES)
    learning_rate, entropy = number("learning_rate", learning_rate), number("entropy", entropy)
    discount, coarse = min(number("discount", discount), 1), coarsen(problem, chains)
    if coarse.count > _MOST_NODES:
        raise WorkbenchError(
            f"Placeto takes up to {_MOST_NODES:,} merged nodes, and this has {coarse.count:,}."
        )
    structure = features.of_structure(coarse, features.PAPER_FEATURES, sorted(set(problem.types)))
    with training(task.seed):
        policy = PlacetoPolicy(coarse, floats(np.hstack([structure, features.of_costs(coarse)])))
        optimizer = torch.optim.Adam(policy.parameters(), learning_rate, fused=True)
        allowed_ND = floats(np.isfinite(coarse.cost_ms))

        def score(device_NB: Tensor) -> np.ndarray:
            return np.log(scorer(device_NB.T.numpy()[:, coarse.node_of]).for_learning())

        # Each episode should reach the last node, and the baseline needs two of them.
        while episodes := scorer.batch(min(_EPISODES, max(2, scorer.budget // (coarse.count + 1)))):
            device_NB = torch.multinomial(allowed_ND, episodes, replacement=True)
            times, log_ps, choices = [score(device_NB)], [], []
            for node in range(coarse.count):
                if scorer.batch(episodes) < episodes:
                    break
                log_ps.append(
                    (policy(device_NB, node) + FORBIDDEN * (1 - allowed_ND[node])).log_softmax(dim=1)
                )
                choices.append(torch.multinomial(log_ps[-1].detach().exp(), 1))
                device_NB = device_NB.clone()
                device_NB[node] = choices[-1][:, 0]
                times.append(score(device_NB))
                if len(log_ps) == _STEPS_PER_UPDATE or node == coarse.count - 1:
                    returns = signal.lfilter([1], [1, -discount], -np.diff(times, axis=0)[::-1], axis=0)[::-1]
                    advantages = returns - returns.mean(axis=1, keepdims=True)
                    log_p_TBD = torch.stack(log_ps)
                    chosen_TB = log_p_TBD.gather(2, torch.stack(choices))[:, :, 0]
                    bonus = -entropy * (1 - scorer.progress) * (log_p_TBD.exp() * log_p_TBD).sum()
                    optimizer.zero_grad()
                    (-(floats(advantages / (advantages.std() + 1e-9)) * chosen_TB).sum() - bonus).backward()
                    nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
                    optimizer.step()
                    times, log_ps, choices = times[-1:], [], []
    return scorer.found()
