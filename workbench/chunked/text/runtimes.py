"""Sessions that OpenVINO or CTranslate2 runs. Planning, the trial of merges and dispatch stay ours."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.chunked.cache import cached_folder
from workbench.chunked.parts import Feed
from workbench.chunked.prepared import inspect_model, processor
from workbench.chunked.session import Session
from workbench.chunked.text.model_files import files_key, weight_files
from workbench.chunked.text.transformer import SCORES, TOKEN_OUTPUT, Transformer
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.models.graph_editing import replace
from workbench.models.hub import quiet_transformers
from workbench.models.runtimes import onnxruntime_session, openvino_compiled

Run = Callable[[Feed], np.ndarray]  # to the tokens' states, or the scores
Opener = Callable[[int, int], Run]  # from the threads of a run, and how many runs go on at once


class ForeignSession(Session):
    """It takes no attention mask, so texts share a batch only with those of the same length."""

    def __init__(
        self, graph: Path, has_head: bool, opener: Opener, key: object, cores: int, is_alone: bool = False
    ) -> None:
        self._has_head, self._opener, self._key, self._is_alone = has_head, opener, key, is_alone
        super().__init__(graph, cores, merge=not is_alone)

    def _load(self) -> Any:
        contents = inspect_model(self.onnx_path)
        inputs = [
            SimpleNamespace(name=name, type=f"tensor({dtype})", shape=["batch", "length"])
            for name, dtype in contents.inputs.items()
            if name != "attention_mask"
        ]
        output = SimpleNamespace(name=TOKEN_OUTPUT, shape=["batch", "length", "width"])
        if self._has_head:
            output = SimpleNamespace(name=SCORES, shape=["batch", "labels"])
        single = self._opener(1, self.cores)

        def runner(threads: int) -> Any:
            run = single if threads == 1 or self._is_alone else self._opener(threads, 1)
            return SimpleNamespace(
                run=lambda _, feed: [run(feed)],
                get_inputs=lambda: inputs,
                get_outputs=lambda: [output],
                get_overridable_initializers=list,
                get_modelmeta=SimpleNamespace,
            )

        key = [files_key(contents.files, []), processor(), self._key]
        return SimpleNamespace(open=runner, operators=frozenset(), key=key)


def openvino_opener(graph: Path, has_head: bool, precision: str) -> Opener:
    mask_type = inspect_model(graph).inputs.get("attention_mask")

    def opened(threads: int, at_once: int) -> Run:
        hint = {"float32": "f32", "bfloat16": "bf16"}[precision]
        settings = {"NUM_STREAMS": at_once, "INFERENCE_PRECISION_HINT": hint, "ENABLE_CPU_PINNING": False}
        compiled = openvino_compiled(str(graph), "CPU", threads * at_once, **settings)
        wanted = {SCORES} if has_head else {TOKEN_OUTPUT, "token_embeddings"}
        port = next((port for port in compiled.outputs if wanted & port.get_names()), compiled.outputs[0])
        idle: SimpleQueue[Any] = SimpleQueue()

        def run(feed: Feed) -> np.ndarray:
            if mask_type:
                feed = {"attention_mask": np.ones(feed["input_ids"].shape, mask_type), **feed}
            try:
                request = idle.get_nowait()
            except Empty:
                request = compiled.create_infer_request()
            output = request.infer(feed)[port]
            idle.put(request)
            return output

        return run

    return opened


def ctranslate2_opener(transformer: Transformer, graph: Path) -> Opener:
    """In int8, with a scale for each row. It has no heads, so ONNX Runtime runs the end of our graph."""
    library, folder = require("ctranslate2", "chunked-rivals"), transformer.folder
    if transformer.changes_model or not weight_files(folder):
        raise WorkbenchError("CTranslate2 needs the PyTorch weights, with their settings unchanged.")
    files = [*inspect_model(graph).files, Path(__file__)]
    converted = cached_folder(
        "ctranslate2", files_key(files, ["ctranslate2"]), partial(_convert, transformer, graph)
    )
    head = onnxruntime_session(converted / "head.onnx", 1) if transformer.has_head else None

    def opened(threads: int, at_once: int) -> Run:
        encoder = library.Encoder(
            str(converted), compute_type="int8", intra_threads=threads, inter_threads=at_once
        )

        def run(feed: Feed) -> np.ndarray:
            """A padded batch comes with its mask."""
            ids = feed["input_ids"]
            lengths = feed["attention_mask"].sum(1) if "attention_mask" in feed else [ids.shape[1]] * len(ids)
            rows = {
                name: [row[:length] for row, length in zip(feed[name].tolist(), lengths, strict=True)]
                for name in feed.keys() & {"input_ids", "token_type_ids"}
            }
            output = encoder.forward_batch(rows["input_ids"], token_type_ids=rows.get("token_type_ids"))
            states = np.array(output.last_hidden_state)
            return head.run(None, {head.get_inputs()[0].name: states})[0] if head else states

        return run

    return opened


def _convert(transformer: Transformer, graph: Path, folder: Path) -> None:
    torch, onnx = require("torch", "chunked"), require("onnx", "chunked")
    converter = require("ctranslate2.converters", "chunked-rivals").TransformersConverter(
        str(transformer.folder)
    )
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        converter.convert(str(folder), quantization="int8", force=True)
    if transformer.has_head:
        model = onnx.load(graph)
        with suppress(IndexError):
            states = [node for node in model.graph.node if node.op_type == "LayerNormalization"][-1].output[0]
            model.graph.ClearField("input")
            model.graph.input.append(onnx.helper.make_tensor_value_info(states, onnx.TensorProto.FLOAT, None))
            replace(model, {})
            return onnx.save(model, folder / "head.onnx")
        raise WorkbenchError("The model's head cannot be told from its layers.")
