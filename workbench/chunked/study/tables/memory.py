"""What a session for each thread count costs in memory."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.chunked.study.models import Model
from workbench.core.errors import WorkbenchError

SHARED = "Session"
_PROBE = Path(__file__).parents[1] / "memory_probe.py"


def memory_table(models: list[Model]) -> pd.DataFrame:
    """The PSS of a fresh process that has run on one thread count, and then on 1, 2, 3 and 4."""
    rows = []
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(Path(scratch) / "feed.npz", **model.feeds([64])[0])
            _probe("prepare", model, scratch)
            for name, method in ((SHARED, "prun"), ("plain sessions", "plain")):
                one_mib, four_mib = _probe(method, model, scratch)
                rows.append((model.name, name, one_mib, four_mib, four_mib / one_mib, "measured"))
    return pd.DataFrame(rows, columns=["model", "method", "one_mib", "four_mib", "ratio", "kind"])


def _probe(method: str, model: Model, scratch: str) -> list[float]:
    graph = model.encoder.onnx_path if method == "plain" else model.encoder.session.onnx_path
    feed = Path(scratch) / "feed.npz"
    # A cache of its own: pages that this process also maps would be billed to the probe only in part.
    done = subprocess.run(
        [sys.executable, "-P", _PROBE, method, graph, feed],
        env={**os.environ, "WORKBENCH_CACHE": scratch},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise WorkbenchError(f"The memory probe failed: {done.stderr.strip()[-500:]}")
    return list(map(float, done.stdout.split()))
