"""sentence-transformers' small modules in NumPy: Pooling, Dense, LayerNorm and Normalize."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.chunked.text.model_files import check_settings, read_json, refusal, required_json
from workbench.chunked.text.similarity import unit_rows
from workbench.core.checks import one_of
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require

Layer = Callable[[np.ndarray], np.ndarray]
TOKENS, SENTENCE = "token_embeddings", "sentence_embedding"  # what a layer acts on

# Each takes one text's token states, without padding, and the position of the first token that counts.
_POOLERS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda states, first: states[first],
    "max": lambda states, first: states[first:].max(0),
    "mean": lambda states, first: states[first:].sum(0) / (len(states) - first),
    "mean_sqrt_len_tokens": lambda states, first: states[first:].sum(0) / (len(states) - first) ** 0.5,
    "weightedmean": lambda states, first: np.average(states[first:], 0, np.arange(first, len(states)) + 1),
    "lasttoken": lambda states, first: states[-1],
}
# Older files have a flag for each mode; the vectors are joined in this order.
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def _gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "GELU": _gelu,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),  # small scores keep their digits, and so their order
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def activation_named(name: str, where: Path, setting: str) -> Layer:
    activation = ACTIVATIONS.get(name.rpartition(".")[2])
    if activation is None or not name.startswith("torch.nn."):
        raise refusal(where, setting, name)
    return activation


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    includes_prompt: bool = True

    def __call__(self, states: np.ndarray, prompt_tokens: int) -> np.ndarray:
        first = 0 if self.includes_prompt else prompt_tokens
        if first >= len(states):  # the text is all prompt
            return np.concatenate([states[0] * (mode == "cls") for mode in self.modes])
        return np.concatenate([_POOLERS[mode](states, first) for mode in self.modes])


def read_pooling(folder: Path) -> Pooling:
    config = required_json(path := folder / "config.json")
    known = ["embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"]
    check_settings(path, config, [*known, *_MODE_OF_FLAG])
    named = config.get("pooling_mode") or [mode for flag, mode in _MODE_OF_FLAG.items() if config.get(flag)]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    for mode in modes:
        one_of("pooling mode", mode, _POOLERS)
    return Pooling(modes, bool(config.get("include_prompt", True)))


def _check_layer(path: Path, config: dict[str, Any], acts_on: str, known: list[str]) -> None:
    """Before Pooling a layer must act on the tokens, and after it on the sentence."""
    only = {"module_input_name": (acts_on,), "module_output_name": (acts_on, None)}
    check_settings(path, {"module_input_name": SENTENCE, **config}, known, only, is_fatal=False)


def _normalize(folder: Path, acts_on: str) -> Layer:
    _check_layer(path := folder / "config.json", read_json(path, {}), acts_on, [])
    return unit_rows


def _dense(folder: Path, acts_on: str) -> Layer:
    config = required_json(path := folder / "config.json")
    known = ["in_features", "out_features", "bias", "activation_function", "use_residual"]
    _check_layer(path, config, acts_on, known)
    activation = activation_named(
        config.get("activation_function", "torch.nn.Tanh"), path, "activation_function"
    )
    weights = _weights(folder)
    weight, bias = weights["linear.weight"], weights["linear.bias"] if config.get("bias", True) else 0.0
    if not config.get("use_residual"):
        return lambda x: activation(x @ weight.T + bias)
    if weight.shape[0] == weight.shape[1]:
        return lambda x: activation(x @ weight.T + bias) + x
    residual = weights["residual.weight"]
    return lambda x: activation(x @ weight.T + bias) + x @ residual.T


def _layer_norm(folder: Path, acts_on: str) -> Layer:
    _check_layer(path := folder / "config.json", read_json(path, {}), acts_on, ["dimension"])
    weight, bias = map(_weights(folder).__getitem__, ("norm.weight", "norm.bias"))
    return lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias


def _weights(folder: Path) -> dict[str, np.ndarray]:
    try:
        if (folder / "model.safetensors").is_file():
            tensors = require("safetensors.torch", "chunked").load_file(folder / "model.safetensors")
        else:
            tensors = require("torch", "chunked").load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        return {name: tensor.float().numpy().copy() for name, tensor in tensors.items()}
    except Exception as error:
        raise WorkbenchError(f"Cannot read the weights in {folder}: {error}") from error


LAYER_READERS = {"Dense": _dense, "LayerNorm": _layer_norm, "Normalize": _normalize}
