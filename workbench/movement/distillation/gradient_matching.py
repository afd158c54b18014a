"""Gradient matching (Zhao, Mopuri and Bilen, ICLR 2021).

Synthetic samples move until they give a network the gradients that their class does, all along its training.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import nn
from torch.nn import functional

_SAMPLE_RATE, _SAMPLE_MOMENTUM, _NETWORK_RATE = 0.1, 0.5, 0.01


@dataclass(frozen=True)
class Schedule:
    """One iteration, on a new network. The defaults are the authors' for 10 samples a class."""

    matches: int = 10  # updates of the samples
    network_steps: int = 50  # on the samples, between two updates
    real_per_class: int = 256


def conv_net(shape: Sequence[int], classes: int, width: int = 128) -> nn.Module:
    """The paper's: three times a convolution, instance norm, ReLU and mean pooling. It pads MNIST to 32."""
    (channels, *sides), layers = shape, []
    for block in range(3):
        padding = [1 + (-side % 8 + 1) // 2 for side in sides] if block == 0 else [1, 1]
        sides = [(side + 2 * pad - 2) // 2 for side, pad in zip(sides, padding, strict=True)]
        convolution = nn.Conv2d(width if block else channels, width, 3, padding=(padding[0], padding[1]))
        layers += [convolution, nn.GroupNorm(width, width), nn.ReLU(inplace=True), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * sides[0] * sides[1], classes))


def _default_network(sample: torch.Tensor, classes: int) -> nn.Module:
    if sample.dim() == 3:
        return conv_net(sample.shape, classes)
    hidden = [nn.Unflatten(0, (-1, 1)), nn.Flatten(), nn.Linear(sample.numel(), 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, classes))


def distance(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> torch.Tensor:
    """One less the cosine of two gradients, summed over the neurons of all weights."""
    pairs = zip(ours, theirs, strict=True)
    return torch.cat(
        [1 - functional.cosine_similarity(a.flatten(1), b.flatten(1), eps=1e-6) for a, b in pairs]
    ).sum()


def iterations(
    classes: Sequence[torch.Tensor],
    counts: Sequence[int],
    network: Callable[[], nn.Module],
    schedule: Schedule,
) -> Iterator[torch.Tensor]:
    """The samples, class by class: as noise, and then after each iteration, without end."""
    synthetic = torch.randn(sum(counts), *classes[0].shape[1:], dtype=classes[0].dtype, requires_grad=True)
    labels = torch.repeat_interleave(torch.tensor(counts))
    mover = torch.optim.SGD([synthetic], _SAMPLE_RATE, _SAMPLE_MOMENTUM)
    while True:
        yield synthetic.detach().clone()
        model = network().to(synthetic.dtype)
        weights = [each for each in model.parameters() if each.dim() > 1]  # biases and norms are not matched
        trainer = torch.optim.SGD(model.parameters(), _NETWORK_RATE)
        for match in range(schedule.matches):
            for _ in range(schedule.network_steps if match else 0):
                trainer.zero_grad()
                functional.cross_entropy(model(synthetic.detach()), labels).backward()
                trainer.step()
            mover.zero_grad()
            for label in labels.unique():
                real = classes[label][torch.randperm(len(classes[label]))[: schedule.real_per_class]]
                wanted, found = (
                    torch.autograd.grad(
                        functional.cross_entropy(model(batch), label.expand(len(batch))),
                        weights,
                        create_graph=batch.requires_grad,
                    )
                    for batch in (real, synthetic[labels == label])
                )
                distance(found, wanted).backward(inputs=[synthetic])
            mover.step()


def gradient_matching(
    classes: Sequence[torch.Tensor],
    counts: Sequence[int],
    steps: int,
    seed: int,
    network: Callable[[], nn.Module] | None = None,
) -> list[torch.Tensor]:
    """`steps` updates of the samples, rounded up to whole iterations of the authors' schedule.

    Their noise and rates suit standardised data, so that is what the networks see.
    """
    spread, mean = torch.std_mean(torch.cat(list(classes)), correction=0)
    classes = [(each - mean) / (spread or 1) for each in classes]
    schedule, make = Schedule(), network or (lambda: _default_network(classes[0][0], len(classes)))
    last = next(islice(iterations(classes, counts, make, schedule), -(-steps // schedule.matches), None))
    return list((last * spread + mean).split(list(counts)))
