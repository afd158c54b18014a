"""The gradient-matching paper's experiment, on a shorter schedule. It times nothing, so it is cached."""

import math
from dataclasses import dataclass
from functools import partial
from math import isqrt

import pandas as pd
import torch
from torch.nn import functional

from workbench.core.progress import progress
from workbench.core.stages import cached_table
from workbench.movement.distillation.gradient_matching import Schedule, conv_net, iterations
from workbench.movement.study.digits import Digits

PER_CLASS, PAPER_WIDTH, PAPER_ITERATIONS = 10, 128, 1000
MATCHED, RANDOM = "gradient matching", "random digits"
_SHIFT, _SCALE, _TURN = 4 / 28, 0.2, math.pi / 4  # the authors' augmentation of MNIST: one of these an image


@dataclass(frozen=True)
class Budget:
    marks: tuple[int, ...]  # the iterations after which the samples are tested
    width: int  # of the ConvNets that are matched and tested
    schedule: Schedule
    epochs: int  # of a tested network; the authors' is 1,000
    last_width: int  # of one more that is tested on the last samples


def _augmented(images: torch.Tensor) -> torch.Tensor:
    kind, amounts = torch.randint(3, (len(images),)), 2 * torch.rand(2, len(images)) - 1
    shift, turn = 2 * _SHIFT * amounts * (kind == 0), _TURN * amounts[0] * (kind == 1)
    cosine, sine = (each / (1 + _SCALE * amounts[0] * (kind == 2)) for each in (turn.cos(), turn.sin()))
    maps = torch.stack([cosine, -sine, shift[0], sine, cosine, shift[1]], 1).view(-1, 2, 3)
    return functional.grid_sample(
        images, functional.affine_grid(maps, list(images.shape), False), align_corners=False
    )


def _accuracy(images: torch.Tensor, test: Digits, width: int, epochs: int) -> float:
    """Of a new ConvNet that trains on these images alone, as the authors train it."""
    model, labels = conv_net(images.shape[1:], 10, width), torch.arange(10).repeat_interleave(PER_CLASS)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.01 if epoch <= epochs // 2 else 0.001
        optimizer.zero_grad()
        functional.cross_entropy(model(_augmented(images)), labels).backward()
        optimizer.step()
    return test.accuracy(lambda inputs: torch.cat([model(part) for part in inputs.split(100)]))


def _run(digits: Digits, budget: Budget, seed: int) -> pd.DataFrame:
    side, mean, spread = isqrt(digits.inputs.shape[1]), digits.inputs.mean(), digits.inputs.std()
    images, tests = (
        ((each - mean) / spread).view(-1, 1, side, side) for each in (digits.inputs, digits.test_inputs)
    )
    test = Digits(digits.name, images, digits.labels, tests, digits.test_labels)
    classes, rows = [images[digits.labels == label] for label in range(10)], []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = partial(conv_net, images.shape[1:], 10, budget.width)
        found = iterations(classes, [PER_CLASS] * 10, network, budget.schedule)
        cases = []
        for iteration, samples in zip(progress(range(budget.marks[-1] + 1), MATCHED), found, strict=False):
            cases += [(MATCHED, iteration, budget.width, samples)] * (iteration in budget.marks)
        chosen = torch.cat([real[torch.randperm(len(real))[:PER_CLASS]] for real in classes])
        widths = dict.fromkeys((budget.width, budget.last_width))
        cases += [(MATCHED, budget.marks[-1], width, samples) for width in list(widths)[1:]]
        cases += [(RANDOM, 0, width, chosen) for width in widths]
        for name, iteration, width, samples in progress(cases, "testing"):
            rows.append((name, iteration, width, _accuracy(samples, test, width, budget.epochs)))
    return pd.DataFrame(rows, columns=["samples", "iterations", "tested_width", "accuracy"])


def accuracy_by_iteration(digits: Digits, budget: Budget, seed: int) -> pd.DataFrame:
    """Test accuracy of ConvNets trained on 10 samples a class: condensed, or random as a control."""
    table = cached_table(__name__, [digits.name, repr(budget), seed], partial(_run, digits, budget, seed))
    return table.assign(matched_width=budget.width, epochs=budget.epochs, data=digits.name, kind="measured")
