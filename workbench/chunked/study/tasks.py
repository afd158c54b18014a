"""The jobs on which precisions are compared: a model, its inputs a call at a time, and a score."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.chunked.study.inputs import Corpus
from workbench.chunked.study.models import Model
from workbench.chunked.study.scales import Grid
from workbench.chunked.text.encoder import Encoder
from workbench.chunked.text.model_files import model_folder
from workbench.chunked.text.scoring import Classifier, Reranker
from workbench.chunked.text.similarity import unit_rows
from workbench.models.hub import ModelUnavailableError

EMBED, RERANK, CLASSIFY = "embed", "rerank", "classify"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_CLASSES = {EMBED: Encoder, RERANK: Reranker, CLASSIFY: Classifier}
_PASSAGES, _TOP, _FOLDS, _QUERY_WORDS = 50, 10, 5, 8

Answer = Callable[[list[Any]], np.ndarray]  # to embeddings, relevance scores or the labels' numbers
# From a method's answers to all the inputs, float32's, and the method itself; in percent.
Score = Callable[[np.ndarray, np.ndarray, Answer], float]


@dataclass(frozen=True)
class Task:
    """The first call's inputs tune each method. So they are timed, and left out of the quality."""

    kind: str
    model: str
    folder: Path
    data: str
    origin: str
    calls: list[list[Any]]
    measure: str = ""
    score: Score | None = None

    @property
    def name(self) -> str:
        return f"{self.model}: {self.kind} {self.data}"

    def load(self, precision: str = "float32") -> Any:
        return _CLASSES[self.kind](self.folder, precision=precision)

    def answer(self, model: Any, inputs: list[Any]) -> np.ndarray:
        if self.kind == EMBED:
            return model.encode(inputs, progress=False)
        if self.kind == RERANK:
            return model.predict(inputs, show_progress_bar=False).reshape(len(inputs), -1)[:, -1]
        return np.array([model.labels.index(best["label"]) for best in model(inputs, progress=False)])


def load_tasks(
    grid: Grid, models: list[Model], corpora: list[Corpus], reranker: str = "", classifier: str = ""
) -> list[Task]:
    """Embedding by each model of each corpus, then reranking and classification.

    Those two use your models where you name them. Ours join only a run on our own embedding models.
    """
    tasks = [
        _embedding(grid, model, corpus) for model in models for corpus in corpora[: grid.embedded_corpora]
    ]
    is_stock = grid.queries > 0 and models[0].is_stock
    for named, stock, make, corpus in (
        (reranker, RERANKER, _reranking, corpora[-1]),
        (classifier, CLASSIFIER * (grid.scale == "paper"), _classifying, corpora[0]),
    ):
        if name := named or stock * is_stock:
            try:
                tasks.append(make(grid, name, model_folder(name, with_weights=True), corpus))
            except ModelUnavailableError:
                if named:
                    raise
                print(f"{name} could not be fetched; run again when Hugging Face can be reached.")
    return tasks


def dealt(texts: list[str], calls: int) -> list[list[int]]:
    """Each text's number in one of that many calls. They are dealt by length, so the calls are equal work."""
    order = np.argsort(list(map(len, texts)), kind="stable")
    return [sorted(order[start::calls].tolist()) for start in range(min(calls, len(texts)))]


def _embedding(grid: Grid, model: Model, corpus: Corpus) -> Task:
    hands = dealt(corpus.texts, grid.calls)
    order, seen = np.concatenate(hands), len(hands[0])
    calls = [[corpus.texts[i] for i in hand] for hand in hands]
    labels = np.array(corpus.labels)[order] if corpus.labels else np.empty(0)

    def probe(vectors: np.ndarray, exact: np.ndarray, _: Answer) -> float:
        """A linear classifier that learned from the other folds' float32 vectors."""
        from sklearn.linear_model import RidgeClassifier

        folds, right = np.arange(len(labels)) % _FOLDS, np.empty(len(labels))
        for held in (folds == fold for fold in range(_FOLDS)):
            fitted = RidgeClassifier().fit(unit_rows(exact[~held]), labels[~held])
            right[held] = fitted.predict(unit_rows(vectors[held])) == labels[held]
        return 100 * right[seen:].mean()

    def retrieval(vectors: np.ndarray, _: np.ndarray, embed: Answer) -> float:
        asked = [
            (question, row) for row in range(seen, len(order)) for question in corpus.questions[order[row]]
        ]
        questions, rows = zip(*asked, strict=True)
        return _ndcg(embed(list(questions)) @ unit_rows(vectors).T, np.array(rows))

    scored: tuple[Any, ...] = ()
    if len(set(labels)) > 1 and len(labels) > 4 * _FOLDS:
        scored = ("accuracy of a probe", probe)
    elif corpus.questions and len(hands) > 1:
        scored = ("nDCG@10", retrieval)
    origin = "real" if model.origin == corpus.origin == "real" else "generated"
    return Task(EMBED, model.name, model.encoder.folder, corpus.name, origin, calls, *scored)


def _reranking(grid: Grid, name: str, folder: Path, corpus: Corpus) -> Task:
    """A call is one query with 50 passages. Its own comes first, and the rest are those around it."""
    texts, rng, calls = corpus.texts, np.random.default_rng(grid.seed_of(0)), []
    for target in rng.choice(len(texts), max(grid.queries, 2), replace=len(texts) < max(grid.queries, 2)):
        opening = " ".join(texts[target].split()[:_QUERY_WORDS])
        query = str(rng.choice(corpus.questions[target])) if corpus.questions else opening
        nearest = np.argsort(abs(np.arange(len(texts)) - target), kind="stable")[:_PASSAGES]
        calls.append([(query, texts[i]) for i in nearest])

    def score(scores: np.ndarray, *_: Any) -> float:
        return _ndcg(scores.reshape(len(calls), -1)[1:], np.zeros(len(calls) - 1, int))

    return Task(RERANK, Path(name).name, folder, corpus.name, corpus.origin, calls, "nDCG@10", score)


def _classifying(grid: Grid, name: str, folder: Path, corpus: Corpus) -> Task:
    hands = dealt(corpus.texts, max(grid.calls, 2))
    has_labels = bool(corpus.labels) and name == CLASSIFIER

    def score(labels: np.ndarray, exact: np.ndarray, _: Answer) -> float:
        truth = np.array(corpus.labels)[np.concatenate(hands)] if has_labels else exact
        return 100 * (labels == truth)[len(hands[0]) * (len(hands) > 1) :].mean()

    calls = [[corpus.texts[i] for i in hand] for hand in hands]
    measure = "accuracy" if has_labels else "agreement with float32"
    return Task(CLASSIFY, Path(name).name, folder, corpus.name, corpus.origin, calls, measure, score)


def _ndcg(scores: np.ndarray, relevant: np.ndarray) -> float:
    """With one relevant passage a query. A tie counts against it."""
    ranks = (scores >= scores[np.arange(len(scores)), relevant, None]).sum(1)
    return float(100 * np.where(ranks <= _TOP, 1 / np.log2(ranks + 1), 0).mean())
