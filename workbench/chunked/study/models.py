"""The models that the study times, with a generated one for when there is no network."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter

import numpy as np

from workbench.chunked.cache import cached_folder
from workbench.chunked.parts import Feed
from workbench.chunked.study.scales import Grid
from workbench.chunked.text.encoder import Encoder
from workbench.chunked.text.model_files import model_folder
from workbench.chunked.text.recipe import read_recipe
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.models.hub import ModelUnavailableError, quiet_transformers

DEFAULT_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
WORDS = [c + v + end for c in "bdfgklmnprstvz" for v in "aeiou" for end in ("n", "ra", "lo", "ski")]
_LONGEST = 512


@dataclass
class Model:
    name: str
    origin: str  # real or generated
    encoder: Encoder
    load_s: float = math.nan
    calibration_s: float = math.nan
    note: str = ""

    @property
    def is_stock(self) -> bool:
        return self.name in (Path(name).name for name in DEFAULT_MODELS)

    @cached_property
    def longest(self) -> int:
        """The longest sequence of the experiments that the model has positions for."""
        return min(_LONGEST, read_recipe(self.encoder.folder).transformer.positions or _LONGEST)

    def feeds(self, lengths: tuple[int, ...] | list[int], seed: int = 0) -> list[Feed]:
        """Sequences of random tokens. Their values do not affect the time."""
        if not lengths or not all(1 <= length <= self.longest for length in lengths):
            raise WorkbenchError(f"Give one or more lengths from 1 to {self.longest}, not {list(lengths)}.")
        rng = np.random.default_rng(seed)
        (example,) = self.encoder.feeds([" ".join(WORDS[::20])])
        feeds = []
        for length in lengths:
            values = {
                "input_ids": rng.choice(example["input_ids"][0], length),
                "attention_mask": np.ones(length),
                "token_type_ids": np.zeros(length),
                "position_ids": np.arange(length),
            }
            feeds.append({name: values[name][None].astype(like.dtype) for name, like in example.items()})
        return feeds

    def gflop(self, lengths: tuple[int, ...] | list[int]) -> float:
        """The multiplications and additions that unpadded sequences need: weights, then attention."""
        weights, attention = self._multiplications
        return sum(2 * length * (weights + attention * length) for length in lengths) / 1e9

    @cached_property
    def _multiplications(self) -> tuple[int, int]:
        """For a token, and for a pair of tokens."""
        graph = require("onnx", "chunked").load(self.encoder.onnx_path, load_external_data=False).graph
        matrices = {tensor.name: tensor.dims for tensor in graph.initializer if len(tensor.dims) == 2}
        products = [node for node in graph.node if node.op_type in ("MatMul", "Gemm", "Attention")]
        shapes = [matrices[node.input[1]] for node in products if node.input[1] in matrices]
        layers = sum(node.op_type in ("Softmax", "Attention") for node in graph.node)
        return sum(map(math.prod, shapes)), 2 * layers * min(map(min, shapes), default=0)


def load_models(grid: Grid, model: str = "") -> list[Model]:
    """The user's model alone, or else the study's own: all-MiniLM-L6-v2, and BERT-base at `paper` scale."""
    if model:
        folder = model_folder(model, with_weights=True)
        name = Path(model).name.strip(".") or folder.resolve().name
        return [_loaded(name, "real", folder)]
    if grid.scale == "smoke":
        return [_loaded("tiny BERT", "generated", generated_bert(width=64, layers=2))]
    models = []
    for name in DEFAULT_MODELS[: len(grid.mixes)]:
        try:
            models.append(_loaded(Path(name).name, "real", model_folder(name, with_weights=True)))
        except ModelUnavailableError:
            print(note := f"{name} could not be fetched; run again when Hugging Face can be reached.")
            return models or [_loaded("random MiniLM", "generated", generated_bert(384, 6), note)]
    return models


def _loaded(name: str, origin: str, source: Path, note: str = "") -> Model:
    start_s = perf_counter()
    model = Model(name, origin, Encoder(source), note=note)
    model.load_s, start_s = perf_counter() - start_s, perf_counter()
    lengths = [min(length, model.longest) for length in (*[8] * 16, 32, 128, 384)]
    model.encoder.session.calibrate(model.feeds(lengths))
    model.calibration_s = perf_counter() - start_s
    return model


def generated_bert(width: int, layers: int) -> Path:
    """The folder of a BERT with random weights, which takes as long as a trained one."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]

    def build(folder: Path) -> None:
        torch = require("torch", "chunked")
        with quiet_transformers() as transformers, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            config = transformers.BertConfig(
                vocab_size=len(vocabulary),
                hidden_size=width,
                num_hidden_layers=layers,
                num_attention_heads=width // 32,
                intermediate_size=4 * width,
            )
            transformers.BertModel(config).save_pretrained(folder)
        (folder / "vocab.txt").write_text("\n".join(vocabulary))
        (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": _LONGEST}))

    return cached_folder("generated", [width, layers, vocabulary], build)
