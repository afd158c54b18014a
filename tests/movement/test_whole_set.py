"""Gradient matching, all of MNIST, and the comparison at equal accuracy."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from workbench.core import catalogue
from workbench.movement import RankProfile, distill
from workbench.movement.distillation import gradient_matching as matching
from workbench.movement.study import digits, whole_set


def test_the_convnet_has_the_papers_shape():
    model = matching.conv_net((1, 28, 28), 10)
    assert sum(each.numel() for each in model.parameters()) == 1280 + 2 * 147_584 + 3 * 256 + 20_490
    assert matching.conv_net((3, 9, 20), 4, 8)(torch.zeros(2, 3, 9, 20)).shape == (2, 4)


def test_the_distance_is_by_neuron_and_blind_to_scale():
    gradient = torch.tensor([[1.0, 0], [0, 2]])
    assert matching.distance([gradient], [gradient * torch.tensor([[3.0], [0.5]])]) == pytest.approx(
        0, abs=1e-6
    )
    assert matching.distance([gradient, gradient], [gradient.flip(1), -gradient]) == pytest.approx(2 + 4)


def test_noise_turns_into_samples_that_point_as_their_class_does():
    torch.manual_seed(0)
    centres = torch.randn(3, 12)
    classes = [centre + 0.1 * torch.randn(50, 12) for centre in centres]
    found = matching.iterations(classes, [1, 0, 1], lambda: nn.Linear(12, 3), matching.Schedule(5, 1, 16))
    first, last = next(found), next(islice(found, 60, None))
    before, after = (nn.functional.cosine_similarity(each, centres[::2]) for each in (first, last))
    assert before.max() < 0.7 and after.min() > 0.95


@pytest.mark.parametrize("shape", [(), (6,), (1, 8, 8)])
def test_distill_takes_it_by_name(shape):
    options = {"per_class": 1, "method": "gradient", "steps": 1, "profiles": [RankProfile(1e9, 1e4)]}
    network = (lambda: matching.conv_net(shape, 2, 4)) if len(shape) == 3 else None
    assert distill(
        torch.randn(20, *shape), torch.arange(20) % 2, network=network, **options
    ).inputs.shape == (2, *shape)


def test_gradient_matching_does_not_depend_on_the_unit_of_the_data():
    classes, found = list(torch.randn(2, 20, 6, dtype=torch.float64)), []
    for scale, shift in ((1, 0), (64, 128)):
        torch.manual_seed(0)
        samples = matching.gradient_matching([each * scale + shift for each in classes], [1, 1], 1, 0)
        found.append((torch.cat(samples) - shift) / scale)
    torch.testing.assert_close(*found)


def test_bytes_are_compared_at_equal_accuracy():
    sent = np.array([100, 200, 400, 800])
    sweep = pd.DataFrame(
        {"method": method, "keep": size / 1e4, "seed": seed, "bytes_per_sample": size, "accuracy": accuracy}
        for method, lead in (("assigned", 1), ("random", 0))
        for seed in (0, 1)
        for size, accuracy in zip(sent, 80 + np.log2(sent) + lead, strict=True)
    ).assign(status="ok", is_rival=False, data="made up")
    row = whole_set.at_equal_accuracy(sweep).iloc[0]
    assert (row.times_fewer_bytes, row.lowest, row.highest, row.points_at_equal_share) == pytest.approx(
        (2, 2, 2, 1)
    )


def test_all_of_mnist_is_read():
    if catalogue.location(catalogue.dataset_named("mnist")) == "absent":
        pytest.skip("MNIST is not in WORKBENCH_DATA")
    mnist = digits.all_of_mnist(None)
    assert (mnist.inputs.shape, mnist.test_inputs.shape) == ((60_000, 784), (10_000, 784))
    assert mnist.labels[:5].tolist() == [5, 0, 4, 1, 9] and mnist.inputs.mean() == pytest.approx(
        0.1307, abs=1e-3
    )
