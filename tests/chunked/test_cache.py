import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest

from workbench import WorkbenchError
from workbench.chunked import Session, cache, prepared
from workbench.chunked.cache import cached_folder
from workbench.chunked.calibration import Calibration
from workbench.core.files import sha256_of


def entries(cache):
    return sorted(path for path in (cache / "prepared").iterdir() if path.is_dir())


def test_a_model_is_prepared_once_even_by_several_threads_at_once(fresh_cache):
    builds = []

    def build(folder):
        builds.append(folder)
        (folder / "file").write_text("whole")

    with ThreadPoolExecutor(4) as callers:
        (folder,) = set(callers.map(lambda _: cached_folder("prepared", "key", build), range(8)))
    assert len(builds) == 1
    assert (folder / "file").read_text() == "whole"


def test_a_killed_build_leaves_no_entry_and_the_next_starts_clean(fresh_cache):
    script = """import os
from workbench.chunked.cache import cached_folder
cached_folder("prepared", "key", lambda folder: ((folder / "half").touch(), os._exit(9)))"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert [path.suffix for path in entries(fresh_cache)] == [".partial"]
    folder = cached_folder("prepared", "key", lambda folder: (folder / "whole").touch())
    assert entries(fresh_cache) == [folder]
    assert not (folder / "half").exists()


def flip_bytes(path):
    content = bytearray(path.read_bytes())
    content[2:6] = b"\x7f\x7f\x7f\x7f"
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin", "checksums.json"])
@pytest.mark.parametrize(
    "damage", [flip_bytes, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
def test_a_damaged_entry_is_rebuilt(
    name, damage, fresh_cache, token_model, token_feeds, assert_as_onnxruntime
):
    path, feeds = token_model(), token_feeds([300])
    Session(path)
    damage(entries(fresh_cache)[0] / name)
    assert_as_onnxruntime(Session(path).prun(None, feeds), path, feeds)


def test_a_large_file_is_hashed_again_only_after_a_write_even_one_that_keeps_its_size_and_time(
    fresh_cache, tmp_path, monkeypatch
):
    hashed, path = [], tmp_path / "weights"
    monkeypatch.setattr(cache, "sha256_of", lambda path: hashed.append(path) or sha256_of(path))
    monkeypatch.setattr(cache.time, "time_ns", lambda: 2**62)
    path.write_bytes(bytes(2**21))
    assert cache.digest(path) == cache.digest(path) == sha256_of(path)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        flip_bytes(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.digest(path) == sha256_of(path)
    assert len(hashed) == 2


def test_a_changed_model_or_runtime_is_prepared_anew(
    fresh_cache, token_model, token_feeds, monkeypatch, assert_as_onnxruntime
):
    Session(token_model(seed=0))
    path, feeds = token_model(seed=1), token_feeds([5])
    assert_as_onnxruntime(Session(path).prun(None, feeds), path, feeds)
    monkeypatch.setattr(onnxruntime, "__version__", "99")
    Session(path)
    assert len(entries(fresh_cache)) == 3


def test_weights_in_a_file_of_their_own_count_as_the_model(token_model, token_feeds, assert_as_onnxruntime):
    path, feeds = token_model(), token_feeds([300])
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    weights = path.with_name("weights")
    Session(path)
    weights.write_bytes((2 * np.frombuffer(weights.read_bytes(), np.float32)).tobytes())
    assert_as_onnxruntime(Session(path).prun(None, feeds), path, feeds)
    weights.unlink()
    with pytest.raises(WorkbenchError, match="weights, which is missing"):
        Session(path)


def test_weights_that_the_runtime_packs_out_of_alignment_are_saved_unpacked(
    fresh_cache, token_model, token_feeds, monkeypatch, assert_as_onnxruntime
):
    def misaligning(*arguments, optimized_model_filepath="", **options):
        session = open_session(*arguments, optimized_model_filepath=optimized_model_filepath, **options)
        if optimized_model_filepath:
            model = onnx.load(optimized_model_filepath, load_external_data=False)
            for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
                if entry.key.startswith("prepacked"):
                    entry.value = re.sub(r"\|\d+;", "|32;", entry.value)
                    moved.append(entry.value)
            Path(optimized_model_filepath).write_bytes(model.SerializeToString())
        return session

    open_session, moved = prepared.onnxruntime_session, []
    monkeypatch.setattr(prepared, "onnxruntime_session", misaligning)
    path, feeds = token_model(), token_feeds([5])
    session = Session(path)
    assert moved
    assert b"prepacked" not in (entries(fresh_cache)[0] / "model.onnx").read_bytes()
    assert_as_onnxruntime(session.prun(None, feeds), path, feeds)


def test_a_session_outlives_the_clearing_of_the_cache(
    fresh_cache, token_model, token_feeds, assert_as_onnxruntime
):
    path, feeds = token_model(), token_feeds([5, 5])
    session = Session(path, 4)
    shutil.rmtree(fresh_cache)
    assert_as_onnxruntime(session.prun(None, feeds, "equal"), path, feeds)


def test_a_cache_that_cannot_be_written_is_a_warning(token_model, token_feeds, monkeypatch):
    path = token_model()
    monkeypatch.setenv("WORKBENCH_CACHE", str(path / "below a file"))
    with pytest.warns(UserWarning, match="Cannot write"):
        assert len(Session(path).prun(None, token_feeds([3, 4]))) == 2


@pytest.mark.parametrize(
    "keep", [lambda content: b"", lambda content: content[:999], lambda content: b"<html>"]
)
def test_a_damaged_model_is_named(keep, token_model):
    path = token_model()
    path.write_bytes(keep(path.read_bytes()))
    with pytest.raises(WorkbenchError, match=r"model\.onnx is damaged"):
        Session(path)


def test_a_model_that_the_runtime_refuses_is_named_and_leaves_no_entry(fresh_cache, save_model):
    with pytest.raises(WorkbenchError, match=r"cannot load .*model\.onnx.*Nonsense"):
        Session(save_model("g (float[n] x) => (float[n] y) { y = Nonsense(x) }"))
    assert entries(fresh_cache) == []


def test_costs_are_measured_once_and_again_for_new_sizes_or_after_damage(
    fresh_cache, token_model, token_feeds, monkeypatch
):
    measured, measure = [], Calibration.measure
    monkeypatch.setattr(Calibration, "measure", lambda *arguments: measured.append(1) or measure(*arguments))

    def measurements_after(lengths):
        Session(token_model()).prun(None, token_feeds(lengths))
        return len(measured)

    assert [measurements_after(job) for job in ([8, 20], [9, 30], [9, 400], [300, 8])] == [1, 1, 2, 2]
    (stored,) = (fresh_cache / "costs").iterdir()
    for count, junk in enumerate(["{", "[]", '{"samples": [[1, 1, 1, -1]], "sizes": [1, 999]}'], 3):
        stored.write_text(junk)
        assert measurements_after([8, 20]) == count


def own_memory_bytes(cache):
    """Anonymous pages and mapped cache files. Libraries are left out: their PSS moves with other programs."""
    maps = psutil.Process().memory_maps()
    return sum(
        area.pss if Path(area.path).is_relative_to(cache.resolve()) else area.anonymous for area in maps
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports PSS")
def test_further_thread_counts_share_the_weights(fresh_cache, save_model):
    weight = np.random.default_rng(0).random((4096, 4096), np.float32)
    session = Session(
        save_model("g (float[n, 4096] x) => (float[n, 4096] y) { y = MatMul(x, w) }", w=weight), 4
    )
    jobs = [[{"x": np.ones((n, 4096), np.float32)} for n in rows] for rows in ([4], [3, 1], [2, 2])]
    session.prun(None, jobs[1], "one")
    before = own_memory_bytes(fresh_cache)
    for feeds in jobs:
        session.prun(None, feeds, "proportional")
    assert own_memory_bytes(fresh_cache) - before < weight.nbytes / 4
