"""What holds for every notebook. Each study's own tests run it and assert on its tables."""

import nbformat
import pytest

from workbench.runner.studies import find_studies


@pytest.mark.parametrize("study", find_studies(), ids=lambda study: study.name)
def test_a_source_notebook_is_clean_and_takes_the_usual_parameters(study):
    notebook = nbformat.read(study.path, 4)
    nbformat.validate(notebook)
    assert study.title
    assert study.parameters["scale"].default == "quick"
    assert "seed" in study.parameters
    assert all(parameter.help for parameter in study.parameters.values())
    assert "widgets" not in notebook.metadata
    for cell in notebook.cells:
        assert not cell.get("outputs")
        assert cell.cell_type != "code" or len(cell.source.splitlines()) < 15
