"""Exported tables, down to what pdflatex makes of them."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import workbench
from workbench.runner.report.latex import latex_of
from workbench.runner.report.page import write_report
from workbench.runner.report.tables import cells_of, heading_of

AWKWARD = r"</table> {{ 7*7 }} \input{x} 50% a_b & $ # ~ ^ é"
TABLE = pd.DataFrame({"a_b": ["[x] <1> --y", "*" + AWKWARD], "ms": [-1.5e-7, float("nan")], "n": [12345, -1]})
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")


def latex(table):
    return latex_of(cells_of(table), "one\n\\two")


def test_latex_is_booktabs_with_text_escaped():
    lines = latex(TABLE).splitlines()
    assert lines[0] == r"% one \two"
    assert lines[2:6] == [
        r"\noindent\begin{tabular}{@{}lrr@{}}",
        r"\toprule",
        r"A b & ms & n \\",
        r"\midrule",
    ]
    assert lines[6] == r"{[}x{]} \textless{}1\textgreater{} -{}-y & $-1.5{\times}10^{-7}$ & 12345 \\"
    assert r"\textbackslash{}input\{x\} 50\% a\_b \& \$ \#" in lines[7]


def test_zero_has_no_sign():
    assert "-0" not in latex(pd.DataFrame({"whole": [-0.0, 1], "part": [-0.0, 0.5], "published": [-0.0, 1]}))


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("median_ms", "Median (ms)"),
        ("over_dgl_pct", "Over DGL (%)"),
        ("steps_per_s", "Steps per s"),
        ("ResNet-50", "ResNet-50"),
    ],
)
def test_a_heading_reads_as_words(name, heading):
    assert heading_of(name) == heading


def wide_table(rows):
    values = np.arange(rows * 30).reshape(rows, 30) + 10_000
    table = pd.DataFrame(values, columns=[f"rather_long_measure_{n}_ms" for n in range(30)])
    table.insert(0, "name", [f"row{n}x" for n in range(rows)])
    return table.assign(kind="measured")


def test_a_wide_table_keeps_every_value_beside_its_label():
    table = wide_table(3)
    text = latex(table)
    assert text.count(r"\begin{tabular}") > 1 and text.count("measured") == 1
    for name, *values, _ in table.itertuples(index=False):
        lines = [line for line in text.splitlines() if line.startswith(name)]
        assert [int(value) for line in lines for value in re.findall(r"\d{5}", line)] == values


def overfull_boxes(folder, files, packages="booktabs,longtable", options="10pt"):
    inputs = "".join(rf'\typeout{{TABLE {file}}}\input{{"{file}"}}\clearpage' + "\n" for file in files)
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{{packages}}}\hfuzz=0pt"
    (folder / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"]
    failed = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode
    log = (folder / "paper.log").read_text(errors="replace")
    assert not failed, log[-2000:]
    return [part.split()[0] for part in log.split("TABLE ")[1:] if "Overfull" in part]


@pytest.mark.slow
@needs_latex
def test_awkward_tables_fit_and_the_check_can_fail(tmp_path):
    tables = {
        "escapes": TABLE,
        "wide": wide_table(3),
        "long": wide_table(150),
        "single": wide_table(1),
        "empty": wide_table(0),
        "alike": wide_table(1).iloc[[0, 0]],
        "words": pd.DataFrame({"W" * 90: ["M" * 300, "a/b_" * 80], "text": ["word " * 300, AWKWARD * 9]}),
        "numbers": pd.DataFrame({f"n{n}": [-1.23e-120, np.inf, -(10.0**14) - n] for n in range(12)}),
    }
    for name, table in tables.items():
        (tmp_path / f"{name}.tex").write_text(latex(table), encoding="utf-8")
    (tmp_path / "control.tex").write_text(r"\mbox{" + "wide " * 30 + "}")
    assert overfull_boxes(tmp_path, [*tables, "control"]) == ["control"]
    # A document that was written for the first release loads booktabs alone.
    assert overfull_boxes(tmp_path, ["wide", "long"], packages="booktabs") == ["long"]


@pytest.mark.slow
@needs_latex
def test_every_table_of_the_runs_of_record_fits_an_article(tmp_path):
    records = Path(__file__).parents[2] / "results/reference"
    shutil.copytree(records, tmp_path / "runs")
    for record in records.glob("*/manifest.json"):  # two more runs, to compare and to average
        table, folders = workbench.load_run(record.parent).tables["headline"], []
        for seed in (1, 2):
            run = workbench.start_run(record.parent.name, {"seed": seed}, out=tmp_path / "runs")
            run.table("headline", table.assign(**table.select_dtypes(float) * (1 + seed / 7)))
            folders.append(run.finish())
        (tmp_path / f"{record.parent.name}.tex").write_text(
            workbench.load_sweep(folders).latex(), encoding="utf-8"
        )
    write_report(tmp_path / "runs", tmp_path)
    files = [path.relative_to(tmp_path) for path in sorted(tmp_path.glob("**/*.tex"))]
    assert len(files) > 150
    assert [file for file in files if "$-0$" in (tmp_path / file).read_text(encoding="utf-8")] == []
    for options in ("10pt", "12pt"):
        assert overfull_boxes(tmp_path, files, options=options) == []
