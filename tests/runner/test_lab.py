"""`workbench lab`, down to real JupyterLab in headless Chromium."""

import re
import shutil
import time

import nbformat
import pandas as pd
import psutil
import pytest
import requests
from playwright.sync_api import expect, sync_playwright

import workbench
from workbench.core.scorecard import Claim, scorecard
from workbench.runner import lab
from workbench.runner.lab import copy_notebooks
from workbench.runner.report.page import write_report
from workbench.runner.studies import START, edited_copy, find_studies, shipped_notebooks

RUN_ALL_MS = 400_000
OUTPUTS = """root => [...root.querySelectorAll('img, .widget-html-content, .jp-OutputArea')]
    .map(node => node.src || node.innerHTML).join()"""


def test_copies_follow_a_release_unless_edited(tmp_path, monkeypatch):
    shipped, copies, said = {name: tmp_path / f"{name}.ipynb" for name in "abc"}, tmp_path / "notebooks", []
    monkeypatch.setattr(lab, "shipped_notebooks", lambda: shipped)

    def release(text):
        for path in shipped.values():
            path.write_text(text)
        copy_notebooks(copies, said.append)
        return [(copies / path.name).read_text() for path in shipped.values()]

    copies.mkdir()
    (copies / "c.ipynb").write_text("mine from before")
    assert release("one") == ["one", "one", "mine from before"]
    (copies / "b.ipynb").write_text("edited")
    assert release("one") == ["one", "edited", "mine from before"]
    assert release("two") == ["two", "edited", "mine from before"]
    assert any("Kept your" in text and "b.ipynb" in text for text in said)


def test_running_by_name_notices_an_edited_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (study,), copy = find_studies([START]), tmp_path / "notebooks/start.ipynb"
    copy_notebooks(copy.parent, print)
    assert edited_copy(study) is None
    copy.write_text(copy.read_text().replace("seed = 0", "seed = 1"))
    assert edited_copy(study).absolute() == copy


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[loopback_only, "--no-proxy-server"]
        )
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
        browser.close()


def move(widget):
    """Move a widget's first slider one step, or else choose its first list's next entry."""
    slider = widget.locator(".noUi-handle").first
    if slider.count():
        is_at_end = slider.get_attribute("aria-valuenow") == slider.get_attribute("aria-valuemax")
        slider.press("ArrowLeft" if is_at_end else "ArrowRight")
    else:
        choice = widget.locator("select").first
        choice.select_option(index=choice.evaluate("list => (list.selectedIndex + 1) % list.length"))


def test_the_server_listens_on_loopback_behind_a_token(tmp_path, start_lab):
    server = start_lab(tmp_path)
    connections_of = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections
    listening = [link for link in connections_of(psutil.Process(server["pid"])) if link.status == "LISTEN"]
    assert {link.laddr.ip for link in listening} == {"127.0.0.1"}
    with requests.Session() as client:
        client.trust_env = False
        address = f"{server['url']}api/contents/notebooks/{START}.ipynb"
        assert client.get(address).status_code == 403
        assert client.get(address, params={"token": server["token"]}).status_code == 200


def test_the_report_is_readable_on_a_phone_and_usable_in_jupyterlab(tmp_path, start_lab, page):
    run = workbench.start_run("demo", {}, out=tmp_path / "runs")
    run.table("headline", pd.DataFrame({f"column_{n}": [n] for n in range(30)}))
    claim = Claim(
        claim="A long claim " * 9, published=2, source="Table 1", ours=1, unit="x", verdict="missed"
    )
    run.table("scorecard", scorecard([claim]))
    exported = f"exports/demo/{run.finish().name}/headline.csv"
    report = write_report(tmp_path / "runs").page

    page.goto(report.as_uri())
    with page.expect_download() as download:
        page.get_by_title(exported).click()
    assert download.value.path().read_bytes() == (report.parent / exported).read_bytes()
    expect(page.get_by_text(exported)).to_be_hidden()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    verdict = page.locator(".claim .verdict").bounding_box()
    assert verdict["x"] + verdict["width"] < 360

    page.set_viewport_size({"width": 1400, "height": 700})
    server = start_lab(tmp_path)
    page.goto(f"{server['url']}lab/tree/runs/report.html?token={server['token']}")
    viewer = page.frame_locator(".jp-HTMLViewer iframe")
    expect(viewer.get_by_text("viewer blocks downloads")).to_be_visible(timeout=120_000)
    expect(viewer.get_by_title(exported)).to_be_hidden()
    viewer.get_by_role("link", name="Runs", exact=True).click()
    expect(viewer.get_by_text(exported)).to_be_in_viewport()
    page.screenshot(path=tmp_path / "report.png")


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_notebooks())
def test_a_notebook_runs_in_jupyterlab_and_its_widgets_answer(tmp_path, start_lab, page, name):
    folder = tmp_path / "mes études"
    (folder / "notebooks").mkdir(parents=True)
    notebook = nbformat.read(shipped_notebooks()[name], 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('scale = "quick"', 'scale = "smoke"')
    nbformat.write(notebook, folder / f"notebooks/{name}.ipynb")

    server = start_lab(folder)
    place = "" if name == START else f"lab/tree/notebooks/{name}.ipynb"
    page.goto(f"{server['url']}{place}?token={server['token']}")
    expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible(timeout=120_000)
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('[data-command="runmenu:run-all"]').click()
    last_prompt = page.locator(".jp-CodeCell .jp-InputPrompt").last.filter(has_text=re.compile(r"\d"))
    errors = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]', has_text="Traceback")
    expect(last_prompt.or_(errors).first).to_be_attached(timeout=RUN_ALL_MS)
    assert errors.all_inner_texts() == []
    red = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]').all_inner_texts()
    assert [text for text in red if not text.strip() or "%|" in text] == []  # what a progress bar leaves

    places = [i for i, cell in enumerate(notebook.cells) if "skip-execution" in cell.metadata.get("tags", [])]
    assert places
    for place in places:
        widget = page.locator(".jp-Cell").nth(place).locator(".jupyter-widgets").first
        widget.scroll_into_view_if_needed()
        page.wait_for_timeout(1000)  # for its first drawing to arrive
        cut = "labels => labels.filter(l => l.scrollWidth > l.clientWidth).map(l => l.textContent)"
        assert widget.locator(".widget-label").evaluate_all(cut) == []
        before, began = widget.evaluate(OUTPUTS), time.monotonic()
        move(widget)
        while widget.evaluate(OUTPUTS) == before:
            assert time.monotonic() < began + 60
        print(f"{name}: the widget of cell {place} answered in {time.monotonic() - began:.2f} s")

    height = page.locator(".jp-Notebook .jp-WindowedPanel-viewport").evaluate("node => node.scrollHeight")
    page.set_viewport_size({"width": 1400, "height": min(height + 200, 16_000)})
    page.locator(".jp-Cell").first.scroll_into_view_if_needed()
    page.wait_for_timeout(500)
    page.screenshot(path=tmp_path / f"{name}.png")  # to look at: pytest --basetemp FOLDER
    (run,) = (folder / "results/runs" / name).iterdir()
    manifest = workbench.load_run(run).manifest
    assert (manifest["status"], manifest["parameters"]["scale"]) == ("complete", "smoke")
