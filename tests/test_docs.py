"""The general docs' examples work as written."""

import re
from pathlib import Path

import torch
from torch_geometric.nn import GCN

import workbench

CHECKOUT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_readme_speeds_up_a_users_model(capsys):
    own = {"model": GCN(8, 8, 2), "x": torch.randn(30, 8), "edge_index": torch.randint(30, (2, 90))}
    exec(examples("README.md")[0], own)
    assert "optimized" in capsys.readouterr().out


def test_a_method_of_ones_own_is_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("docs/adding-a-study.md")), {})
    (folder,) = tmp_path.glob("results/runs/sorting/*")
    assert workbench.load_run(folder).tables["headline"].name.tolist() == ["sort", "mine"]


def test_ones_own_code_is_timed(capsys):
    exec(examples("docs/running.md")[0], {})
    assert "join" in capsys.readouterr().out
