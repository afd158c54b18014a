"""Turning a Hugging Face model into an ONNX graph, once. A later process loads no torch."""

import inspect
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.chunked.cache import cached_folder
from workbench.chunked.prepared import inspect_model
from workbench.chunked.text.model_files import files_key, refusal, shipped_onnx, weight_files
from workbench.chunked.text.transformer import POOLED_OUTPUT, SCORES, TOKEN_OUTPUT, Transformer
from workbench.core.agreement import relative_error
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.extras import require
from workbench.models.hub import quiet_transformers
from workbench.models.runtimes import onnxruntime_session

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
TOLERANCE = 1e-4
CHECKED_TOKENS = 15  # the longest text on which a new graph is tried
_UNCHECKED = "unchecked"


class Graph(NamedTuple):
    path: Path
    inputs: tuple[str, ...] = ()  # what the tokenizer gives the model
    cache_entry: Path | None = None  # None where there is no PyTorch model to compare it with


def onnx_graph(transformer: Transformer, has_type_ids: bool) -> Graph:
    """The model's own ONNX file, unless its weights give other results; or else our export of those."""
    folder = transformer.folder
    shipped, weights = shipped_onnx(folder), weight_files(folder)
    if weights and transformer.has_head:  # our own export is the one whose last layer can be cut down
        shipped = None
    if shipped and not transformer.changes_model:
        shipped = _beside_its_weights(shipped)
    elif shipped and not weights:
        changes = transformer.config_changes or {"method_output_name": transformer.output}
        raise refusal(f"{folder}, which has an ONNX graph and no PyTorch weights,", *min(changes.items()))
    else:
        shipped = None
    if not weights:
        if shipped:
            return Graph(shipped)
        raise WorkbenchError(f"{folder} holds no model.onnx, model.safetensors or pytorch_model.bin.")
    files = {*weights, *folder.glob("*.safetensors"), *folder.glob("*.index.json"), folder / "config.json"}
    files |= {Path(__file__), *(inspect_model(shipped).files if shipped else ())}
    key = [files_key(files, ["torch", "transformers"]), transformer.config_changes, transformer.output]
    names = TOKEN_INPUTS if has_type_ids else TOKEN_INPUTS[:2]  # to some models, type 0 is not "no type"
    entry = cached_folder("exported", [key, names], lambda to: _export(transformer, names, shipped, to))
    path = shipped if shipped and not (entry / "model.onnx").is_file() else entry / "model.onnx"
    return Graph(path, names, None if (entry / _UNCHECKED).exists() else entry)


def _beside_its_weights(graph: Path) -> Path:
    """The hub's cache is made of links, and ONNX Runtime refuses weights that a link puts elsewhere."""
    files = [path for path in inspect_model(graph).files if path.parent == graph.parent]
    if not any(path.is_symlink() for path in files[1:]):
        return graph

    def copy(target: Path) -> None:
        for path in files:
            shutil.copyfile(path, target / path.name)

    return cached_folder("copied", files_key(files, []), copy) / graph.name


def _export(transformer: Transformer, inputs: tuple[str, ...], shipped: Path | None, folder: Path) -> None:
    """Writes no graph where the shipped one will do."""
    torch = require("torch", "chunked")
    from workbench.models.onnx_export import exporting, write_onnx

    model, output = None, SCORES if transformer.has_head else TOKEN_OUTPUT
    try:
        with pytorch_model(transformer, inputs, "eager") as model, exporting():
            with suppress(Exception):
                if shipped:
                    return _check_graph(model, shipped, transformer.has_head)
            write_onnx(
                model,
                lambda: tuple(torch.from_numpy(example_feed([12, 7])[name]) for name in model.names),
                folder / "model.onnx",
                input_names=model.names,
                output_names=[output],
                dynamic_axes={
                    name: {0: "batch"} if name == SCORES else {0: "batch", 1: "length"}
                    for name in (*model.names, output)
                },
            )
            _check_graph(model, folder / "model.onnx", transformer.has_head)
    except Exception as error:
        if model is None and shipped:  # an architecture that transformers lacks
            return (folder / _UNCHECKED).touch()
        raise WorkbenchError(
            f"Cannot export the model in {transformer.folder} ({transformer.config.get('model_type')}) "
            f"to ONNX: {first_line(error)}"
        ) from error


@contextmanager
def pytorch_model(transformer: Transformer, inputs: tuple[str, ...], attention: str | None) -> Iterator[Any]:
    """A module from the inputs that it has `names` for, in that order, to token states or scores."""
    torch = require("torch", "chunked")
    # Layers missing from the file, such as an unused pooler, draw from the caller's random stream.
    with quiet_transformers() as transformers, torch.random.fork_rng(devices=[]), torch.no_grad():
        model = _load(transformers, transformer, attention)
        names = [name for name in inputs if name in inspect.signature(model.forward).parameters]
        yield _by_position(model, names, transformer.output)


def _load(transformers: Any, transformer: Transformer, attention: str | None) -> Any:
    folder, changes = transformer.folder, transformer.config_changes
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for name, value in changes.items():
        if name.startswith("_") or not hasattr(config, name):
            raise refusal("its config_kwargs", name, value)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)
    is_t5 = config.model_type.endswith("t5")
    loader = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    if transformer.has_head:
        loader = transformers.AutoModelForSequenceClassification
    model, report = loader.from_pretrained(
        folder,
        config=config,
        attn_implementation=attention,
        dtype="float32",
        trust_remote_code=False,
        output_loading_info=True,
    )
    uses_pooler = transformer.output == (POOLED_OUTPUT,) or transformer.has_head
    if missing := sorted(name for name in report["missing_keys"] if uses_pooler or "pooler" not in name):
        raise WorkbenchError(f"its weights lack {missing[0]}")
    model.config.use_cache = False
    return model.eval()


def _by_position(model: Any, names: list[str], output: tuple[str | int, ...]) -> Any:
    from torch import nn

    options = {"output_hidden_states": True} if "hidden_states" in output else {}

    class TokenStates(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.names = model, names

        def forward(self, *inputs: Any) -> Any:
            states = self.model(**dict(zip(names, inputs, strict=True)), return_dict=True, **options)
            for key in output:
                states = states[key]
            return states[:, None].expand(-1, inputs[0].shape[1], -1) if POOLED_OUTPUT in output else states

    return TokenStates().eval()


def example_feed(lengths: list[int], vocabulary_size: int = 0) -> dict[str, np.ndarray]:
    """A batch of tokens that any vocabulary has. A trace needs unequal lengths, or it drops the mask."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    first_id = max(5, vocabulary_size // 4)  # lower ones can be untrained, which makes rounding errors grow
    ids = first_id + np.arange(mask.size, dtype=np.int64).reshape(mask.shape) % 11
    positions = 0 * mask + np.arange(max(lengths))
    return dict(zip((*TOKEN_INPUTS, "position_ids"), (ids, mask, 0 * mask, positions), strict=True))


def _check_graph(model: Any, graph: Path, has_head: bool) -> None:
    """A trace can freeze a shape or a branch, so compare it with the model on other shapes."""
    session = onnxruntime_session(graph, 1)
    frozen = "its code depends on the input's length or values in a way that a trace freezes. On other texts"
    for lengths in ([3], [5, CHECKED_TOKENS, 9]):
        feed = example_feed(lengths, getattr(model.model.config, "vocab_size", 0))
        expected, real = model_states(model, feed), ... if has_head else feed["attention_mask"] == 1
        try:
            actual = graph_states(session, feed, graph, has_head)[real]
        except Exception as failure:
            raise WorkbenchError(f"{frozen} the graph fails.") from failure
        if (error := relative_error(actual, expected[real])) > TOLERANCE:
            raise WorkbenchError(f"{frozen} the outputs differ by {error:.1g}.")


def model_states(model: Any, feed: dict[str, np.ndarray]) -> np.ndarray:
    return model(*(require("torch", "chunked").from_numpy(feed[name]) for name in model.names)).numpy()


def graph_states(session: Any, feed: dict[str, np.ndarray], graph: Path, has_head: bool) -> np.ndarray:
    types = {
        node.name: np.int32 if node.type == "tensor(int32)" else np.int64 for node in session.get_inputs()
    }
    given: dict[str, Any] = {name: feed[name].astype(dtype) for name, dtype in types.items()}
    return session.run([output_name(session, graph, has_head)], given)[0]


def output_name(session: Any, graph: Path, has_head: bool) -> str:
    """The output that holds the scores, or a state for each token; told by its name where possible."""
    outputs = session.get_outputs()
    if has_head:
        if not (scores := [node.name for node in outputs if len(node.shape) == 2]):
            raise WorkbenchError(f"{graph} has no output with scores for each text.")
        return SCORES if SCORES in scores else scores[0]
    named = [node.name for node in outputs if node.name in (TOKEN_OUTPUT, "token_embeddings")]
    shaped = [node.name for node in outputs if len(node.shape) == 3 and node.name != SCORES]
    if not named and not shaped:
        raise WorkbenchError(f"{graph} has no output with a state for each token.")
    return (named or shaped)[0]
