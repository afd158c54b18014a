"""What a careful user would run in our place. Each takes inputs and a batch size, and gives a task's answers.

sentence-transformers reaches ONNX Runtime and OpenVINO through Optimum, which does not install beside our
transformers. So its own loop runs here with the model's `forward` swapped for the runtime, as Optimum swaps
it, on graphs quantised by the calls that Optimum makes.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from workbench.chunked.cache import cached_folder
from workbench.chunked.parts import Feed
from workbench.chunked.prepared import inspect_model
from workbench.chunked.study.libraries import (
    FASTEMBED,
    SENTENCE_TRANSFORMERS,
    fastembed_encoder,
    fastembed_reranker,
)
from workbench.chunked.study.strategies import length_of, padded_feed
from workbench.chunked.study.tasks import CLASSIFY, EMBED, RERANK, Task
from workbench.chunked.text.model_files import files_key
from workbench.chunked.text.recipe import read_recipe
from workbench.chunked.text.runtimes import ctranslate2_opener
from workbench.chunked.text.transformer import SCORES, TOKEN_OUTPUT, read_transformer
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.machine import has_vnni, usable_cores
from workbench.core.progress import silence
from workbench.core.provenance import hash_of
from workbench.models.hub import quiet_transformers
from workbench.models.runtimes import has_bfloat16, int8_for_openvino, openvino_core

Contender = Callable[[list[Any], int], np.ndarray]
_EXTRA = "chunked-rivals"
_CALIBRATION_TOKENS = 4096


class Contenders:
    """`ours` is the task's model in float32, whose graph and tokenizer the runtimes share."""

    def __init__(self, task: Task, ours: Any, scratch: Path) -> None:
        self._task, self._ours, self._scratch = task, ours, scratch
        self._graph: Path = ours.onnx_path

    def loaders(self, scale: str) -> dict[str, Callable[[], Contender]]:
        """By the name of its row. The slow conversions are left to the larger scales."""
        library = "pipeline" if self._task.kind == CLASSIFY else SENTENCE_TRANSFORMERS
        found: dict[str, Callable[[], Contender]] = {
            f"{library}, float32": lambda: partial(self._call, self._float32),
            f"{library}, ONNX int8": partial(self._onnx_int8, is_signed=True),
        }
        if self._task.kind != CLASSIFY:
            found[FASTEMBED] = self._fastembed
        if scale != "smoke":
            found[f"{library}, bfloat16"] = self._bfloat16
            found[f"{library}, ONNX"] = partial(self._onnx, self._graph)
            found[f"{library}, OpenVINO"] = partial(self._openvino, self._graph)
            found["CTranslate2 int8"] = self._ctranslate2
        if scale == "paper":
            found[f"{library}, OpenVINO int8"] = self._openvino_int8
            if not has_vnni():
                found[f"{library}, ONNX uint8"] = partial(self._onnx_int8, is_signed=False)
        return dict(sorted(found.items()))

    @cached_property
    def _float32(self) -> Any:
        return self._library("float32")

    def _library(self, dtype: str) -> Any:
        folder = str(self._task.folder)
        with quiet_transformers() as transformers:
            if self._task.kind == CLASSIFY:
                return transformers.pipeline("text-classification", folder, device="cpu", dtype=dtype)
            library = require("sentence_transformers", _EXTRA)
            kind = library.SentenceTransformer if self._task.kind == EMBED else library.CrossEncoder
            return kind(folder, device="cpu", model_kwargs={"dtype": dtype})

    def _call(self, library: Any, inputs: list[Any], batch: int) -> np.ndarray:
        if self._task.kind == EMBED:
            return library.encode(inputs, batch_size=batch, show_progress_bar=False)
        if self._task.kind == RERANK:
            scores = library.predict(inputs, batch_size=batch, show_progress_bar=False)
            return scores.reshape(len(inputs), -1)[:, -1]

        def labels(texts: list[str]) -> list[int]:
            best = library(texts, batch_size=batch, truncation=True)
            return [self._ours.labels.index(answer["label"]) for answer in best]

        return _by_length(labels, inputs)

    def _bfloat16(self) -> Contender:
        if not has_bfloat16():
            raise WorkbenchError("this CPU has no instructions for bfloat16")
        return partial(self._call, self._library("bfloat16"))

    def _swapped(self, run: Callable[[Feed], np.ndarray]) -> Contender:
        torch, library = require("torch", _EXTRA), self._float32
        model = library.model if self._task.kind == CLASSIFY else library[0].model
        types, name = inspect_model(self._graph).inputs, TOKEN_OUTPUT if self._task.kind == EMBED else SCORES
        outputs = require("transformers.modeling_outputs", _EXTRA)
        result = outputs.BaseModelOutput if self._task.kind == EMBED else outputs.SequenceClassifierOutput

        def forward(**features: Any) -> Any:
            zeros = 0 * features["input_ids"]
            feed = {key: features.get(key, zeros).numpy().astype(dtype) for key, dtype in types.items()}
            return result(**{name: torch.from_numpy(run(feed))})

        def call(inputs: list[Any], batch: int) -> np.ndarray:
            with mock.patch.object(model, "forward", forward), _one_torch_thread(torch):
                return self._call(library, inputs, batch)

        return call

    def _onnx(self, graph: Path) -> Contender:
        runtime = require("onnxruntime", _EXTRA)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        session = runtime.InferenceSession(str(graph), options, ["CPUExecutionProvider"])
        return self._swapped(lambda feed: session.run(None, feed)[0])

    def _onnx_int8(self, is_signed: bool) -> Contender:
        """Without VNNI, signed weights must keep to 7 bits. Optimum's recipe for AVX2 has unsigned ones."""
        tools, is_reduced = require("onnxruntime.quantization", _EXTRA), is_signed and not has_vnni()
        weights = tools.QuantType.QInt8 if is_signed else tools.QuantType.QUInt8

        def build(folder: Path) -> None:
            options = {"per_channel": True, "reduce_range": is_reduced, "weight_type": weights}
            with silence():
                tools.quantize_dynamic(self._graph, folder / "model.onnx", **options)

        key = [files_key(inspect_model(self._graph).files, ["onnxruntime"]), is_signed, is_reduced]
        return self._onnx(cached_folder("rivals", key, build) / "model.onnx")

    def _openvino(self, graph: Path) -> Contender:
        """At its own choice of precision, which is bfloat16 where the CPU has that."""
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": usable_cores()}
        request = openvino_core().compile_model(str(graph), "CPU", settings).create_infer_request()
        return self._swapped(lambda feed: request.infer(feed, share_inputs=True)[0])

    def _openvino_int8(self) -> Contender:
        feeds = self._ours.feeds(self._task.calls[0])
        feeds = feeds[: 1 + np.searchsorted(np.cumsum(list(map(length_of, feeds))), _CALIBRATION_TOKENS)]

        def build(folder: Path) -> None:
            with silence():
                int8_for_openvino(self._graph, feeds, is_transformer=True, folder=folder)

        key = [
            files_key(inspect_model(self._graph).files, ["openvino", "nncf"]),
            hash_of(self._task.calls[0]),
        ]
        return self._openvino(cached_folder("rivals", key, build) / "model.xml")

    def _fastembed(self) -> Contender:
        if self._task.kind == EMBED:
            if isinstance(embed := fastembed_encoder(self._ours, self._scratch), str):
                raise WorkbenchError(embed)
            return embed
        model = fastembed_reranker(self._ours, self._scratch)
        return lambda pairs, batch: _by_length(lambda some: list(model.rerank_pairs(some, batch)), pairs)

    def _ctranslate2(self) -> Contender:
        """Sorted batches on a worker for each core, as its guide to throughput advises."""
        recipe = read_recipe(self._task.folder) if self._task.kind == EMBED else None
        transformer = recipe.transformer if recipe else read_transformer(self._task.folder, False, True)
        run = ctranslate2_opener(transformer, self._graph)(1, usable_cores())

        def answers(feeds: list[Feed]) -> list[Any]:
            rows = run(padded_feed(feeds))
            if recipe:
                return [recipe.pool(row[: length_of(feed)], 0) for row, feed in zip(rows, feeds, strict=True)]
            return list(rows[:, -1] if self._task.kind == RERANK else rows.argmax(1))

        def call(inputs: list[Any], batch: int) -> np.ndarray:
            def in_batches(feeds: list[Feed]) -> list[Any]:
                with ThreadPoolExecutor(usable_cores()) as workers:
                    batches = workers.map(
                        answers, (feeds[i : i + batch] for i in range(0, len(feeds), batch))
                    )
                    return [row for rows in batches for row in rows]

            rows = _by_length(in_batches, self._ours.feeds(inputs), length_of)
            return recipe.finish(rows)[:, : recipe.truncate_dim] if recipe else rows

        return call


def _characters(text: Any) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))


def _by_length(run: Callable[[list[Any]], Any], inputs: list[Any], size: Any = _characters) -> np.ndarray:
    """For a library that does not sort its inputs itself."""
    order = sorted(range(len(inputs)), key=lambda index: -size(inputs[index]))
    return np.array(run([inputs[index] for index in order]))[np.argsort(order)]


@contextmanager
def _one_torch_thread(torch: Any) -> Iterator[None]:
    """Or torch's pool, woken for the pooling, would spin on the runtime's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
