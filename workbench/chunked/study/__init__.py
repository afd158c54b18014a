"""The inputs, tables and figures of notebooks/chunked.ipynb."""

from workbench.chunked.study.claims import scorecard_table
from workbench.chunked.study.explorer import explore_mixes, mix_timeline
from workbench.chunked.study.figures import (
    gain_figure,
    mixes_figure,
    ocr_figure,
    quality_figure,
    scaling_figure,
    text_figure,
)
from workbench.chunked.study.inputs import generated_page, inputs_table, load_corpora, load_pages
from workbench.chunked.study.models import load_models
from workbench.chunked.study.scales import grid_for
from workbench.chunked.study.setup import prepare
from workbench.chunked.study.tables.backends import backends_table
from workbench.chunked.study.tables.memory import memory_table
from workbench.chunked.study.tables.mixes import gain_table, mixes_summary, mixes_table
from workbench.chunked.study.tables.ocr import (
    boxes_table,
    pages_summary,
    pages_table,
    receipts_summary,
    receipts_table,
    stages_table,
)
from workbench.chunked.study.tables.precision import precision_summary, precision_table
from workbench.chunked.study.tables.scaling import scaling_table, simulated_table, simulation_error_table
from workbench.chunked.study.tables.text import headline_table, text_table
from workbench.chunked.study.tables.waiting import waiting_table
from workbench.chunked.study.tasks import load_tasks

__all__ = [
    "backends_table",
    "boxes_table",
    "explore_mixes",
    "gain_figure",
    "gain_table",
    "generated_page",
    "grid_for",
    "headline_table",
    "inputs_table",
    "load_corpora",
    "load_models",
    "load_pages",
    "load_tasks",
    "memory_table",
    "mix_timeline",
    "mixes_figure",
    "mixes_summary",
    "mixes_table",
    "ocr_figure",
    "pages_summary",
    "pages_table",
    "precision_summary",
    "precision_table",
    "prepare",
    "quality_figure",
    "receipts_summary",
    "receipts_table",
    "scaling_figure",
    "scaling_table",
    "scorecard_table",
    "simulated_table",
    "simulation_error_table",
    "stages_table",
    "text_figure",
    "text_table",
    "waiting_table",
]
