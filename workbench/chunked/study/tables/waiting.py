"""What a user waits for: one query, and a new process's first vector."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.chunked.study.inputs import Corpus
from workbench.chunked.study.libraries import FASTEMBED, fastembed_encoder, fastembed_settings
from workbench.chunked.study.models import Model
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.tables.measuring import measure
from workbench.chunked.study.tables.precision import AUTO_PRECISION, FLOAT32
from workbench.chunked.text.encoder import Encoder
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import attempt

QUERY, START = "one query", "process start to first vector"
_QUERIES, _QUERY_WORDS = 40, 12
_OURS = """import json, sys
from workbench import chunked
folder, precision, text = json.loads(sys.argv[1])
chunked.Encoder(folder, precision=precision).encode(text)"""
_FASTEMBED = """import json, os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
name, pooling, normalizes, width, options, text = json.loads(sys.argv[1])
source = ModelSource(hf=name)
TextEmbedding.add_custom_model(name, PoolingType[pooling], normalizes, source, width, "model.onnx")
list(TextEmbedding(name, **options).embed([text]))"""


def waiting_table(model: Model, corpus: Corpus, grid: Grid) -> pd.DataFrame:
    """Speed-ups over fastembed, or without it over our float32. All load from a folder, with caches warm."""
    queries = [" ".join(text.split()[:_QUERY_WORDS]) for text in corpus.texts[:_QUERIES]]
    encoders = {FLOAT32: model.encoder, AUTO_PRECISION: Encoder(model.encoder.folder, precision="auto")}
    encoders[AUTO_PRECISION].encode(queries, progress=False)
    calls: dict[str, Any] = {name: encoder.encode for name, encoder in encoders.items()}
    programs: dict[str, Any] = {
        name: (_OURS, str(each.folder), each.precision) for name, each in encoders.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        embed, status = attempt(partial(fastembed_encoder, model.encoder, Path(scratch)))
        if callable(embed):
            calls = {FASTEMBED: lambda text: embed([text], 1), **calls}
            programs = {
                FASTEMBED: (_FASTEMBED, *fastembed_settings(model.encoder, Path(scratch))),
                **programs,
            }
        else:
            print(f"{FASTEMBED} is left out: {embed or status}")
        loops = {name: partial(lambda call: list(map(call, queries)), call) for name, call in calls.items()}
        options: dict[str, Any] = {"check": False, "seed": grid.seed, "min_sample_s": 0}
        latency = measure(loops, {"wait": QUERY}, set(loops) & {FASTEMBED}, rounds=grid.waits, **options)
        starts = {name: partial(_run_program, *program, queries[0]) for name, program in programs.items()}
        start = measure(starts, {"wait": START}, rounds=grid.waits, **options)
    latency["median_ms"] /= len(queries)
    latency["samples_ms"] = [[ms / len(queries) for ms in samples] for samples in latency.samples_ms]
    return pd.concat([latency, start], ignore_index=True).drop(columns=["error", "from_user"])


def _run_program(program: str, *arguments: object) -> None:
    command = [sys.executable, "-P", "-c", program, json.dumps(arguments)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise WorkbenchError(f"A new process could not embed a text: {done.stderr.strip()[-500:]}")
