"""The general docs' examples work as written."""

import re
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch

import workbench
from workbench.core.rivals import load_rivals
from workbench.start.overview import with_table

CHECKOUT = Path(__file__).parents[1]
PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/optimize.md"])
def test_a_users_model_is_sped_up_and_saved(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = [(torch.randn(4, 8), torch.randint(3, (4,))) for _ in range(8)]
    exec(examples(page)[0], {"model": torch.nn.Linear(8, 3), "inputs": batches[0][0], "batches": batches})
    assert "chosen" in capsys.readouterr().out
    assert (tmp_path / "fast-model/optimized.json").is_file()


def test_a_method_of_ones_own_is_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("docs/adding-a-study.md")), {})
    (folder,) = tmp_path.glob("results/runs/sorting/*")
    assert workbench.load_run(folder).tables["headline"].name.tolist() == ["sort", "mine"]


def test_ones_own_code_is_timed(capsys):
    exec(examples("docs/running.md")[0], {})
    assert "join" in capsys.readouterr().out


def test_a_sweep_is_averaged_and_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = workbench.load_run(CHECKOUT / "results/reference/gnn").tables["headline"]
    folders = []
    for widths, seed in product(([[32, 256]], [[256, 32]]), range(2)):
        run = workbench.start_run("gnn", {"widths": widths, "seed": seed})
        run.table("headline", record.assign(over_best_rival=2.0 + seed + record.index))
        folders.append(run.finish())
    exec(examples("docs/report.md")[0].replace('"results/seeds"', "folders"), {"folders": folders})
    assert Path("speedups.tex").read_text().count(r"$2.5 \pm 6.4$") == 2


def test_the_readmes_table_is_that_of_the_runs_of_record():
    readme = CHECKOUT / "README.md"
    assert with_table(readme) == readme.read_text(encoding="utf-8"), "run `make readme`"


def test_every_paper_has_a_bibtex_entry():
    keys = set(re.findall(r"@\w+\{([\w-]+),", (CHECKOUT / "docs/papers.bib").read_text(encoding="utf-8")))
    for path in CHECKOUT.glob("workbench/*/study/published.csv"):
        assert set(pd.read_csv(path).paper.str.lower().str.replace(" ", "-")) <= keys


def test_every_link_within_the_project_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_a_method_of_ones_own_is_scored(capsys):
    exec("\n".join(examples("docs/your-own-method.md")), {})
    assert [float(cost_ms) > 0 for cost_ms in capsys.readouterr().out.split()] == [True, True]


def test_every_example_rival_that_a_page_names_loads():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = set(re.findall(r"examples/\w+\.py:\w+", text))
    assert len(load_rivals([f"{CHECKOUT}/{location}" for location in named])) >= 8
