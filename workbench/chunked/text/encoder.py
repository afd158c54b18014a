"""`Encoder`: texts in, embeddings out."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.chunked.job import Policy
from workbench.chunked.session import Session
from workbench.chunked.text.model import TextModel, check_device
from workbench.chunked.text.model_files import model_folder, refusal
from workbench.chunked.text.recipe import read_recipe
from workbench.chunked.text.similarity import SIMILARITIES, similarity, unit_rows
from workbench.chunked.text.texts import by_any_name, known_count
from workbench.chunked.text.tokenizing import Tokenizer, Tokens
from workbench.core.checks import of_type, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require


class Encoder(TextModel):
    """A Hugging Face embedding model that takes the calls of `SentenceTransformer`. Threads may share one.

    Each of the model's settings is followed, or named in an error or a warning.

    Args:
        hub_id_or_folder: a sentence-transformers model or a plain transformer. One that ships no ONNX file
            is exported on first use.
        cores: as for `Session`.
        max_length: the most tokens that a text keeps; by default the model's own limit.
        precision: "float32", "bfloat16", "int8", or "auto" for the fastest back end and precision that keep
            within `max_error`. "auto" races them on the first call's texts, once for a model and a machine.
        max_error: how far the lowest cosine with the float32 embeddings may fall below 1.
        truncate_dim: how many leading values of an embedding to keep.
        prompts, default_prompt_name: prompts by name beside the model's own, and the one to use unasked.
        similarity_fn_name: "cosine", "dot", "euclidean" or "manhattan"; by default the model's own.
        device: None or "cpu".

    Attributes:
        folder: where the model's files are.
        onnx_path: the transformer's float32 graph, as shipped or exported.

    Example:
        >>> from workbench import chunked
        >>> encoder = chunked.Encoder("sentence-transformers/all-MiniLM-L6-v2")
        >>> cat, kitten, tax = encoder.encode(["A cat sleeps.", "The kitten naps.", "Taxes are due."])
        >>> cat.shape, bool(cat @ kitten > cat @ tax)
        ((384,), True)
    """

    def __init__(
        self,
        hub_id_or_folder: str | Path,
        cores: int | None = None,
        *,
        max_length: int | None = None,
        precision: str = "float32",
        max_error: float = 0.01,
        truncate_dim: int | None = None,
        prompts: Mapping[str, str] | None = None,
        default_prompt_name: str | None = None,
        similarity_fn_name: str | None = None,
        device: Any = None,
    ) -> None:
        check_device(device)
        self.folder = model_folder(hub_id_or_folder)
        self._recipe = recipe = read_recipe(self.folder, str(hub_id_or_folder))
        self.prompts = {**recipe.prompts, **of_type("prompts", prompts or {}, Mapping)}
        self.default_prompt_name = default_prompt_name or recipe.prompt_name
        self.truncate_dim = _kept_values(truncate_dim, recipe.truncate_dim)
        name = similarity_fn_name and one_of("similarity_fn_name", similarity_fn_name, SIMILARITIES)
        self.similarity_fn_name = name or recipe.similarity
        if recipe.transformer.changes_model:
            model_folder(hub_id_or_folder, with_weights=True)
        super().__init__(recipe.transformer, cores, max_length, precision, max_error)

    @property
    def dimension(self) -> int:
        """The length of an embedding."""
        return min(self._full_dimension, self.truncate_dim or self._full_dimension)

    def get_embedding_dimension(self) -> int:
        """`dimension`, by sentence-transformers' names for it."""
        return self.dimension

    get_sentence_embedding_dimension = get_embedding_dimension

    def encode(
        self,
        texts: Any = None,
        *,
        prompt: str | None = None,
        progress: bool = True,
        policy: str | Policy = "auto",
        prompt_name: str | None = None,
        batch_size: int | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        show_progress_bar: bool | None = None,
        convert_to_tensor: bool = False,
        convert_to_numpy: bool = True,
        device: Any = None,
        task: str | None = None,
        **others: Any,
    ) -> Any:
        """A float32 row for each text, in order; for a lone string, one vector.

        Args:
            prompt: put before each text, such as "query: "; by default the model's own, if it has one.
            progress, show_progress_bar: whether a call that takes over a second shows a bar.
            policy: a name or your own function, as for `Session.prun`. Each text is a part.
            prompt_name: a key of `self.prompts`.
            batch_size: the most texts in a batch. The policy finds the best sizes without it.
            normalize_embeddings: whether to scale each to length 1, after `truncate_dim` has cut it.
            convert_to_tensor: gives a torch tensor. `convert_to_numpy=False` alone gives a list of them.
            task: "query" or "document", for a model that limits their lengths apart.
            others: `inputs` or `sentences` for the texts; `output_value` and `precision` at their defaults.
        """
        texts = by_any_name(texts, others, {"output_value": "sentence_embedding", "precision": "float32"})
        check_device(device)
        is_lone = isinstance(texts, str)
        many = [texts] if isinstance(texts, str) else texts
        prompt = self._chosen_prompt(prompt, prompt_name)
        kept = _kept_values(truncate_dim, self.truncate_dim)
        shows_bar = (progress if show_progress_bar is None else show_progress_bar) and not is_lone
        blocks = self._blocks(many, prompt, shows_bar, policy, batch_size, self._task_tokenizer(task))
        cut = (unit_rows(block[:, :kept]) if normalize_embeddings else block[:, :kept] for block in blocks)
        rows: Any = _joined(cut, known_count(many))
        if rows is None:
            rows = np.empty((0, self._full_dimension), np.float32)[:, :kept]
        if convert_to_tensor or not convert_to_numpy:
            rows = require("torch", "chunked").from_numpy(rows)
            rows = rows if convert_to_tensor else list(rows)
        return rows[0] if is_lone else rows

    def encode_query(self, texts: Any = None, **options: Any) -> Any:
        """`encode` with the model's prompt and length limit for queries."""
        options["prompt_name"] = options.get("prompt_name") or "query"
        return self.encode(texts, **options, task="query")

    def encode_document(self, texts: Any = None, **options: Any) -> Any:
        """`encode` with the model's prompt and length limit for documents."""
        options["prompt_name"] = options.get("prompt_name") or "document"
        return self.encode(texts, **options, task="document")

    def similarity(self, first: Any, second: Any) -> Any:
        """A torch tensor with the similarity of each of the first embeddings to each of the second."""
        return similarity(self.similarity_fn_name, first, second, is_pairwise=False)

    def similarity_pairwise(self, first: Any, second: Any) -> Any:
        """A torch tensor with the similarity of each of the first embeddings to its partner in the second."""
        return similarity(self.similarity_fn_name, first, second, is_pairwise=True)

    def stream(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        progress: bool = True,
        policy: str | Policy = "auto",
    ) -> Iterator[np.ndarray]:
        """`encode` in consecutive blocks of rows, for any number of texts in bounded memory."""
        prompt = self._chosen_prompt(prompt, None)
        for block in self._blocks(texts, prompt, progress, policy):
            yield block[:, : self.truncate_dim]

    @cached_property
    def _full_dimension(self) -> int:
        return self._answers(self.session, self._tokenizer(["a"], ""), "", "auto").shape[1]

    def _task_tokenizer(self, task: str | None) -> Tokenizer | None:
        settings = self._transformer.task_options
        if task == "query" and "query_expansion" in settings:
            raise refusal(self.folder, "query_expansion", settings["query_expansion"])
        length = task and settings.get(f"{one_of('task', task, ('query', 'document'))}_length")
        return self._tokenizer.limited_to(length) if length else None

    def _answers(self, session: Session, tokenized: list[Tokens], prompt: str, policy: Any) -> np.ndarray:
        # With a tokenizer that adds no special tokens, an empty text has no states, and pools to zeros.
        filled = [i for i, tokens in enumerate(tokenized) if tokens.ids]
        pool = partial(self._recipe.pool, prompt_tokens=self._tokenizer.prompt_tokens(prompt))
        vectors = self._run(
            session, [tokenized[i] for i in filled] or self._tokenizer(["a"], ""), policy, pool
        )
        if len(filled) == len(tokenized):
            return self._recipe.finish(np.array(vectors, np.float32))
        pooled = np.zeros((len(tokenized), len(vectors[0])), np.float32)
        pooled[filled] = vectors[: len(filled)] or 0
        return self._recipe.finish(pooled)

    def _error(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """1 less the lowest cosine, in a form that gives 0 for two vectors of zeros."""
        actual, expected = (unit_rows(rows[:, : self.truncate_dim]) for rows in (actual, expected))
        return float(np.square(actual - expected).sum(1).max() / 2)


def _kept_values(asked: int | None, default: int | None) -> int | None:
    return default if asked is None else whole_number("truncate_dim", asked, 1)


def _joined(blocks: Iterator[np.ndarray], count: int | None) -> np.ndarray | None:
    """Where the count is known, the result is never held twice."""
    if count is None:
        return np.concatenate(held) if (held := list(blocks)) else None
    rows, done = None, 0
    for block in blocks:
        rows = np.empty((count, block.shape[1]), np.float32) if rows is None else rows
        if done + len(block) > count:
            raise WorkbenchError(f"The texts say that they are {count}, and there are more.")
        rows[done : done + len(block)] = block
        done += len(block)
    return None if rows is None else rows[:done]
