import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import workbench
from workbench import WorkbenchError
from workbench.core import catalogue
from workbench.core.catalogue import DataFile, Dataset, DataUnavailableError

CONTENT = b"0,1\n" * 5000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/absent":
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write({"/good": CONTENT, "/short": CONTENT[:99], "/wrong": CONTENT[::-1]}[self.path])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def dataset(name):
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        file = DataFile(f"toy/{name}.csv", len(CONTENT), hashlib.sha256(CONTENT).hexdigest(), url)
        return Dataset(name, "A toy", "MIT", "Nobody", (file,))

    datasets = {name: dataset(name) for name in ("good", "short", "wrong", "absent")}
    monkeypatch.setattr(catalogue, "catalogue", lambda: datasets)
    monkeypatch.setattr(catalogue, "_unreachable_hosts", set())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("WORKBENCH_OFFLINE")
    monkeypatch.delenv("WORKBENCH_DATA", raising=False)
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_is_announced_cached_and_mended(server, capsys):
    (path,) = catalogue.fetch("good")
    assert "Downloading good" in capsys.readouterr().err
    assert catalogue.fetch("GOOD") == [path]
    assert server.requests == ["/good"]
    path.write_bytes(b"damaged")
    assert catalogue.fetch("good")[0].read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("name", "cause"), [("short", "cut short"), ("wrong", "wrong SHA-256"), ("absent", "404")]
)
def test_a_bad_download_leaves_nothing(server, private_cache, name, cause):
    with pytest.raises(DataUnavailableError, match=cause):
        catalogue.fetch(name)
    assert not [path for path in private_cache.rglob("*") if path.is_file()]


def test_a_server_that_is_gone_is_named(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataUnavailableError, match="could not be reached"):
        catalogue.fetch("good")


def test_offline_forbids_the_download(server, monkeypatch):
    monkeypatch.setenv("WORKBENCH_OFFLINE", "1")
    with pytest.raises(DataUnavailableError, match=r"WORKBENCH_OFFLINE.*workbench data fetch good"):
        catalogue.fetch("good")
    assert server.requests == []


def test_a_run_records_the_data_that_it_did_without(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DATA", str(tmp_path / "mistyped"))
    run = workbench.start_run("demo", {}, out=tmp_path)
    catalogue.fetch("good")
    with pytest.raises(DataUnavailableError, match="mistyped, which is not a folder"):
        catalogue.fetch("absent")
    data = workbench.load_run(run.finish()).manifest["data"]
    assert data == {"good": catalogue.dataset_named("good").sha256, "absent": "absent"}


def test_the_users_folder_comes_first_and_is_never_replaced(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DATA", str(tmp_path))
    path = tmp_path / "toy/good.csv"
    path.parent.mkdir()
    path.write_bytes(CONTENT)
    assert catalogue.fetch("good") == [path]
    path.write_bytes(b"edited")
    with pytest.raises(WorkbenchError, match="not the catalogue's file"):
        catalogue.fetch("good")
    assert (path.read_bytes(), server.requests) == (b"edited", [])


def test_the_shipped_catalogue_is_whole():
    for dataset in catalogue.catalogue().values():
        assert dataset.licence and dataset.citation
        assert all(len(file.sha256) == 64 and file.url[:8] in ("https://", "") for file in dataset.files)
    with pytest.raises(WorkbenchError, match="Did you mean 'cora'"):
        catalogue.fetch("kora")
