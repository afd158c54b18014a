"""The models that the study traces. Their traces do not depend on the weights, so nothing is downloaded."""

from typing import Any

import torch
from torch import nn

from workbench.core.extras import require

Network = tuple[nn.Module, tuple[Any, ...]]
TOKENS = 128


def published(name: str, batch: int) -> Network:
    """ResNet-50, BERT-base or GPT-2 as transformers builds it, with random weights and inputs."""
    transformers = require("transformers", "translation")
    if name == "ResNet-50":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
        return model, (torch.randn(batch, 3, 224, 224),)
    if name == "BERT":
        model = transformers.BertModel(transformers.BertConfig())
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return model, (torch.randint(model.config.vocab_size, (batch, TOKENS)),)


def stand_in(name: str, batch: int, width: int) -> Network:
    """A CNN or a transformer encoder from torch's own layers."""
    if name == "CNN":
        layers: list[nn.Module] = []
        for before, after in ((3, width // 8), (width // 8, width // 4), (width // 4, width // 2)):
            layers += [
                nn.Conv2d(before, after, 3, padding=1),
                nn.BatchNorm2d(after),
                nn.ReLU(),
                nn.MaxPool2d(2),
            ]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width // 2, 10)]
        return nn.Sequential(*layers, *head), (torch.randn(batch, 3, width // 4, width // 4),)
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(width // 128)]
    return nn.Sequential(nn.Embedding(1000, width), *blocks), (torch.randint(1000, (batch, TOKENS)),)
