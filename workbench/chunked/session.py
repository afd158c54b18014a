"""`Session.prun`: ONNX Runtime's `run` over a list of feeds, with the parts run at once."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import mean
from time import perf_counter
from typing import TYPE_CHECKING, Any

from workbench.chunked.cache import cache_path
from workbench.chunked.calibration import Batch, Calibration
from workbench.chunked.costs import CostModel
from workbench.chunked.dispatch import CoreBudget, dispatch
from workbench.chunked.job import Job, Policy, planned
from workbench.chunked.merging import Merger, Outputs
from workbench.chunked.parts import Feed, Part, Signature
from workbench.chunked.planning import Span, Step
from workbench.chunked.policies import auto, checked_policy
from workbench.chunked.pool import SessionPool
from workbench.chunked.prepared import PreparedModel
from workbench.core.checks import whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.core.machine import usable_cores

if TYPE_CHECKING:
    import pandas as pd

Feeds = Iterable[Mapping[str, Any]]

_MOST_WIDE_COPIES = 4  # each needs a session


class Session:
    """An ONNX model that runs many inputs of uneven size at once (Kogan, arXiv 2301.05099).

    Each input is a part, and runs unpadded with a thread count of its own. Threads may share a session.

    Args:
        onnx_path: the model. It is never changed; an optimised copy is kept in the user's cache.
        cores: by default those that the affinity mask and the cgroup quota allow.
        pad: the inputs that a batch may lengthen, with their fill values, as in
            `{"input_ids": 0, "attention_mask": 0}`. Each is padded at the end of its last free axis.
        merge: True lets a policy join parts into a batch where that leaves their answers the same, and False
            never. "always" also joins those of an int8 model whose rounding depends on batch mates.

    Attributes:
        onnx_path: the model's absolute path.
        cores: how many threads there are to share out.

    Example:
        >>> import numpy as np
        >>> import onnx
        >>> from workbench import chunked
        >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
        >>> onnx.save(onnx.parser.parse_model(text), "relu.onnx")
        >>> feeds = [{"x": np.float32([-1, 2])}, {"x": np.float32([3, -4, 5])}]
        >>> results = chunked.Session("relu.onnx").prun(None, feeds, "proportional")
        >>> [y.tolist() for (y,) in results]
        [[0.0, 2.0], [3.0, 0.0, 5.0]]
    """

    def __init__(
        self,
        onnx_path: str | Path,
        cores: int | None = None,
        *,
        pad: Mapping[str, Any] | None = None,
        merge: bool | str = True,
    ) -> None:
        if not isinstance(onnx_path, str | os.PathLike):
            raise WorkbenchError(f"onnx_path must be a file's path, not a {type(onnx_path).__name__}.")
        self.cores = usable_cores() if cores is None else whole_number("cores", cores, 1)
        self.onnx_path = input_path(onnx_path).absolute()
        model = self._load()
        self._pool = SessionPool(model.open, self.cores)
        self._signature = Signature(self._pool.single)
        self._merger = Merger(self._signature, model.operators, pad, merge)
        costs_path = cache_path("costs", [model.key, self.cores, usable_cores()]).with_suffix(".json")
        self._calibration = Calibration(costs_path, self.cores)
        self._learning = threading.Lock()
        self._budget = CoreBudget(self.cores)
        self._helpers = ThreadPoolExecutor(self.cores, thread_name_prefix="prun")

    def _load(self) -> Any:
        """What opens runners by thread count. A subclass may give another runtime's."""
        return PreparedModel(self.onnx_path)

    def get_inputs(self) -> list[Any]:
        """As ONNX Runtime's."""
        return self._pool.single.get_inputs()

    def get_outputs(self) -> list[Any]:
        """As ONNX Runtime's."""
        return self._pool.single.get_outputs()

    def get_modelmeta(self) -> Any:
        """As ONNX Runtime's."""
        return self._pool.single.get_modelmeta()

    def run(self, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        """One feed on all cores, as ONNX Runtime's `run`."""
        return self.prun(output_names, [feed], "proportional")[0]

    def prun(
        self,
        output_names: Sequence[str] | None,
        feeds: Feeds,
        policy: str | Policy = "auto",
        *,
        then: Callable[[list[Any]], Any] | None = None,
    ) -> list[Any]:
        """What `run` would return for each feed, in order.

        Args:
            output_names: the outputs wanted, or None for all.
            feeds: for each part, its arrays by input name.
            policy: "auto" chooses batches, order and threads from measured costs; its first call measures
                them. "proportional", "one" and "equal" run each part alone, with threads from `allocate`.
                Your own is a function `policy(sizes, cores, job)`; see `Job`.
            then: applied to each part's outputs on the core that made them; its results are returned in
                their place, so that large outputs do not pile up. It must not call this session.

        Returns:
            For each feed the list of its outputs, or what `then` made of it.
        """
        return self._prun(output_names, feeds, policy, then)[0]

    def trace(
        self, output_names: Sequence[str] | None, feeds: Feeds, policy: str | Policy = "auto"
    ) -> pd.DataFrame:
        """Run the feeds and say how: a row for each call of the model.

        The columns are `parts`, `threads`, `cores` (numbered shares of the budget; threads are not pinned),
        `start_ms`, `end_ms`, `padding` (the share of the batch that is fill) and `merging` (what a policy
        may merge, or why it may not).
        """
        import pandas as pd

        spans = self._prun(output_names, feeds, policy, then=lambda _: None)[1]
        merging = self._merger.status(self._signature.output_names(output_names))
        rows = [
            (
                [part.index for part in step.parts],
                step.threads,
                list(cores),
                start_ms,
                end_ms,
                1 - sum(part.size for part in step.parts) / (step.rows * step.width),
                merging if policy == "auto" or callable(policy) else f"never: policy {policy}",
            )
            for step, cores, start_ms, end_ms in spans
        ]
        columns = ["parts", "threads", "cores", "start_ms", "end_ms", "padding", "merging"]
        return pd.DataFrame(rows, columns=columns)

    def calibrate(self, feeds: Feeds, output_names: Sequence[str] | None = None) -> None:
        """Measure the costs afresh on typical feeds, ahead of the first `prun` or after a busy spell."""
        if not (parts := self._signature.parts(feeds)):
            raise WorkbenchError("calibrate needs at least one feed.")
        _ = self._job(parts, self._signature.output_names(output_names), afresh=True).costs

    def _prun(
        self, output_names: Any, feeds: Feeds, policy: str | Policy, then: Callable[[list[Any]], Any] | None
    ) -> tuple[list[Any], list[Span]]:
        policy = checked_policy(policy)
        outputs = self._signature.output_names(output_names)
        parts = self._signature.parts(feeds)
        if policy is auto and len(parts) == 1:  # planning would add a tenth to a short run
            costs, (part,) = self._calibration.model if self._calibration.covers([parts]) else None, parts
            threads = costs.fastest_threads(part.rows, part.width) if costs else self.cores
            steps, at_once = [Step((part,), threads)], self.cores
        else:
            steps, at_once = planned(policy, self._job(parts, outputs), self.cores)
        results: list[Any] = [None] * len(parts)

        def run_step(step: Step) -> None:
            with self._pool.borrow(step.threads) as session:
                shares = self._run_batch(session, step.parts, outputs)
            for part, share in zip(step.parts, shares, strict=True):
                results[part.index] = share if then is None else then(share)

        budget = self._budget if at_once == self.cores else CoreBudget(at_once)
        return results, dispatch(steps, run_step, budget, self._helpers)

    def _job(self, parts: list[Part], outputs: Outputs, afresh: bool = False) -> Job:
        """Which parts may be merged, and at what cost. Both are measured if asked for, and remembered."""
        found: list[list[Part]] = []

        def families() -> list[list[Part]]:
            with self._learning:
                found[:] = found or self._merger.families(parts, outputs, self._run_trial)
                return found

        def is_measured() -> bool:
            return self._calibration.model is not None and self._calibration.covers(found or families())

        def costs() -> CostModel:
            families()
            with self._learning:
                if self._calibration.model and is_measured() and not afresh:
                    return self._calibration.model
                return self._calibration.measure(found, partial(self._time_ms, outputs=outputs), afresh)

        return Job(parts, families, costs, is_measured)

    def _run_batch(self, session: Any, batch: Batch, outputs: Outputs) -> list[Any]:
        if len(batch) > 1:
            with suppress(Exception):  # alone, the parts either work or show which is at fault
                return self._merger.split(batch, outputs, session.run(outputs, self._merger.join(batch)))
        shares = []
        for part in batch:
            try:
                shares.append(session.run(outputs, part.feed))
            except Exception as error:
                shapes = {name: getattr(value, "shape", "?") for name, value in part.feed.items()}
                raise WorkbenchError(f"Part {part.index}: the model failed on {shapes}: {error}") from error
        return shares

    def _run_trial(self, outputs: Outputs, feed: Feed) -> list[Any]:
        cores = self._budget.take(1)
        try:
            return self._pool.single.run(outputs, feed)
        finally:
            self._budget.give_back(cores)

    def _time_ms(self, batch: Batch, threads: int, outputs: Outputs) -> float:
        """A run's time with copies of it on the other cores, since cores share caches and memory."""
        times_ms = []

        def run_step(step: Step) -> None:
            with self._pool.borrow(threads) as session:
                start_s = perf_counter()
                self._run_batch(session, step.parts, outputs)
                times_ms.append(1e3 * (perf_counter() - start_s))

        copies = self.cores if threads == 1 else min(self.cores // threads, _MOST_WIDE_COPIES)
        dispatch([Step(batch, threads)] * copies, run_step, self._budget, self._helpers)
        return mean(times_ms)
