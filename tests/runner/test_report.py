import ast
import base64
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench
from workbench import WorkbenchError
from workbench.core.claims import paper_claims
from workbench.core.scorecard import Claim, scorecard
from workbench.core.style import new_figure
from workbench.runner.finding import checked_run
from workbench.runner.guides import Guide, shipped_guide
from workbench.runner.report import page
from workbench.runner.report.page import write_report
from workbench.runner.report.reproduction import lead_pct
from workbench.runner.report.verdicts import findings_of, scorecard_cells
from workbench.runner.studies import find_studies, shipped_notebooks

RECORDS = Path(__file__).parents[2] / "results/reference"
AWKWARD = r"</table><script>x()</script> {{ 7*7 }} \input{x} 50% a_b & $ # ~ ^ é"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_data(self, data):
        self.text += f"{data}\t"

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def make_run(out, ours=2.5, scale="quick", label="plain", figure=False, finish=True):
    run = workbench.start_run("demo", {"scale": scale, "label": label}, out=out)
    run.table("headline", pd.DataFrame({"label": [label], "speedup": [ours]}), label)
    run.table("details", pd.DataFrame({"n": [2**60 + 1]}))
    if figure:
        picture = new_figure(2, 1)
        picture.subplots().plot([1, 2])
        run.figure("curve", picture, label)
    verdict = "met" if ours > 2 else "missed"
    claim = Claim(
        claim="Twice as fast",
        published=2,
        source="Table 9",
        ours=ours,
        unit="x",
        verdict=verdict,
        reason=label,
    )
    run.table("scorecard", scorecard([claim]))
    return run.finish() if finish else run.folder


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_the_page_stands_alone_and_users_text_stays_text(tmp_path):
    folder = make_run(tmp_path, label=AWKWARD, figure=True)
    shown = Page(write_report(tmp_path).page)
    assert shown.text.index("Twice as fast") < shown.text.index("headline")
    assert AWKWARD in shown.text
    assert workbench.load_run(folder).manifest["machine"]["cpu"] in shown.text
    assert str(2**60 + 1) in shown.text
    assert not {"script", "link", "iframe"} & {tag for tag, _ in shown.tags}
    links = [value for _, found in shown.tags for name, value in found.items() if name in ("href", "src")]
    assert all(link.startswith(("data:", "#")) for link in links)

    exports = tmp_path / "exports/demo" / folder.name
    downloads = {found["download"]: found["href"] for _, found in shown.tags if "download" in found}
    for name in ("headline.csv", "headline.tex", "curve.png", "curve.pdf"):
        assert (
            base64.b64decode(downloads[f"demo-{folder.name}-{name}"].partition(",")[2])
            == (exports / name).read_bytes()
        )
    assert pd.read_csv(exports / "headline.csv").label[0] == AWKWARD


def test_merged_machines_stay_apart_and_the_largest_scale_leads(tmp_path):
    make_run(tmp_path / "a", 3.25, "paper")
    make_run(tmp_path / "a", 7.75, "smoke")
    other = make_run(tmp_path / "b", 1.25)
    edit_manifest(other, lambda manifest: manifest["machine"].update(id="other", cpu="Other CPU"))
    both = tmp_path / "moved é"
    for source, target in (("a", "."), ("b", "."), ("b", "copied twice")):
        shutil.copytree(tmp_path / source, both / target, dirs_exist_ok=True)
    write_report(both)
    report = write_report(both)  # its own exports are no runs
    assert (report.runs, report.passed_over) == (3, {})
    opening, _, rest = Page(report.page).text.partition("What differs")
    assert all(text in opening for text in ("3.25", "1.25", "Other CPU", "missed", "2 machines"))
    assert "7.75" not in opening
    assert "7.75" in rest
    assert "timings mean nothing" in rest


DAMAGE = {
    "manifest.json is damaged": lambda folder: (folder / "manifest.json").write_text("{"),
    "has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "details.csv does not match": lambda folder: (folder / "tables/details.csv").write_text("n\n1\n"),
    "curve.pdf is missing": lambda folder: (folder / "figures/curve.pdf").unlink(),
    "curve.png is cut short": lambda folder: (folder / "figures/curve.png").write_bytes(b"\x89PNG"),
    "outside it": lambda folder: edit_manifest(
        folder, lambda m: m["figures"]["curve"].update(png="../x.png")
    ),
    "name may hold": lambda folder: edit_manifest(folder, lambda m: m.update(study="../up")),
    "upgrade": lambda folder: edit_manifest(folder, lambda m: m.update(format=99)),
    "unfinished": lambda folder: edit_manifest(folder, lambda m: m.update(status="running")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_run_is_named_and_passed_over(tmp_path, cause):
    make_run(tmp_path)
    damaged = make_run(tmp_path, 7.75, figure=True)
    DAMAGE[cause](damaged)
    report = write_report(tmp_path)
    assert (report.runs, list(report.passed_over)) == (1, [damaged])
    text = Page(report.page).text
    assert damaged.name in text
    assert cause in text
    assert "7.75" not in text


def places_in(value, place=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [found for key, child in children for found in [(*place, key), *places_in(child, (*place, key))]]


@pytest.mark.slow
@given(data=st.data(), junk=st.sampled_from([None, 5, "x", [], {}, ["x"], {"x": 1}]))
def test_no_damage_to_a_manifest_stops_the_report(tmp_path_factory, data, junk):
    root = tmp_path_factory.mktemp("runs")
    make_run(root)

    def spoil(manifest):
        manifest["versions"] = {"python": "3"}
        *way, last = data.draw(st.sampled_from(places_in(manifest)))
        for key in way:
            manifest = manifest[key]
        manifest[last] = junk

    edit_manifest(make_run(root), spoil)
    report = write_report(root)
    assert report.runs >= 1
    assert report.runs + len(report.passed_over) == 2


def test_a_large_folder_keeps_every_runs_headline(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_FULL_RUNS_BYTES", 1)
    for ours in (3.25, 7.75):
        make_run(tmp_path, ours, figure=True)
    shown = Page(write_report(tmp_path).page)
    assert all(text in shown.text for text in ("3.25", "7.75", "are left out"))
    assert len(list(tmp_path.glob("exports/demo/*/curve.png"))) == 1


def test_nothing_of_the_users_is_overwritten(tmp_path, monkeypatch):
    folder = make_run(tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(WorkbenchError, match="is kept"):
        write_report(folder)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert write_report(folder, tmp_path / "elsewhere").runs == 1
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", "tables"]


def test_the_command_names_what_it_passed_over(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "is not a folder" in command("report")[1]
    assert "Did you mean ~/results?" in command("report", "~results")[1]
    assert command("report", "x" * 300)[0] == 2
    unfinished = make_run(tmp_path / "results/runs", finish=False)
    assert command("report")[0] == 2
    make_run(tmp_path / "results/runs")
    code, output = command("report")
    assert code == 0
    assert f"{unfinished.name}: unfinished" in output
    assert "report.html" in output


def test_the_opening_counts_each_papers_claims_and_no_target(tmp_path):
    def claim(paper, verdict, **figures):
        origin = "paper" if paper else "target"
        facts = {"claim": f"{paper} {verdict}", "source": "s", "unit": "x", "ours": 1.5} | figures
        return Claim(origin=origin, paper=paper, verdict=verdict, **facts)

    run = workbench.start_run("demo", {}, out=tmp_path)
    claims = [claim("Alpha", "met"), claim("Beta", "missed", published=2), claim("Beta", "missed")]
    run.table("scorecard", scorecard([*claims, *[claim("", "met")] * 5]))
    run.finish()
    opening = " ".join(Page(write_report(tmp_path).page).text.partition("Of the papers'")[2].split())
    assert opening.startswith("3 claims: 1 met 2 missed")
    assert "Alpha demo 1 met Beta demo 2 missed" in opening
    assert "counted apart: 5 met" in opening
    assert pd.read_csv(tmp_path / "exports/reproduction.csv").missed.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("row", "shown", "lead"),
    [
        ({"published": 1.6, "ours": 1.3, "unit": "x"}, ("1.6x", "1.3x"), -50),
        ({"published": 5, "ours": 6, "unit": "%", "verdict": "missed"}, ("5%", "6%"), -20),
        ({"published": 5, "ours": 4, "unit": "%"}, ("5%", "4%"), float("nan")),
        (
            {"published": 4.0, "ours": 3.0, "unit": "phones", "rule": "at least 4"},
            ("4 phones", "3 phones"),
            -25,
        ),
        ({"published": 0.0963018773201, "ours": -0.0, "unit": "%", "rule": "±"}, ("0.0963%", "0%"), -100),
        ({"published": 10, "ours": 5, "unit": "s", "rule": "at most 10"}, ("10 s", "5 s"), 50),
        ({"published": 1, "ours": 0.9996, "unit": "x"}, ("1x", "0.9996x"), -0.04),
    ],
)
def test_a_claims_digits_and_its_place_in_the_plot(tmp_path, row, shown, lead):
    run = workbench.start_run("demo", {}, out=tmp_path)
    run.table(
        "scorecard",
        scorecard([Claim(claim="c", source="Table 1", **{"verdict": "met"} | row)]).assign(mine="kept"),
    )
    (finding,) = findings_of(checked_run(run.finish()), Guide(""))
    assert (finding.published, finding.ours) == shown
    assert lead_pct(finding, "ours") == pytest.approx(lead, nan_ok=True)
    assert scorecard_cells([finding]).rows[0][-1] == "kept"


@pytest.mark.parametrize("study", shipped_notebooks())
def test_a_record_names_its_papers_and_explains_each_miss(study):
    guide = shipped_guide(study)
    findings = findings_of(checked_run(RECORDS / study), guide)
    assert {each.paper for each in findings if each.origin == "paper"} == set(guide.papers)
    missed = [each for each in findings if each.verdict == "missed"]
    assert [each.claim for each in missed if not (each.rule and each.cause)] == []
    assert {each.cause for each in missed} == set(guide.causes.values())


@pytest.mark.parametrize("study", shipped_notebooks())
def test_every_figure_of_a_notebook_has_a_caption(study):
    calls = ast.walk(ast.parse(find_studies([study])[0].code))
    saved = [call for call in calls if isinstance(call, ast.Call) and ast.unparse(call.func) == "run.figure"]
    assert saved and all(len(call.args) == 3 for call in saved)


def test_small_runs_say_that_they_judge_nothing_and_quote_the_record(tmp_path, command):
    run = workbench.start_run("chunked", {"scale": "quick"}, out=tmp_path)
    run.table("scorecard", scorecard(paper_claims("workbench.chunked.study", {}, "too small")))
    run.finish()
    lines = command("report", str(tmp_path))[1].splitlines()
    assert lines[0].startswith("These runs judge no paper's claim")
    assert lines[1].startswith("In the stored runs of record") and lines[2].startswith("  prun (chunked)")


def test_a_figure_stored_without_a_caption_gets_todays(tmp_path):
    run = workbench.start_run("gnn", {}, out=tmp_path)
    run.figure("by_size", new_figure(1, 1))
    run.finish()
    assert "against the graph's size" in Page(write_report(tmp_path).page).text


def test_runs_of_a_study_stand_side_by_side(tmp_path):
    for graph, times in (("cora", [1.25, 2.25]), ("pubmed", [3.25, 4.25])):
        run = workbench.start_run("demo", {"scale": "quick", "graph": graph, "seed": 0}, out=tmp_path)
        run.table("headline", pd.DataFrame({"layer": ["GCN", "GAT"], "time_ms": times}))
        run.finish()
    shown = Page(write_report(tmp_path).page)
    section = shown.text.partition("What differs between the runs")[2].partition("Command")[0]
    assert "parameter graph" in section and "parameter seed" not in section
    table = pd.read_csv(tmp_path / "exports/demo/compared.csv")
    assert list(table.columns) == ["layer", "run", "graph", "time_ms", "id"]
    assert table.layer.tolist() == ["GCN", "GCN", "GAT", "GAT"]
    assert table.groupby("graph").time_ms.sum().to_dict() == {"cora": 3.5, "pubmed": 7.5}
    names = [found["download"] for _, found in shown.tags if "download" in found]
    assert len(names) == len(set(names))
    anchors = {f"#{found['id']}" for _, found in shown.tags if "id" in found}
    assert {found["href"] for _, found in shown.tags if found.get("href", "").startswith("#")} <= anchors
