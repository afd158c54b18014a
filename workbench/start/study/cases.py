"""The benchmark's models, each with its calls, its validation data and data that no search sees."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.catalogue import DataUnavailableError, fetch
from workbench.core.checks import one_of
from workbench.models.hub import ModelUnavailableError, model_folder, quiet_transformers
from workbench.models.stand_ins import stand_in
from workbench.start.optimizing.subject import loaded

RESNET = "ResNet-50"
_BATCH = 8
_UNKNOWN = -100  # a label that does not count
Labelled = list[tuple[Any, torch.Tensor]]


class Case(NamedTuple):
    name: str
    origin: str  # of the weights and the data: real or generated
    model: torch.nn.Module
    calls: dict[int, Any]  # by batch size
    validation: Labelled
    held_out: Labelled


def first_model(scale: str, seed: int = 0) -> tuple[str, torch.nn.Module, tuple[Any, ...]]:
    """A name, a network with random weights, and inputs for it. Nothing is downloaded."""
    torch.manual_seed(seed)
    is_smoke = one_of("scale", scale, ("smoke", "quick", "paper")) == "smoke"
    return "a small CNN", *(stand_in("CNN", 2, 128) if is_smoke else stand_in("CNN", 4, 512))


def load_cases(scale: str, seed: int = 0) -> Iterator[Case]:
    """The five, at the `paper` scale alone. One whose model or data cannot be had is left out."""
    imagenet, halves = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), ((0.5,) * 3, (0.5,) * 3)
    builders: list[Callable[[int], Case]] = [
        _graph,
        _sentences,
        _speech,
        partial(_images, RESNET, "microsoft/resnet-50", imagenet, 256, 504),
        partial(_images, "ViT-base", "google/vit-base-patch16-224", halves, 128, 200),
    ]
    for build in builders if scale == "paper" else []:
        try:
            yield build(seed)
        except (ModelUnavailableError, DataUnavailableError) as error:
            print(f"A model is left out: {error}")


def _images(name: str, hub_name: str, norms: Any, validating: int, held: int, seed: int) -> Case:
    from workbench.bitset.inputs.images import as_tensor, open_images
    from workbench.bitset.inputs.pictures import Preprocessing

    model, images = loaded(hub_name), open_images(fetch("imagenet-val-1300")[0])
    images = images.take(np.random.default_rng(seed).permutation(len(images))[: validating + held].tolist())
    pixels = torch.empty(len(images), 3, 224, 224)
    for position, title, content in images.stream():
        pixels[position] = as_tensor(title, content, Preprocessing(224, *norms), None)
    labels: Any = images.labels
    batches = list(zip(pixels.split(_BATCH), labels.split(_BATCH), strict=True))
    calls = {size: pixels[:size].clone() for size in (1, _BATCH)}
    batches, cut = [(rows.clone(), truth) for rows, truth in batches], validating // _BATCH
    return Case(name, "real", model, calls, batches[:cut], batches[cut:])


def _sentences(seed: int) -> Case:
    name, size = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 2 * _BATCH
    rows = [line.rsplit("\t", 1) for line in fetch("sst2")[0].read_text(encoding="utf-8").splitlines()]
    rows = [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]
    with quiet_transformers() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(name))

    def batch(some: list[list[str]]) -> tuple[Any, torch.Tensor]:
        tokens = tokenizer([text for text, _ in some], padding=True, return_tensors="pt")
        inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
        return inputs, torch.tensor([int(label) for _, label in some])

    batches = [batch(rows[start : start + size]) for start in range(0, len(rows), size)]
    calls, cut = {1: batch(rows[:1])[0], size: batches[0][0]}, 2 * len(batches) // 5
    return Case("DistilBERT", "real", loaded(name), calls, batches[:cut], batches[cut:])


def _speech(seed: int) -> Case:
    """We have no recordings, so it is only raced without loss."""
    encoder, generator = loaded("openai/whisper-tiny").model.encoder, torch.Generator().manual_seed(seed)
    calls = {size: torch.randn(size, 80, 3000, generator=generator) / 2 for size in (1, 4)}
    return Case("Whisper-tiny's encoder", "generated", encoder, calls, [], [])


def _graph(seed: int) -> Case:
    """Trained here on a third of Cora's nodes. A batch is that many copies of the graph."""
    from torch_geometric.nn import GAT

    from workbench import gnn

    torch.manual_seed(seed)
    cora = gnn.load_graph("cora")
    model, third = GAT(cora.x.shape[1], 64, 2, 7, v2=True, heads=4), torch.randperm(cora.num_nodes) % 3
    training, validation, held_out = (cora.y.masked_fill(third != part, _UNKNOWN) for part in range(3))
    optimizer, graph = (
        torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4),
        (cora.x, cora.edge_index),
    )
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(*graph), training).backward()
        optimizer.step()
    edges = torch.cat([cora.edge_index + copy * cora.num_nodes for copy in range(_BATCH)], 1)
    calls = {1: graph, _BATCH: (cora.x.repeat(_BATCH, 1), edges)}
    return Case("GATv2", "real", model.eval(), calls, [(graph, validation)], [(graph, held_out)])
