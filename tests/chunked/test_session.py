import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from workbench import WorkbenchError
from workbench.chunked import Session, prepared
from workbench.chunked.pool import MAX_WIDE_SESSIONS
from workbench.core import machine

POLICIES = ["auto", "proportional", "one", "equal"]
PAD = {"ids": 0, "mask": 0}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("cores", [1, 2, 5])
def test_results_are_onnxruntimes_in_order(policy, cores, token_model, token_feeds, assert_as_onnxruntime):
    path = token_model()
    session = Session(path, cores, pad=PAD)
    for feeds in ([], token_feeds([9]), token_feeds([3, 200, 17]), token_feeds([5, 32, 5, 1, 80, 6, 32], 2)):
        assert_as_onnxruntime(session.prun(None, iter(feeds), policy), path, feeds)
        assert_as_onnxruntime(session.prun(["pooled"], feeds, policy), path, feeds, ["pooled"])


def test_the_callers_feeds_and_model_are_left_unchanged(token_model, token_feeds):
    path, feeds = token_model(), token_feeds([4, 9, 4])
    content = path.read_bytes()
    Session(path, pad=PAD).prun(None, feeds)
    np.testing.assert_equal(feeds, token_feeds([4, 9, 4]))
    assert path.read_bytes() == content


def test_lists_take_the_models_type_and_then_maps_each_result(token_model):
    feeds = [{"ids": [[1, 2, 3]], "mask": [[1, 1, 1]]}, {"ids": [[4]], "mask": [[1]]}]
    shapes = Session(token_model()).prun(["states"], feeds, then=lambda outputs: outputs[0].shape)
    assert shapes == [(1, 3, 32), (1, 1, 32)]


def test_parts_run_at_once_each_with_its_own_thread_count(token_model, token_feeds):
    session, feeds = Session(token_model(), cores=16), token_feeds([16, 64, 256])
    meeting = threading.Barrier(3, timeout=20)
    assert sorted(session.prun(None, feeds, "proportional", then=lambda _: meeting.wait())) == [0, 1, 2]
    trace = session.trace(None, feeds, "proportional")
    assert {row.parts[0]: row.threads for row in trace.itertuples()} == {0: 1, 1: 3, 2: 12}


class Watch:
    """Counts the real sessions that are alive, and the threads of those that are running."""

    def __init__(self, monkeypatch):
        self.alive, self.most_alive, self.running, self.most_running = weakref.WeakSet(), 0, 0, 0
        self._lock, self._open = threading.Lock(), prepared._open
        monkeypatch.setattr(prepared, "_open", self.open)

    def open(self, graph, threads):
        session = self._open(graph, threads)
        threads, reference = session.get_session_options().intra_op_num_threads, weakref.ref(session)

        def run(*arguments):
            self._count(threads)
            try:
                time.sleep(0.004 / threads**0.5)
                return type(reference()).run(reference(), *arguments)
            finally:
                self._count(-threads)

        session.run = run
        with self._lock:
            self.alive.add(session)
            self.most_alive = max(self.most_alive, len(self.alive))
        return session

    def _count(self, threads):
        with self._lock:
            self.running += threads
            self.most_running = max(self.most_running, self.running)


def test_auto_on_64_cores_never_runs_more_threads_even_for_several_callers(
    token_model, token_feeds, monkeypatch, assert_as_onnxruntime
):
    watch, path = Watch(monkeypatch), token_model()
    session = Session(path, cores=64, pad=PAD)
    jobs = [token_feeds(np.random.default_rng(count).integers(8, 64, count)) for count in (1, 2, 5, 40, 300)]
    with ThreadPoolExecutor(5) as callers:
        results = list(callers.map(lambda feeds: session.prun(None, feeds), jobs))
    for feeds, result in zip(jobs, results, strict=True):
        assert_as_onnxruntime(result, path, feeds)
    assert 32 <= watch.most_running <= 64


def test_sessions_stay_bounded_when_every_thread_count_is_asked_for(token_model, token_feeds, monkeypatch):
    watch = Watch(monkeypatch)
    session = Session(token_model(), cores=64)
    for lengths in [*([n, 64 - n] for n in range(1, 33)), [4] * 32]:
        session.prun(None, token_feeds(lengths), "proportional")
    assert 8 < watch.most_alive <= MAX_WIDE_SESSIONS + 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity mask")
def test_cores_come_from_the_affinity_mask(token_model):
    path, allowed = token_model(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert Session(path).cores == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_cores_come_from_the_cgroup_quota(token_model, monkeypatch):
    read = machine._read
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(
        machine, "_read", lambda p: "300000 100000" if str(p).endswith("cpu.max") else read(p)
    )
    assert Session(token_model()).cores == 3


ONES = np.ones((1, 4), np.int64)
BAD_FEEDS = [
    ({"idz": ONES, "mask": ONES}, "Part 2: Unknown input 'idz'"),
    ({"ids": ONES}, "Part 2: input 'mask' is missing"),
    ({"ids": ONES.astype(np.float32), "mask": ONES}, "Part 2: input 'ids' is float32; the model takes int64"),
    ({"ids": ONES[0], "mask": ONES}, r"Part 2: input 'ids' has shape \(4,\)"),
    ({"ids": [[1], [1, 2]], "mask": ONES}, "Part 2: input 'ids' is not an array"),
    ({"ids": ONES, "mask": ONES[:, :3]}, "Part 2: the model failed"),
    ({"ids": 999 * ONES, "mask": ONES}, "Part 2: the model failed"),
    (ONES, "Part 2: a feed is a dict"),
]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("bad", "message"), BAD_FEEDS)
def test_a_bad_part_is_named_and_the_session_goes_on(
    policy, bad, message, fresh_cache, eager_to_merge, token_model, token_feeds, assert_as_onnxruntime
):
    path, good = token_model(), token_feeds([4, 6, 4, 5])
    session = Session(path, 2, pad=PAD)
    for _ in ("before anything is learnt", "inside a merged batch"):
        with pytest.raises(WorkbenchError, match=message):
            session.prun(None, [*good[:2], bad, *good[2:]], policy)
        assert_as_onnxruntime(session.prun(None, good, policy), path, good)


def test_threads_share_a_session_while_some_of_them_fail(token_model, token_feeds, assert_as_onnxruntime):
    path = token_model()
    session = Session(path, 4, pad=PAD)

    def call(number):
        feeds, policy = token_feeds([3 + number, 40, 7]), POLICIES[number % 4]
        if number % 3:
            assert_as_onnxruntime(session.prun(None, feeds, policy), path, feeds)
        else:
            with pytest.raises(WorkbenchError, match="Part 3"):
                session.prun(None, [*feeds, {"ids": 999 * ONES, "mask": ONES}], policy)

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, range(48), timeout=60))


def test_an_interrupt_stops_the_job_and_frees_its_cores(token_model, token_feeds):
    session, finished = Session(token_model(), 2), []

    def interrupt(outputs):
        finished.append(outputs)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session.prun(None, token_feeds([4] * 50), "one", then=interrupt)
    assert len(finished) <= 2
    assert session.run(["pooled"], token_feeds([4])[0])[0].shape == (1, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path, feeds: Session(path, cores=0), "cores must be"),
        (lambda path, feeds: Session(path.read_bytes()), "onnx_path must be a file's path"),
        (lambda path, feeds: Session(path.with_name("none.onnx")), "Cannot read the model .*none.onnx"),
        (lambda path, feeds: Session("~models/a.onnx"), "no user's home folder"),
        (lambda path, feeds: Session(path, pad={"idz": 0}), "Unknown input to pad 'idz'"),
        (lambda path, feeds: Session(path, pad={"ids": 0.5}), "cannot be padded with 0.5"),
        (lambda path, feeds: Session(path, pad=["ids"]), "pad gives fill values"),
        (lambda path, feeds: Session(path).prun(["state"], feeds), "Did you mean 'states'"),
        (lambda path, feeds: Session(path).prun("states", feeds), "output_names must be a list"),
        (lambda path, feeds: Session(path).prun(None, feeds[0]), "feeds must be a list"),
        (lambda path, feeds: Session(path).prun(None, feeds, "fast"), "Unknown policy 'fast'"),
        (lambda path, feeds: Session(path).calibrate([]), "at least one feed"),
    ],
)
def test_bad_arguments_are_named(call, message, token_model, token_feeds):
    with pytest.raises(WorkbenchError, match=message):
        call(token_model(), token_feeds([4]))


def test_importing_loads_no_optional_package_and_a_missing_one_is_named(token_model, fresh_cache):
    script = """import sys
from workbench import chunked
assert not {"onnx", "onnxruntime", "torch", "transformers", "rapidocr", "PIL"} & set(sys.modules)
sys.modules["onnx"] = None
chunked.Session(sys.argv[1])"""
    done = subprocess.run([sys.executable, "-c", script, token_model()], capture_output=True, text=True)
    assert "WorkbenchError: Cannot import onnx" in done.stderr
    assert "To install the chunked extra" in done.stderr


BRANCHING = """g (float[n, 2] x) => (float[n, 2] y) {
  total = ReduceSum<keepdims = 0>(x)
  zero = Constant<value_float = 0.0>()
  positive = Greater(total, zero)
  y = If(positive) <
    then_branch = a () => (float[n, 2] p) { two = Constant<value_float = 2.0>() p = Mul(x, two) },
    else_branch = b () => (float[n, 2] q) { q = Abs(x) }>
}"""


def test_a_graph_with_branches_runs_even_where_the_runtime_cannot_save_it(
    save_model, fresh_cache, monkeypatch
):
    def as_before_1_31(*arguments, **options):
        if "optimized_model_filepath" in options:
            raise RuntimeError("initializer name is not unique")
        return open_session(*arguments, **options)

    open_session, path = prepared.onnxruntime_session, save_model(BRANCHING)
    monkeypatch.setattr(prepared, "onnxruntime_session", as_before_1_31)
    session, feeds = Session(path, 4), [{"x": [[1.0, 3.0]]}, {"x": [[-1.0, -3.0]]}]
    assert [y.tolist() for (y,) in session.prun(None, feeds, "equal")] == [[[2, 6]], [[1, 3]]]
    save_model(BRANCHING.replace("2.0", "5.0"))
    with pytest.raises(WorkbenchError, match="has changed"):
        session.run(None, feeds[0])
