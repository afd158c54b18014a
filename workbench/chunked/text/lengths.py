"""Whether a graph is still right on long texts, and without the padding that a model's settings ask for.

A trace keeps one side of each Python branch on the length. A model's limit may be too long to try in
advance, so the graph is compared with the model again when a text is longer than any before it.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from workbench.chunked.cache import cache_path
from workbench.chunked.session import Session
from workbench.chunked.text.conversion import (
    CHECKED_TOKENS,
    TOLERANCE,
    Graph,
    example_feed,
    graph_states,
    model_states,
    pytorch_model,
)
from workbench.chunked.text.model_files import files_key, refusal
from workbench.chunked.text.tokenizing import Tokenizer
from workbench.chunked.text.transformer import Transformer
from workbench.core.agreement import relative_error
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.files import write_atomically

_TRIED_AT_ONCE_TOKENS = 512


class LengthCheck:
    """Call it with a text's number of tokens. The longest that passed is kept in the cache."""

    def __init__(
        self, transformer: Transformer, tokenizer: Tokenizer, graph: Graph, session: Callable[[], Session]
    ) -> None:
        self._transformer, self._tokenizer = transformer, tokenizer
        self._graph, self._session, self._lock = graph, session, threading.Lock()
        if transformer.pads_always:
            self._refuse_padding_that_matters()
        if graph.cache_entry is None:
            return
        padding = [transformer.call_options, tokenizer.padded_length(1)] * transformer.pads_always
        key = [graph.cache_entry.name, files_key([Path(__file__)], []), padding]
        self._record = cache_path("checked", key)
        try:
            self._longest = int(self._record.read_bytes())
        except (OSError, ValueError):
            self._longest = 0 if padding else CHECKED_TOKENS
            with suppress(WorkbenchError):  # shorter texts may still be right
                self(min(tokenizer.max_length, _TRIED_AT_ONCE_TOKENS))
            write_atomically(self._record, str(self._longest))

    def __call__(self, length: int) -> None:
        if self._graph.cache_entry is None or length <= self._longest:
            return
        with self._lock:
            if length > self._longest:
                self._compare(length)
                self._longest = length
                write_atomically(self._record, str(length))

    def _compare(self, length: int) -> None:
        config, padded = self._transformer.config, self._tokenizer.padded_length(length)
        feed = example_feed([length, padded], config.get("vocab_size", 0))
        # Eager attention holds all the scores in memory, but only it can cap them.
        attention = "eager" if config.get("attn_logit_softcapping") else None
        what = f"A text of {length} tokens"
        if padded > length:
            what += f", which processing_kwargs gives padding to {padded},"
        try:
            # A fresh model: after one short text, BigBird never uses sparse attention again.
            with pytorch_model(self._transformer, self._graph.inputs, attention) as model:
                expected = model_states(model, {name: rows[:1] for name, rows in feed.items()})
            expected = self._start(expected, length)
            error = relative_error(self._states(feed, length), expected)
        except Exception as failure:  # a model may raise anything
            raise WorkbenchError(
                f"{what} cannot be run by the model in {self._transformer.folder}, or by its ONNX graph. "
                f"Pass a smaller max_length. The error was: {first_line(failure)}"
            ) from failure
        if error > TOLERANCE:
            raise WorkbenchError(
                f"{what} is too long for the ONNX graph of {self._transformer.folder}, whose outputs then "
                f"differ from the model's by {error:.1g}. The model changes its steps with the length, as "
                "with block-sparse attention or dynamic RoPE, and a graph cannot. Pass a smaller max_length."
            )

    def _states(self, feed: dict[str, np.ndarray], width: int) -> np.ndarray:
        """The graph's, for the start of the first row."""
        start = {name: rows[:1, :width] for name, rows in feed.items()}
        return graph_states(self._session(), start, self._graph.path, self._transformer.has_head)

    def _start(self, output: np.ndarray, width: int) -> np.ndarray:
        return output if self._transformer.has_head else output[:, :width]

    def _refuse_padding_that_matters(self) -> None:
        """Texts run without their padding, which gives most models the same result sooner."""
        transformer = self._transformer
        feed = example_feed([3, CHECKED_TOKENS], transformer.config.get("vocab_size", 0))
        feed["input_ids"][0, 3:] = self._tokenizer.pad_id
        padded = self._start(self._states(feed, min(CHECKED_TOKENS, self._tokenizer.max_length)), 3)
        if not self._tokenizer.has_mask or relative_error(self._states(feed, 3), padded) > TOLERANCE:
            where = f"{transformer.folder}, whose results depend on padding,"
            raise refusal(where, "processing_kwargs", transformer.call_options)
