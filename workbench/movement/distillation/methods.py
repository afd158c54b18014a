"""Ways to fill a budget. Each is `method(classes, counts, steps, seed)`, and returns each class's samples.

The caller has seeded torch's generator with `seed`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from workbench.core.errors import WorkbenchError, first_line
from workbench.core.rivals import WrongAnswerError
from workbench.movement.distillation.gradient_matching import gradient_matching

Classes = Sequence[torch.Tensor]
Method = Callable[[Classes, Sequence[int], int, int], Sequence[Any]]
_REAL_PER_CLASS = 256
# Of kernel regression, for samples of mean square 1. They were chosen on digits outside the study's test set.
_RATE, _RIDGE, _SHARPNESS = 0.04, 0.1, 10


def random_subset(classes: Classes, counts: Sequence[int], steps: int, seed: int) -> list[torch.Tensor]:
    return [real[torch.randperm(len(real))[:count]] for real, count in zip(classes, counts, strict=True)]


def herding(classes: Classes, counts: Sequence[int], steps: int, seed: int) -> list[torch.Tensor]:
    """Greedily add the sample that brings the chosen ones' mean nearest to the class's."""
    chosen = []
    for real, count in zip(classes, counts, strict=True):
        centred = real.reshape(len(real), -1).float()
        centred = centred - centred.mean(0)
        norms, total, picks = centred.square().sum(1), torch.zeros(centred.shape[1]), []
        for _step in range(count):
            picks.append(int((norms + 2 * (centred @ total)).argmin()))  # |total + x|^2, but for a constant
            total += centred[picks[-1]]
            norms[picks[-1]] = math.inf
        chosen.append(real[picks])
    return chosen


def kmeans(classes: Classes, counts: Sequence[int], steps: int, seed: int) -> list[torch.Tensor]:
    from sklearn.cluster import KMeans

    centres = []
    for real, count in zip(classes, counts, strict=True):
        if count in (0, len(real)):
            centres.append(real[:count])
            continue
        search = KMeans(count, n_init=3, random_state=int(torch.randint(2**31, ())))
        found = search.fit(real.reshape(len(real), -1).float().numpy()).cluster_centers_
        centres.append(torch.from_numpy(found).to(real.dtype).view(count, *real.shape[1:]))
    return centres


def distribution_matching(
    classes: Classes,
    counts: Sequence[int],
    steps: int,
    seed: int,
    network: Callable[[], nn.Module] | None = None,
) -> list[torch.Tensor]:
    """Lower the sum over classes of |mean f(real) - mean f(synthetic)|^2, for ever new untrained f."""
    synthetic = torch.cat(random_subset(classes, counts, steps, seed)).requires_grad_()
    velocity, width = torch.zeros_like(synthetic), synthetic[0].numel()
    # A sample's gradient is a 1 / count share of its class's, so the rate grows with the count.
    rates = (
        torch.tensor(counts).repeat_interleave(torch.tensor(counts)).view(-1, *[1] * (synthetic.dim() - 1))
    )
    for _ in range(steps):
        embed = (network() if network else _random_layer(width)).to(synthetic.dtype).requires_grad_(False)
        with torch.no_grad():
            batches = [
                real if len(real) <= _REAL_PER_CLASS else real[torch.randperm(len(real))[:_REAL_PER_CLASS]]
                for real in classes
            ]
            wanted = [embed(batch).mean(0) for batch in batches]
        features = embed(synthetic).split(list(counts))
        loss = sum(
            (own.mean(0) - mean).square().sum()
            for own, mean in zip(features, wanted, strict=True)
            if len(own)
        )
        (gradient,) = torch.autograd.grad(loss, synthetic)  # type: ignore[arg-type]
        with torch.no_grad():
            synthetic -= rates * velocity.mul_(0.5).add_(gradient)
    return list(synthetic.detach().split(list(counts)))


def _random_layer(width: int) -> nn.Module:
    """Scaled so that a step at rate 1 is stable at any width."""
    features = min(128, 4 * width)
    layer = nn.Linear(width, features, bias=False)
    nn.init.normal_(layer.weight, std=1 / (math.sqrt(width) + math.sqrt(features)))
    return nn.Sequential(_Rows(), layer, nn.ReLU())


class _Rows(nn.Module):
    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        return samples.reshape(len(samples), -1)


def kernel_regression(classes: Classes, counts: Sequence[int], steps: int, seed: int) -> list[torch.Tensor]:
    """Move k-means centres so that an infinitely wide ReLU layer, fitted to them alone, labels the real data.

    The idea is that of kernel inducing points (Nguyen, Chen and Lee, 2021). Ridge regression has a closed
    form, so the fit itself can be differentiated.
    """
    start, real = torch.cat(kmeans(classes, counts, steps, seed)), torch.cat(list(classes))
    real = real.reshape(len(real), -1).float()
    scale = real.square().mean().sqrt().clamp_min(1e-12)
    points = (start.reshape(len(start), -1).float() / scale).requires_grad_()
    labels = torch.repeat_interleave(torch.tensor([len(one) for one in classes]))
    codes = functional.one_hot(torch.repeat_interleave(torch.tensor(counts)), len(classes)) - 1 / len(classes)
    optimizer = torch.optim.Adam([points], lr=_RATE)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / steps)
        batch = torch.randint(len(real), (512,))
        gram = _relu_kernel(points, points)
        ridge = _RIDGE * gram.diagonal().mean().detach() * torch.eye(len(points))
        scores = _relu_kernel(real[batch] / scale, points) @ torch.linalg.solve(gram + ridge, codes)
        optimizer.zero_grad()
        functional.cross_entropy(_SHARPNESS * scores, labels[batch]).backward()
        optimizer.step()
    return list((points.detach() * scale).to(start.dtype).view_as(start).split(list(counts)))


def _relu_kernel(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The arc-cosine kernel: the mean product of two inputs' activations under a random ReLU neuron."""
    norms = torch.outer(left.norm(dim=1), right.norm(dim=1)).clamp_min(1e-12)
    cosine = (left @ right.T / norms).clamp(-1 + 1e-5, 1 - 1e-5)
    angle = cosine.acos()
    return norms * (angle.sin() + (math.pi - angle) * cosine) / left.shape[1]


METHODS: dict[str, Method] = {
    "random": random_subset,
    "herding": herding,
    "kmeans": kmeans,
    "matching": distribution_matching,
    "kernel": kernel_regression,
}
EVERY_METHOD = METHODS | {"gradient": gradient_matching}  # too slow to stand in the tables of the others
SELECTING = ("random", "herding")  # the others make new samples


def samples_by(
    name: str, method: Method, classes: Classes, counts: Sequence[int], steps: int, seed: int
) -> tuple[torch.Tensor, float]:
    """A method's samples, checked to fit the budget in shape and type; and the seconds that it took."""
    given = tuple(real.clone() for real in classes)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            began = perf_counter()
            answer = method(given, tuple(counts), steps, seed)
            answer = list(answer) if isinstance(answer, Iterable) else []
            seconds = perf_counter() - began
    except (Exception, SystemExit) as error:
        raise WorkbenchError(
            f"{name} failed on these samples, with {type(error).__name__}: {first_line(error)}"
        ) from error
    if not all(map(torch.equal, given, classes)):
        raise WrongAnswerError(f"{name} changed the samples that it was given; change a clone() of them.")
    try:
        found = [torch.as_tensor(one).detach().to_dense().cpu() for one in answer]
    except (TypeError, ValueError, RuntimeError):
        found = []
    shape, dtype = classes[0].shape[1:], classes[0].dtype
    if [one.shape for one in found] != [(count, *shape) for count in counts]:
        raise WrongAnswerError(
            f"{name} must return a tensor for each class, with {list(counts)!r:.60} samples of shape "
            f"{tuple(shape)}."
        )
    if not all(torch.can_cast(one.dtype, dtype) for one in found):
        raise WrongAnswerError(f"{name} returned samples that {dtype} cannot hold.")
    small = torch.cat([one.to(dtype) for one in found])
    if not small.isfinite().all():
        raise WrongAnswerError(f"{name} diverged. Scale the inputs, or the network's outputs, to about 1.")
    return small, seconds
