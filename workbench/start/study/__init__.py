"""The benchmark of `workbench.optimize` in notebooks/start.ipynb."""

from workbench.start.study.cases import first_model, load_cases
from workbench.start.study.claims import scorecard_table
from workbench.start.study.tables import benchmark

__all__ = ["benchmark", "first_model", "load_cases", "scorecard_table"]
