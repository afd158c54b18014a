"""Other back ends for the batches that `auto` chose: fused attention, and OpenVINO's streams."""

import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.chunked.optional import require
from workbench.chunked.parts import Feed
from workbench.chunked.session import Session
from workbench.chunked.study.inputs import Corpus
from workbench.chunked.study.models import Model
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.strategies import padded_feed
from workbench.chunked.study.tables.measuring import measure

Backend = Callable[[list[Feed]], list[np.ndarray]]


def backends_table(model: Model, corpora: list[Corpus], grid: Grid) -> pd.DataFrame:
    """The same batches in the same order, a thread each, in float32. Speed-ups are over what Encoder uses."""
    session = model.encoder.session
    backends = {"ONNX Runtime (Encoder's)": _on_session(session)}
    tables = []
    with tempfile.TemporaryDirectory() as scratch:
        if fused := _fused_graph(session.onnx_path, Path(scratch)):
            backends["ONNX Runtime, fused attention"] = _on_session(Session(fused, session.cores))
        else:
            print("Fused attention is left out: ONNX Runtime's optimiser finds none in this graph.")
        if find_spec("openvino"):
            backends["OpenVINO streams"] = _on_openvino(session.onnx_path, session.cores)
        else:
            print('OpenVINO is left out: not installed (pip install ".[chunked-rivals]").')
        for corpus in corpora:
            feeds = model.encoder.feeds(corpus.texts[: max(2, len(corpus.texts) // 2)])
            batches = [padded_feed([feeds[i] for i in parts]) for parts in session.trace(None, feeds).parts]
            methods = {name: partial(_real_tokens, backend, batches) for name, backend in backends.items()}
            labels = {"data": corpus.name, "input": corpus.origin}
            tables.append(measure(methods, labels, rounds=2 * grid.rounds - 1, seed=grid.seed))
    return pd.concat(tables, ignore_index=True)


def _real_tokens(backend: Backend, batches: list[Feed]) -> list[np.ndarray]:
    return [
        states[feed["attention_mask"] == 1] for states, feed in zip(backend(batches), batches, strict=True)
    ]


def _on_session(session: Session) -> Backend:
    return lambda batches: session.prun(None, batches, "one", then=lambda outputs: outputs[0])


def _fused_graph(graph: Path, scratch: Path) -> Path | None:
    require("onnxruntime")
    was_disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it reports every pattern that it does not find
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fused = require("onnxruntime.transformers.optimizer").optimize_model(str(graph), opt_level=0)
        if not fused.get_nodes_by_op_type("Attention"):
            return None
        fused.save_model_to_file(str(scratch / "fused.onnx"))
    finally:
        logging.disable(was_disabled)
    return scratch / "fused.onnx"


def _on_openvino(graph: Path, cores: int) -> Backend:
    # Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    openvino = require("openvino", "chunked-rivals")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": cores, "INFERENCE_NUM_THREADS": cores}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(str(graph), "CPU", settings), cores)

    def keep(request: Any, slot: list[np.ndarray]) -> None:
        slot.append(request.get_output_tensor(0).data.copy())

    def run(batches: list[Feed]) -> list[np.ndarray]:
        slots: list[list[np.ndarray]] = [[] for _ in batches]
        for feed, slot in zip(batches, slots, strict=True):
            queue.start_async(feed, slot)
        queue.wait_all()
        return [slot[0] for slot in slots]

    queue.set_callback(keep)
    return run
