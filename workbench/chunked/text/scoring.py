"""`Reranker` and `Classifier`: transformers whose head gives a text, or a pair of texts, its scores."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.chunked.job import Policy
from workbench.chunked.session import Session
from workbench.chunked.text.layers import ACTIVATIONS, Layer, activation_named
from workbench.chunked.text.model import TextModel, check_device
from workbench.chunked.text.model_files import model_folder
from workbench.chunked.text.recipe import overall_settings, read_modules, settings_errors
from workbench.chunked.text.texts import by_any_name, checked_pair, checked_text, known_count
from workbench.chunked.text.tokenizing import Text, Tokens
from workbench.chunked.text.transformer import Transformer, read_transformer
from workbench.core.checks import function, listed, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


_FUNCTIONS: dict[str, Layer] = {"softmax": softmax, "sigmoid": ACTIVATIONS["Sigmoid"], "none": np.asarray}


class _Scorer(TextModel):
    def _answers(self, session: Session, tokenized: list[Tokens], prompt: str, policy: Any) -> np.ndarray:
        if (empty := next((i for i, tokens in enumerate(tokenized) if not tokens.ids), None)) is not None:
            raise WorkbenchError(f"Text {empty} has no tokens, so the model cannot score it.")
        return np.stack(self._run(session, tokenized, policy, np.asarray)).astype(np.float32, copy=False)

    def _logits(self, *arguments: Any) -> np.ndarray:
        none = np.empty((0, len(_labels(self._transformer))), np.float32)
        return np.concatenate(list(self._blocks(*arguments)) or [none])

    def _error(self, actual: np.ndarray, expected: np.ndarray) -> float:
        return float(np.sqrt(np.square(actual - expected).mean()) / max(expected.std(), 1))


class Reranker(_Scorer):
    """A cross-encoder that takes the calls of sentence-transformers' `CrossEncoder`. Threads may share one.

    Args:
        hub_id_or_folder: a model for sequence classification. It is exported on first use.
        cores, max_length, precision, device: as for `Encoder`.
        max_error: the root mean square of the logits' change from float32, over their standard deviation
            (or over 1, if that is larger).
        activation_fn: a torch function for the logits, in place of the model's own.

    Example:
        >>> from workbench import chunked
        >>> reranker = chunked.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2")
        >>> passages = ["Taxes are due in April.", "Cats sleep for about 15 hours a day."]
        >>> [hit["corpus_id"] for hit in reranker.rank("How long do cats sleep?", passages)]
        [1, 0]
    """

    _ndim = 2

    def __init__(
        self,
        hub_id_or_folder: str | Path,
        cores: int | None = None,
        *,
        max_length: int | None = None,
        precision: str = "float32",
        max_error: float = 0.05,
        activation_fn: Callable[[Any], Any] | None = None,
        device: Any = None,
    ) -> None:
        check_device(device)
        self.folder = model_folder(hub_id_or_folder, with_weights=True)
        with settings_errors(self.folder):
            transformer, self.prompts, self.default_prompt_name, named = _read_cross_encoder(self.folder)
            self.num_labels = len(_labels(transformer))
            own = named or ("torch.nn.Sigmoid" if self.num_labels == 1 else "torch.nn.Identity")
            self._activation = _on_arrays(activation_fn) or activation_named(
                own, self.folder, "activation_fn"
            )
        super().__init__(transformer, cores, max_length, precision, max_error)

    def predict(
        self,
        pairs: Any = None,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        activation_fn: Callable[[Any], Any] | None = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        policy: str | Policy = "auto",
        **others: Any,
    ) -> Any:
        """A score for each (query, passage), or a row of them where the model has several labels.

        A lone pair gives its score alone. The options are as in `CrossEncoder` and `Encoder.encode`.
        """
        check_device(others.pop("device", None))
        pairs = by_any_name(pairs, others, {})
        is_lone = (
            known_count(pairs) == 2 and not isinstance(pairs, str | Mapping) and not hasattr(pairs, "columns")
        )
        is_lone = is_lone and all(isinstance(text, str) for text in pairs)
        prompt = self._chosen_prompt(prompt, prompt_name)
        activation = _on_arrays(activation_fn) or self._activation
        shows_bar = show_progress_bar is not False
        scores: Any = activation(
            self._logits([pairs] if is_lone else pairs, prompt, shows_bar, policy, batch_size)
        )
        if self.num_labels == 1:
            scores = scores.reshape(-1)
        elif apply_softmax:
            scores = softmax(scores)
        if convert_to_tensor or not convert_to_numpy:
            scores = require("torch", "chunked").from_numpy(scores)
            scores = scores if convert_to_tensor else list(scores)
        return scores[0] if is_lone else scores

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """The best documents first, each as its `corpus_id` and `score`. `options` go to `predict`."""
        if self.num_labels != 1:
            raise WorkbenchError(
                f"rank needs a model with one score, and this has {self.num_labels}; use predict."
            )
        if not isinstance(query, str):
            raise WorkbenchError(f"query must be a string, not {query!r:.60}.")
        documents, kept = listed("documents", documents), top_k and whole_number("top_k", top_k)
        scores = self.predict([(query, document) for document in documents], **options)
        hits = [
            {"corpus_id": index, "score": float(score)}
            | ({"text": documents[index]} if return_documents else {})
            for index, score in enumerate(scores)
        ]
        return sorted(hits, key=lambda hit: -hit["score"])[:kept]

    def _checked(self, index: int, text: Any) -> Text:
        return checked_pair(index, text)


class Classifier(_Scorer):
    """A text classifier that is called as transformers' `pipeline("text-classification")` is.

    Threads may share one. A text that is too long is cut, with a warning.

    Args:
        hub_id_or_folder: a model for sequence classification. It is exported on first use.
        cores, max_length, precision, device: as for `Encoder`.
        max_error: the mean share of a text's probability that moves to another label, against float32.
            0.005 bounds the expected change in accuracy by half a point. For a regression, as for `Reranker`.

    Attributes:
        labels: the labels' names, in the model's order.

    Example:
        >>> from workbench import chunked
        >>> classifier = chunked.Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        >>> [answer["label"] for answer in classifier(["What a lovely film.", "I want my money back."])]
        ['POSITIVE', 'NEGATIVE']
    """

    def __init__(
        self,
        hub_id_or_folder: str | Path,
        cores: int | None = None,
        *,
        max_length: int | None = None,
        precision: str = "float32",
        max_error: float = 0.005,
        device: Any = None,
    ) -> None:
        check_device(None if device == -1 else device)  # the pipeline's number for the CPU
        self.folder = model_folder(hub_id_or_folder, with_weights=True)
        with settings_errors(self.folder):
            transformer = replace(_read_with_head(self.folder, is_module=False), uses_template=False)
            self.labels, problem = _labels(transformer), transformer.config.get("problem_type")
        is_sigmoid = problem == "multi_label_classification" or len(self.labels) == 1
        self._function = "none" if problem == "regression" else "sigmoid" if is_sigmoid else "softmax"
        super().__init__(transformer, cores, max_length, precision, max_error)

    def __call__(
        self,
        texts: Any = None,
        *,
        top_k: Any = "",
        function_to_apply: str | None = None,
        batch_size: int | None = None,
        truncation: bool = True,
        padding: bool = False,
        max_length: int | None = None,
        progress: bool = True,
        policy: str | Policy = "auto",
        **others: Any,
    ) -> Any:
        """For each text its best `label` and that one's `score`.

        Args:
            texts: a string, a pair as `{"text": ..., "text_pair": ...}`, or a list or stream of either.
            top_k: a number of labels, or None for all. Each text then gets a list, the best first.
            function_to_apply: "softmax", "sigmoid" or "none"; by default as the model's config implies.
            batch_size, progress, policy: as for `Encoder.encode`.
            truncation, padding: taken for the pipeline's sake. Long texts are always cut.
            max_length: the most tokens that a text keeps in this call.
        """
        texts = by_any_name(texts, others, {})
        name = one_of("function_to_apply", str(function_to_apply or self._function).lower(), _FUNCTIONS)
        kept = None if top_k in ("", None) else whole_number("top_k", top_k, 1)
        is_lone = isinstance(texts, str | Mapping)
        tokenizer = None if max_length is None else self._tokenizer.limited_to(max_length)
        logits = self._logits([texts] if is_lone else texts, "", progress, policy, batch_size, tokenizer)
        ranked = [
            [
                {"label": self.labels[i], "score": float(row[i])}
                for i in np.argsort(-row, kind="stable")[:kept]
            ]
            for row in _FUNCTIONS[name](logits)
        ]
        answers: list[Any] = [labels[0] for labels in ranked] if top_k == "" else ranked
        # As the pipeline does, which wraps the one best label of a lone string in a list.
        return answers[0] if is_lone and not (isinstance(texts, str) and top_k == "") else answers

    def _checked(self, index: int, text: Any) -> Text:
        if not isinstance(text, Mapping):
            return checked_text(index, text)
        if not {"text"} <= set(text) <= {"text", "text_pair"}:
            raise WorkbenchError(f"Text {index} has the keys {list(text)}, not text and text_pair.")
        first, second = text["text"], text.get("text_pair")
        return checked_text(index, first) if second in (None, "") else checked_pair(index, (first, second))

    def _error(self, actual: np.ndarray, expected: np.ndarray) -> float:
        if self._function == "none":
            return super()._error(actual, expected)
        moved = abs(_FUNCTIONS[self._function](actual) - _FUNCTIONS[self._function](expected))
        return float((moved.sum(1) / 2 if self._function == "softmax" else moved.max(1)).mean())


def _read_with_head(folder: Path, is_module: bool) -> Transformer:
    transformer = read_transformer(folder, is_module, has_head=True)
    for architecture in transformer.config.get("architectures") or []:
        if not architecture.endswith("ForSequenceClassification"):
            raise WorkbenchError(
                f"{folder} holds a {architecture}, which has no head that scores a whole text."
            )
    return transformer


def _read_cross_encoder(folder: Path) -> tuple[Transformer, dict[str, str], str | None, str | None]:
    """With its prompts, and the names of its default prompt and of its activation, if it has them."""
    is_module = (folder / "modules.json").exists()
    modules = read_modules(folder) if is_module else [("Transformer", folder)]
    overall: dict[str, Any] = {}
    prompts, prompt = {"query": "", "document": ""}, None
    if is_module:
        overall, prompts, prompt = overall_settings(
            folder, "CrossEncoder", "activation_fn keep_in_fp32_modules"
        )
    if (kinds := [kind for kind, _ in modules]) != ["Transformer"]:
        raise WorkbenchError(f"{folder} has the modules {', '.join(kinds)}. Reranker runs one Transformer.")
    transformer = _read_with_head(modules[0][1], is_module)
    config = transformer.config
    named = overall.get("activation_fn") or config.get("sentence_transformers", {}).get("activation_fn")
    return transformer, prompts, prompt, named or config.get("sbert_ce_default_activation_function")


def _labels(transformer: Transformer) -> list[str]:
    names = transformer.config.get("id2label") or {}
    count = len(names) or transformer.config.get("num_labels", 2)
    return [names[str(index)] if names else f"LABEL_{index}" for index in range(count)]


def _on_arrays(activation: Any) -> Layer | None:
    if activation is None:
        return None
    torch, checked = require("torch", "chunked"), function("activation_fn", activation)
    return lambda logits: checked(torch.from_numpy(logits)).detach().numpy()
