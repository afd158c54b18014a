"""The embedding libraries that people use today, and the dense multiply that bounds them all."""

import json
import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from workbench.chunked.cache import cached_folder
from workbench.chunked.session import Session
from workbench.chunked.text.encoder import Encoder
from workbench.chunked.text.model import TextModel
from workbench.chunked.text.model_files import weight_files
from workbench.chunked.text.recipe import read_recipe
from workbench.chunked.text.scoring import Reranker
from workbench.chunked.text.tokenizing import Tokenizer
from workbench.chunked.text.transformer import Transformer, read_transformer
from workbench.core.extras import how_to_install, require
from workbench.core.provenance import hash_of
from workbench.models.hub import quiet_transformers

SENTENCE_TRANSFORMERS, FASTEMBED = "sentence-transformers", "fastembed"
DEFAULT_BATCH = {SENTENCE_TRANSFORMERS: 32, FASTEMBED: 256}
_SIDE, _CHAIN = 384, 8

Embed = Callable[[list[str], int], np.ndarray]  # from texts and a batch size


def embedding_libraries(encoder: Encoder, scratch: Path) -> dict[str, Embed]:
    """Those that are installed and can run this model. The others are named, with the reason."""
    loaders: dict[str, Callable[[Encoder], Embed | str]] = {
        SENTENCE_TRANSFORMERS: _sentence_transformers,
        FASTEMBED: partial(fastembed_encoder, scratch=scratch),
    }
    found = {}
    for name, load in loaders.items():
        is_installed = find_spec(name.replace("-", "_"))
        loaded = load(encoder) if is_installed else f"not installed. {how_to_install('chunked-rivals')}"
        if isinstance(loaded, str):
            print(f"{name} is left out: {loaded}")
        else:
            found[name] = loaded
    return found


def _sentence_transformers(encoder: Encoder) -> Embed | str:
    if not weight_files(read_recipe(encoder.folder).transformer.folder):
        return "the model's folder has an ONNX graph and no PyTorch weights."
    with quiet_transformers():
        library = require("sentence_transformers", "chunked-rivals")
        model = library.SentenceTransformer(
            str(encoder.folder), device="cpu", model_kwargs={"dtype": "float32"}
        )
    return lambda texts, batch: model.encode(texts, batch_size=batch, show_progress_bar=False)


def fastembed_encoder(encoder: Encoder, scratch: Path) -> Embed | str:
    """On the model's own graph and tokenizer, so that it needs no download of its own."""
    recipe = read_recipe(encoder.folder)
    name, pooling, normalizes, width, options = fastembed_settings(encoder, scratch)
    has_more = len(recipe.layers) > normalizes or recipe.prompt or recipe.truncate_dim
    if recipe.pooling.modes not in (("mean",), ("cls",)) or has_more:
        return "it has no equivalent of this model's pooling."
    _write_for_fastembed(encoder, recipe.transformer, scratch)
    embedding = require("fastembed", "chunked-rivals").TextEmbedding
    description = require("fastembed.common.model_description", "chunked")
    source = description.ModelSource(hf=name)
    embedding.add_custom_model(
        name, description.PoolingType[pooling], normalizes, source, width, "model.onnx"
    )
    model = embedding(name, **options)
    trial = ["A text.", " ".join(map(str, range(100)))]
    if not np.allclose(list(model.embed(trial)), encoder.encode(trial), atol=1e-3):
        return "it does not follow this model's settings."
    return lambda texts, batch: np.stack(list(model.embed(texts, batch_size=batch)))


def fastembed_settings(encoder: Encoder, scratch: Path) -> tuple[str, str, bool, int, dict[str, Any]]:
    """A name for the model, its pooling, whether it normalises, its width, and the options that load it."""
    pooling = read_recipe(encoder.folder).pooling.modes[0].upper()
    normalizes = bool(np.isclose(np.linalg.norm(encoder.encode("a")), 1))
    return _name_for(scratch), pooling, normalizes, encoder.dimension, _loading_options(encoder, scratch)


def fastembed_reranker(reranker: Reranker, scratch: Path) -> Any:
    _write_for_fastembed(reranker, read_transformer(reranker.folder, False, has_head=True), scratch)
    kind = require("fastembed.rerank.cross_encoder", "chunked-rivals").TextCrossEncoder
    source = require("fastembed.common.model_description", "chunked").ModelSource(hf=_name_for(scratch))
    kind.add_custom_model(_name_for(scratch), source, "model.onnx")
    return kind(_name_for(scratch), **_loading_options(reranker, scratch))


def _name_for(scratch: Path) -> str:
    return f"workbench/{hash_of(str(scratch))[:12]}"


def _loading_options(model: TextModel, scratch: Path) -> dict[str, Any]:
    return {"cache_dir": str(scratch), "threads": model.session.cores, "specific_model_path": str(scratch)}


def _write_for_fastembed(model: TextModel, transformer: Transformer, scratch: Path) -> None:
    tokenizer = Tokenizer(transformer)
    tokenizer.backend.save(str(scratch / "tokenizer.json"))
    settings = {
        "model_max_length": model.max_length,
        "pad_token": tokenizer.backend.id_to_token(tokenizer.pad_id),
    }
    (scratch / "tokenizer_config.json").write_text(json.dumps(settings))
    (scratch / "config.json").write_text(json.dumps({"pad_token_id": tokenizer.pad_id}))
    for path in model.onnx_path.parent.glob("model.onnx*"):
        (scratch / path.name).symlink_to(path)


def dense_multiply(gflop: float, cores: int) -> tuple[Callable[[], None], float]:
    """A call that does about that much work as cache-sized float32 products on every core, and its GFLOP."""
    session = Session(cached_folder("generated", ["dense", _SIDE, _CHAIN], _save_chain) / "model.onnx", cores)
    run_gflop = 2 * _CHAIN * _SIDE**3 / 1e9
    runs = cores * math.ceil(gflop / run_gflop / cores)
    feeds: list[Any] = [{"x0": np.ones((_SIDE, _SIDE), np.float32)}] * runs

    def multiply() -> None:
        session.prun(None, feeds, "one", then=lambda _: None)

    return multiply, runs * run_gflop


def _save_chain(folder: Path) -> None:
    onnx = require("onnx", "chunked")
    nodes = [onnx.helper.make_node("MatMul", [f"x{i}", "w"], [f"x{i + 1}"]) for i in range(_CHAIN)]
    first, last = (
        onnx.helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, [_SIDE, _SIDE])
        for i in (0, _CHAIN)
    )
    weight = onnx.numpy_helper.from_array(np.full((_SIDE, _SIDE), 1 / _SIDE, np.float32), "w")
    graph = onnx.helper.make_graph(nodes, "dense", [first], [last], [weight])
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")
