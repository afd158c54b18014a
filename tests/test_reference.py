"""Every export is documented, and its example runs."""

import doctest
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
STUDIES = sorted(path.parents[1].name for path in CHECKOUT.glob("workbench/*/study/published.csv"))
SLOW_EXAMPLES = {
    "Classifier",
    "Reranker",
    "optimize",
    "Optimized",
}  # each exports a model or starts a process


def exports_of(*packages):
    """Each function and class once, by the first name that it is found under."""
    found = {}
    for package in packages:
        module = import_module(package)
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value) and hasattr(value, "__all__"):
                found |= {id(each.values[0]): each for each in exports_of(value.__name__)}
            elif callable(value):
                marks = [pytest.mark.slow] * (name in SLOW_EXAMPLES)
                found.setdefault(id(value), pytest.param(value, id=f"{package}.{name}", marks=marks))
    return list(found.values())


LIBRARIES = exports_of("workbench", "workbench.start", *(f"workbench.{study}" for study in STUDIES))


def arguments_of(function):
    try:
        return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    except ValueError:
        return []


def names_listed(text):
    """From the lines "name: ..." and "name, other: ..." of the sections."""
    lines = re.findall(r"^ +([\w*, ]+):", text, re.MULTILINE)
    return {name.strip("* ") for line in lines for name in line.split(",")}


@pytest.mark.parametrize("export", LIBRARIES)
def test_an_export_lists_its_arguments_and_result(export):
    text = inspect.cleandoc(export.__doc__)
    if inspect.isclass(export):
        public = {name: member for name, member in vars(export).items() if not name.startswith("_")}
        methods = [name for name, member in public.items() if hasattr(member, "__get__")]
        assert [name for name in methods if not inspect.getdoc(getattr(export, name))] == []
        if "Args:" not in text and re.search(r"[Gg]et one from", text):  # users never construct it
            return
    else:
        assert "Returns:" in text or inspect.signature(export).return_annotation in (None, "None")
    assert set(arguments_of(export)) - names_listed(text) == set()


@pytest.mark.parametrize("export", LIBRARIES)
def test_an_exports_example_runs(export, tmp_path, monkeypatch, with_hub):
    monkeypatch.chdir(tmp_path)
    name, report = export.__name__, []
    own, *members = doctest.DocTestFinder(exclude_empty=False).find(export, name, globs={})
    assert own.examples
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in (own, *members):
        runner.run(example, out=report.append)
    if "ModelUnavailableError" in "".join(report):
        pytest.skip("the example's model is not to be had from Hugging Face")
    assert not runner.failures, "".join(report)


@pytest.mark.parametrize("export", exports_of(*(f"workbench.{study}.study" for study in STUDIES)))
def test_what_a_notebook_calls_says_what_it_does(export):
    assert export.__doc__


@pytest.mark.slow
def test_the_reference_shows_every_exports_example(tmp_path):
    subprocess.run([sys.executable, "-P", CHECKOUT / "docs/reference.py", tmp_path], check=True)
    for export in LIBRARIES:
        *package, name = export.id.split(".")
        page = tmp_path.joinpath(*package[:2]).with_suffix(".html")
        if len(package) < 3:  # an exported module has a page of its own
            section = page.read_text().partition(f'<section id="{name}">')[2].partition("</section>")[0]
            assert "Example" in section, export.id
