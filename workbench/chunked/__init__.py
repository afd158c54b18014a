"""Divide-and-conquer CPU inference (Kogan, arXiv 2301.05099) on stock runtimes.

`Session` runs the parts of a job at once, each with its own thread count. `Encoder`, `Reranker`, `Classifier`
and `Ocr` build on it.
"""

from workbench.chunked.job import Job
from workbench.chunked.ocr.reader import Ocr, TextBox
from workbench.chunked.policies import allocate
from workbench.chunked.session import Session
from workbench.chunked.text.encoder import Encoder
from workbench.chunked.text.race import Choice
from workbench.chunked.text.scoring import Classifier, Reranker

__all__ = ["Choice", "Classifier", "Encoder", "Job", "Ocr", "Reranker", "Session", "TextBox", "allocate"]
