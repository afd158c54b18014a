"""`Encoder`: texts in, embeddings out."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from workbench.chunked.job import Policy
from workbench.chunked.policies import checked_policy
from workbench.chunked.prepared import input_names
from workbench.chunked.session import Session
from workbench.chunked.text.conversion import input_types, onnx_graph, token_output
from workbench.chunked.text.fusion import fused_graph
from workbench.chunked.text.lengths import LengthCheck
from workbench.chunked.text.model_files import model_folder
from workbench.chunked.text.recipe import read_recipe
from workbench.chunked.text.tokenizing import Tokenizer, Tokens
from workbench.core.errors import WorkbenchError

# Texts are sorted and batched within a window, which bounds the memory.
_WINDOW_TEXTS_PER_CORE = 512
_WINDOW_CHARACTERS_PER_CORE = 2**17


class Encoder:
    """A Hugging Face embedding model that returns what sentence-transformers would. Threads may share one.

    Each of the model's settings is followed, or named in an error or a warning.

    Args:
        hub_id_or_folder: a sentence-transformers model or a plain transformer. One that ships no ONNX file
            is exported on first use.
        cores: as for `Session`.
        max_length: the most tokens that a text keeps; by default the model's own limit.

    Attributes:
        folder: where the model's files are.
        max_length: the limit in force, in tokens.
        onnx_path: the transformer's graph, as shipped or exported.
        session: the `Session` that runs it, with fused attention where that applies.

    Example:
        >>> from workbench import chunked
        >>> encoder = chunked.Encoder("sentence-transformers/all-MiniLM-L6-v2")
        >>> cat, kitten, tax = encoder.encode(["A cat sleeps.", "The kitten naps.", "Taxes are due."])
        >>> cat.shape, bool(cat @ kitten > cat @ tax)
        ((384,), True)
    """

    def __init__(
        self, hub_id_or_folder: str | Path, cores: int | None = None, *, max_length: int | None = None
    ) -> None:
        self.folder = model_folder(hub_id_or_folder)
        self._recipe = read_recipe(self.folder, str(hub_id_or_folder))
        transformer = self._recipe.transformer
        if transformer.changes_model:
            model_folder(hub_id_or_folder, with_weights=True)
        self._tokenizer = Tokenizer(transformer, max_length)
        self.max_length = self._tokenizer.max_length
        graph = onnx_graph(transformer, self._tokenizer.has_type_ids)
        self.onnx_path = graph.path
        self.session = _open_session(
            fused_graph(graph.path, transformer.heads), cores, self._tokenizer.pad_id
        )
        self._dtypes = input_types(self.session)
        self._outputs = [token_output(self.session, self.onnx_path)]
        self._check_length = LengthCheck(transformer, self._tokenizer, graph, self.session)

    @cached_property
    def dimension(self) -> int:
        """The length of an embedding."""
        return self._embed(self.feeds(["a"]), 0).shape[1]

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        progress: bool = True,
        policy: str | Policy = "auto",
    ) -> np.ndarray:
        """A float32 row for each text, in order; for a lone string, one vector.

        Args:
            prompt: put before each text, such as "query: "; by default the model's own, if it has one.
            progress: whether a call that takes over a second shows a bar.
            policy: a name or your own function, as for `Session.prun`. Each text is a part.
        """
        if isinstance(texts, str):
            return self.encode([texts], prompt=prompt, progress=False, policy=policy)[0]
        blocks = self.stream(texts, prompt=prompt, progress=progress, policy=policy)
        if (count := _known_count(texts)) is None:
            return np.concatenate([np.empty((0, self.dimension), np.float32), *blocks])
        embeddings, row = np.empty((count, self.dimension), np.float32), 0
        for block in blocks:
            embeddings[row : row + len(block)] = block
            row += len(block)
        return embeddings[:row]

    def stream(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        progress: bool = True,
        policy: str | Policy = "auto",
    ) -> Iterator[np.ndarray]:
        """`encode` in consecutive blocks of rows, for any number of texts in bounded memory."""
        checked_policy(policy)
        prompt = self._recipe.prompt if prompt is None else prompt
        if not isinstance(prompt, str):
            raise WorkbenchError(f"prompt must be a string, not {prompt!r:.60}.")
        prompt_tokens = self._tokenizer.prompt_tokens(prompt)
        total = _known_count(texts)
        options: dict[str, Any] = {"leave": False, "mininterval": 1.0, "delay": 1.0, "ncols": 80}
        done, has_warned = 0, False
        with tqdm(desc="Encoding", total=total, unit="text", disable=not progress, **options) as bar:
            for window in self._windows(texts):
                tokenized = self._tokenizer(window, prompt)
                cut = next((i for i, tokens in enumerate(tokenized) if tokens.is_cut), None)
                if cut is not None and not has_warned:
                    has_warned = True
                    warnings.warn(
                        f"Text {done + cut} is longer than the limit of {self.max_length} tokens. "
                        "It is truncated, as is any other that is too long.",
                        stacklevel=3,
                    )
                try:
                    block = self._embed(self._feeds(tokenized), prompt_tokens, policy)
                except WorkbenchError as error:
                    raise type(error)(f"Among the texts from number {done} on: {error}") from error
                done += len(window)
                bar.update(len(window))
                yield block

    def feeds(self, texts: Iterable[str]) -> list[dict[str, np.ndarray]]:
        """The texts tokenised, as feeds for `self.session`."""
        checked = [text for window in self._windows(texts) for text in window]
        return self._feeds(self._tokenizer(checked, self._recipe.prompt))

    def _embed(
        self, feeds: list[dict[str, np.ndarray]], prompt_tokens: int, policy: str | Policy = "auto"
    ) -> np.ndarray:
        # With a tokenizer that adds no special tokens, an empty text has no states, and pools to zeros.
        filled = [i for i, feed in enumerate(feeds) if feed["input_ids"].size]
        pool = partial(self._recipe.pool, prompt_tokens=prompt_tokens)
        parts = [feeds[i] for i in filled] or self.feeds(["a"])
        vectors = self.session.prun(self._outputs, parts, policy, then=lambda outputs: pool(outputs[0][0]))
        pooled = np.zeros((len(feeds), len(vectors[0])), np.float32)
        pooled[filled] = vectors[: len(filled)] or 0
        return self._recipe.finish(pooled)

    def _feeds(self, tokenized: list[Tokens]) -> list[dict[str, np.ndarray]]:
        self._check_length(max((len(tokens.ids) for tokens in tokenized), default=0))
        return list(map(self._feed, tokenized))

    def _feed(self, tokens: Tokens) -> dict[str, np.ndarray]:
        length = len(tokens.ids)
        values = {
            "input_ids": tokens.ids,
            "attention_mask": [1] * length,
            "token_type_ids": tokens.type_ids if self._tokenizer.has_type_ids else [0] * length,
            "position_ids": range(length),
        }
        return {name: np.array([values[name]], dtype) for name, dtype in self._dtypes.items()}

    def _windows(self, texts: Iterable[str]) -> Iterator[list[str]]:
        is_sequence = isinstance(texts, Iterable) and getattr(texts, "ndim", 1) == 1
        if not is_sequence or isinstance(texts, str | bytes | Mapping):
            raise WorkbenchError(
                f"texts must be a list or a stream of strings, not a {type(texts).__name__}."
            )
        window: list[str] = []
        characters, cores = 0, self.session.cores
        for index, text in enumerate(texts):
            window.append(_checked_text(index, text))
            characters += len(text)
            if len(window) >= _WINDOW_TEXTS_PER_CORE * cores or (
                characters >= _WINDOW_CHARACTERS_PER_CORE * cores and len(window) >= 8 * cores
            ):
                yield window
                window, characters = [], 0
        if window:
            yield window


def _known_count(texts: object) -> int | None:
    return len(texts) if isinstance(texts, Sized) and getattr(texts, "ndim", 1) != 0 else None


def _checked_text(index: int, text: object) -> str:
    if not isinstance(text, str):
        raise WorkbenchError(f"Text {index} is {text!r:.60}, not a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WorkbenchError(f"Text {index} is not valid Unicode at character {error.start}.") from error
    return text


def _open_session(graph: Path, cores: int | None, pad_id: int) -> Session:
    fills = {"input_ids": pad_id, "attention_mask": 0, "token_type_ids": 0, "position_ids": 0}
    names = input_names(graph)
    if "input_ids" not in names or not set(names) <= set(fills):
        raise WorkbenchError(f"{graph} takes {', '.join(names)}; Encoder can supply {', '.join(fills)}.")
    return Session(
        graph, cores, pad={name: fills[name] for name in names} if "attention_mask" in names else None
    )
