"""`distill`, and the training set that it returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.core.checks import listed, number, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import name_of
from workbench.models.copies import private_copy
from workbench.movement.distillation import budgets, methods, reference, replicas, training
from workbench.movement.distillation.budgets import RankProfile
from workbench.movement.distillation.training import Shard, Trained
from workbench.movement.samples import Loss, as_pair, default_loss
from workbench.ranks.pool import Ranks, borrowed, rank_count

_REPLICAS: dict[str, Any] = {
    **dict.fromkeys(replicas.SYNCS, replicas.train_replica),
    "ddp": partial(reference.train_ddp, True),
    "ddp-unweighted": partial(reference.train_ddp, False),
}
_MOST_KERNEL_POINTS = 2000  # each step solves a system of this size


@dataclass(frozen=True)
class Distilled:
    """A small training set: `inputs` and `labels`, and in `rank_of` the rank that gets each sample."""

    inputs: torch.Tensor = field(repr=False)
    labels: torch.Tensor = field(repr=False)
    rank_of: torch.Tensor = field(repr=False)
    method: str
    seconds: float  # that the method took, on the host
    budgets: pd.DataFrame
    ranks: int | Ranks = field(repr=False)

    @property
    def shards(self) -> list[Shard]:
        """The inputs and labels of each rank."""
        return [
            (self.inputs[self.rank_of == rank], self.labels[self.rank_of == rank])
            for rank in range(len(self.budgets))
        ]

    def train(
        self,
        model: nn.Module,
        steps: int = 300,
        *,
        batch_size: int = 128,
        optimizer: replicas.MakeOptimizer = replicas.default_optimizer,
        loss_fn: Loss = default_loss,
        sync: str = "all-reduce",
        snapshots: Iterable[int] = (),
        seed: int = 0,
    ) -> Trained:
        """Train a copy of `model` on the ranks, each on its own shard.

        Args:
            batch_size: over all ranks.
            optimizer: makes one from parameters; by default SGD at 0.05 with momentum 0.9.
            loss_fn: the mean loss of an output and its labels; by default cross-entropy.
            sync: "all-reduce" of gradients; or rank 0 gathers them and sends weights, whole ("broadcast") or
                as ScaleDNN does ("packed"); or torch's own "ddp", with our weights for unequal ranks, or
                "ddp-unweighted".
            snapshots: steps after which to keep the weights.

        Returns:
            The trained `model`, the `losses` and `snapshots` by step, `seconds`, and `traffic`: the
            `predicted_bytes` and `sent_bytes` of the "input" and the "gradient".
        """
        one_of("sync", sync, _REPLICAS)
        if not (callable(optimizer) and callable(loss_fn)):
            raise WorkbenchError(
                "optimizer and loss_fn must be functions, such as lambda p: torch.optim.Adam(p)."
            )
        steps, sizes = whole_number("steps", steps, 1, 10**9), self.budgets.samples.tolist()
        if not (sync in replicas.SYNCS or all(sizes)):
            raise WorkbenchError(
                f"DistributedDataParallel needs samples on every rank, and they have {sizes}."
            )
        job = replicas.Job(
            name=training.new_name(),
            model=private_copy(model).cpu(),
            optimizer=optimizer,
            loss_fn=loss_fn,
            steps=steps,
            sync=sync,
            sizes=sizes,
            batch_sizes=training.batch_sizes(sizes, whole_number("batch_size", batch_size, 1, 10**9)),
            seed=whole_number("seed", seed, 0, 2**62),
            snapshots=frozenset(
                {
                    steps,
                    *(whole_number("A snapshot", step, 1, steps) for step in listed("snapshots", snapshots)),
                }
            ),
        )
        training.check_trainable(job)
        # torch's optimisers import its compiler, which takes seconds.
        with borrowed(self.ranks, preload=["torch._dynamo"]) as pool:
            return pool.lead(lambda: training.train(pool, self.shards, job, _REPLICAS[sync]))


def distill(
    inputs: Any,
    labels: Any,
    ranks: int | Ranks | None = None,
    *,
    per_class: int | None = None,
    time_budget_s: float | None = None,
    method: str | methods.Method = "kernel",
    model: nn.Module | None = None,
    profiles: Sequence[RankProfile] | None = None,
    steps: int = 400,
    network: Callable[[], nn.Module] | None = None,
    seed: int = 0,
) -> Distilled:
    """Shrink a labelled set, and share it out by each rank's link, speed and memory.

    For samples of s bytes and a time T, a rank's budget is min(memory / s, T / (s / bandwidth + compute)).

    Args:
        inputs, labels: samples along the first dimension, and a class number for each.
        ranks: how many (by default 2, or as many as torchrun started), or a `Ranks` to share.
        per_class: the samples to keep of each class, over all ranks; by default 10.
        time_budget_s: instead, as many as each rank can receive and train on once in this time.
        method: "random", "herding", "kmeans", "matching" (of distributions), "kernel" (ridge regression),
            or "gradient" (gradient matching, which is far slower).
            Or your own `method(classes, counts, steps, seed)`. It gets a tensor of samples for each class, in
            the order of the labels, and returns a tensor of `counts[i]` samples for each.
        model: the one whose speed on each rank is measured.
        profiles: a `RankProfile` for each rank, if they are not to be measured.
        steps: of optimisation, for "matching", "kernel", "gradient" or your own method.
        network: makes the untrained networks whose outputs "matching" compares; by default one ReLU layer.
            For "gradient" they score the classes; by default a ConvNet for images, and else an MLP.
        seed: for the method's random choices.

    Returns:
        The small set: `inputs`, `labels`, `rank_of` (each sample's rank), `shards` (by rank), the `seconds`
        that the method took, and `train(model, steps)`, which trains a copy of a model on the ranks. Its
        `budgets` has a row for each rank: the profile, its `samples`, the `predicted_ms` to receive and train
        on them once, and the `limit` that it met ("time" or "memory").

    Example:
        >>> import torch
        >>> from workbench.movement import distill
        >>> labels = torch.arange(200) % 2
        >>> inputs = torch.randn(200, 4) + 3 * labels[:, None]
        >>> small = distill(inputs, labels, ranks=2, per_class=4, method="herding")
        >>> small.inputs.shape, small.labels.tolist()
        (torch.Size([8, 4]), [0, 0, 0, 0, 1, 1, 1, 1])
    """
    x, y = as_pair(inputs, labels)
    y = y.long() if torch.equal(y, y.long()) else y  # as np.loadtxt gives them
    if y.is_floating_point() or y.dim() != 1 or y.min() < 0:
        raise WorkbenchError("The labels must be one class number, 0 or more, for each sample.")
    shrink = (
        method if callable(method) else methods.EVERY_METHOD[one_of("method", method, methods.EVERY_METHOD)]
    )
    if not (x.is_floating_point() or callable(method) or method in methods.SELECTING):
        raise WorkbenchError(
            f"{method} makes new samples, which {x.dtype} cannot hold. Use floats, or herding."
        )
    if isinstance(network, nn.Module) or not (network is None or callable(network)):
        raise WorkbenchError("network must be a function that makes a new, untrained module.")
    if per_class is not None and time_budget_s is not None:
        raise WorkbenchError("Give per_class or time_budget_s, not both.")
    if method in ("matching", "gradient"):
        shrink = partial(shrink, network=network)  # type: ignore[call-arg]
    profiles = None if profiles is None else listed("profiles", profiles)
    count = len(profiles) if profiles and ranks is None else rank_count(ranks)
    if profiles is not None and [type(one) for one in profiles] != [RankProfile] * count:
        raise WorkbenchError(f"profiles must be a RankProfile for each of the {count} ranks.")
    per_class = whole_number("per_class", 10 if per_class is None else per_class, 1, 10**9)
    time_s = None if time_budget_s is None else number("time_budget_s", time_budget_s, 1e-12, 1e9)
    steps, seed = whole_number("steps", steps, 1, 10**9), whole_number("seed", seed, 0, 2**62)
    timed = None if model is None else private_copy(model).cpu()

    with borrowed(ranks if isinstance(ranks, Ranks) else count) as pool:

        def work() -> Distilled:
            known = profiles or budgets.measure(pool, timed, x)
            return _distilled(x, y, known, per_class, time_s, name_of(method), shrink, steps, seed)

        result = work() if pool.is_local else pool.lead(work)
    return replace(result, ranks=ranks) if isinstance(ranks, Ranks) else result


def _distilled(
    x: torch.Tensor,
    y: torch.Tensor,
    profiles: Sequence[RankProfile],
    per_class: int,
    time_s: float | None,
    name: str,
    method: methods.Method,
    steps: int,
    seed: int,
) -> Distilled:
    names, available = (one.tolist() for one in y.unique(return_counts=True))
    sample_bytes = x[0].nbytes + y[0].nbytes
    if time_s is None:
        counts = [min(per_class, count) for count in available]
    else:
        total = sum(budgets.within_time(profiles, sample_bytes, time_s))
        if total < len(names):
            raise WorkbenchError(
                f"In {time_s:g} s the ranks take {total} samples, and there are {len(names)} classes."
            )
        counts = budgets.over_classes(total, available)
    shares = budgets.sharing(profiles, sample_bytes, sum(counts))
    classes = x[y.argsort(stable=True)].split(available)
    is_all = counts == available
    if method is methods.kernel_regression and sum(counts) > _MOST_KERNEL_POINTS and not is_all:
        raise WorkbenchError(
            f"kernel makes at most {_MOST_KERNEL_POINTS:,} samples, not {sum(counts):,}; kmeans makes more."
        )
    small, seconds = (
        (torch.cat(classes), 0.0)
        if is_all
        else methods.samples_by(name, method, classes, counts, steps, seed)
    )
    table = pd.DataFrame(map(asdict, profiles)).rename_axis("rank")
    table["samples"] = shares
    table["predicted_ms"] = [
        1e3 * share * one.sample_s(sample_bytes) for share, one in zip(shares, profiles, strict=True)
    ]
    table["limit"] = [
        "memory" if share == one.capacity(sample_bytes) else "time"
        for share, one in zip(shares, profiles, strict=True)
    ]
    small_labels = torch.tensor(names).repeat_interleave(torch.tensor(counts))
    return Distilled(small, small_labels, budgets.deal(shares), name, seconds, table, len(profiles))
