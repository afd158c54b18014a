"""What `Encoder`, `Reranker` and `Classifier` share: the tokenizer, the graph, and the choice of engine."""

import sys
import threading
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from tqdm import tqdm

from workbench.chunked.cache import digest, recalled, remember
from workbench.chunked.job import Policy
from workbench.chunked.parts import Feed
from workbench.chunked.policies import at_most, checked_policy
from workbench.chunked.prepared import inspect_model, processor
from workbench.chunked.session import Session
from workbench.chunked.text import texts as given
from workbench.chunked.text.conversion import onnx_graph, output_name
from workbench.chunked.text.engines import FLOAT32, PACKAGES, PRECISIONS, Engine, Source, ladders
from workbench.chunked.text.lengths import LengthCheck
from workbench.chunked.text.model_files import files_key
from workbench.chunked.text.race import UNLUCKY, Choice, is_outgrown, race, sampled
from workbench.chunked.text.tokenizing import Text, Tokenizer, Tokens
from workbench.chunked.text.transformer import Transformer
from workbench.core.checks import number, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.machine import usable_cores
from workbench.core.progress import bar_options
from workbench.models import int8

_RANDOM_LENGTHS = (8, 24, 64, 160)  # of the calibration's rows of random tokens, which cover any language


class TextModel(ABC):
    """A transformer that takes texts. A subclass says what its answers are, and how far two differ."""

    _ndim = 1  # of an array of its inputs
    device = "cpu"
    folder: Path
    prompts: Mapping[str, str] = MappingProxyType({})
    default_prompt_name: str | None = None

    def __init__(
        self,
        transformer: Transformer,
        cores: int | None,
        max_length: int | None,
        precision: str,
        max_error: float,
    ) -> None:
        self.precision = one_of("precision", precision, PRECISIONS)
        self._chosen_prompt(None, None)
        self.max_error = number("max_error", max_error, finite=False)
        self._cores = usable_cores() if cores is None else whole_number("cores", cores, 1)
        self._transformer, self._tokenizer = transformer, Tokenizer(transformer, max_length)
        graph = onnx_graph(transformer, self._tokenizer.has_type_ids)
        self.onnx_path = graph.path
        calibration_key = [digest(given.SAMPLES), self._tokenizer.key, self.max_length]
        calibration = partial(self._calibration_feeds, self._tokenizer)
        self._source = Source(
            transformer, graph.path, self._tokenizer.pad_id, self._cores, calibration, calibration_key
        )
        self._source.fills()  # a graph with other inputs is refused here
        self._sessions: dict[Engine, Session] = {}
        self._lock = threading.RLock()
        self._check_length = LengthCheck(transformer, self._tokenizer, graph, partial(self._session, FLOAT32))
        self._choice, self._is_settled = self._first_choice(), precision != "auto"
        if self._choice:
            output_name(self.session, self.onnx_path, transformer.has_head)
            self._warn_of(self._choice)

    @property
    def max_length(self) -> int:
        """The most tokens that a text keeps."""
        return self._tokenizer.max_length

    @max_length.setter
    def max_length(self, tokens: int) -> None:
        self._tokenizer = Tokenizer(self._transformer, tokens)

    max_seq_length = max_length

    @property
    def choice(self) -> Choice | None:
        """The back end and precision in force, and their error. With "auto", None until the first race."""
        return self._choice

    @property
    def session(self) -> Session:
        """The `Session` that runs the model."""
        return self._session(self._choice.engine if self._choice else FLOAT32)

    @session.setter
    def session(self, session: Session) -> None:
        self._sessions[self._choice.engine if self._choice else FLOAT32] = session

    def calibrate(self, texts: Iterable[Any], *, cache: bool = True) -> Choice:
        """Choose afresh, on a sample of these texts. With `cache`, later processes take the same choice."""
        tokenized = self._tokenizer(next(self._windows(texts), []), self._prompt)
        if not tokenized:
            raise WorkbenchError("calibrate needs at least one text.")
        with self._lock:
            self._choice, self._is_settled = self._raced(tokenized, self._prompt, cache), True
            self._warn_of(self._choice)
            return self._choice

    def feeds(self, texts: Iterable[Any]) -> list[Feed]:
        """The texts tokenised, as feeds for `self.session`."""
        checked = [text for window in self._windows(texts) for text in window]
        return self._feeds(self.session, self._tokenizer(checked, self._prompt))

    @abstractmethod
    def _answers(self, session: Session, tokenized: list[Tokens], prompt: str, policy: Any) -> np.ndarray:
        """A row for each text."""

    @abstractmethod
    def _error(self, actual: np.ndarray, expected: np.ndarray) -> float: ...

    @property
    def _prompt(self) -> str:
        return self._chosen_prompt(None, None)

    def _chosen_prompt(self, prompt: Any, name: Any) -> str:
        return given.chosen_prompt(prompt, self.default_prompt_name if name is None else name, self.prompts)

    def _checked(self, index: int, text: Any) -> Text:
        return given.checked_text(index, text)

    def _windows(self, texts: Any) -> Iterator[list[Text]]:
        return given.windows(texts, self._checked, self._cores, self._ndim)

    def _blocks(
        self,
        texts: Any,
        prompt: str,
        progress: bool,
        policy: str | Policy,
        batch_size: int | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> Iterator[np.ndarray]:
        """The answers, a window at a time."""
        policy, tokenizer = checked_policy(policy), tokenizer or self._tokenizer
        if batch_size is not None:
            policy = at_most(policy, whole_number("batch_size", batch_size, 1))
        done, has_warned, total = 0, False, given.known_count(texts)
        with (
            tqdm(desc="Encoding", total=total, unit="text", **bar_options())
            if progress
            else nullcontext() as bar
        ):
            for window in self._windows(texts):
                tokenized = tokenizer(window, prompt)
                cut = next((i for i, tokens in enumerate(tokenized) if tokens.is_cut), None)
                if cut is not None and not has_warned:
                    has_warned = True
                    warnings.warn(
                        f"Text {done + cut} is longer than the limit of {tokenizer.max_length} tokens. "
                        "It is truncated, as is any other that is too long.",
                        stacklevel=_callers_level(),
                    )
                try:
                    self._settle(tokenized, prompt)
                    block = self._answers(self.session, tokenized, prompt, policy)
                except WorkbenchError as error:
                    raise type(error)(f"Among the texts from number {done} on: {error}") from error
                done += len(window)
                if bar is not None:
                    bar.update(len(window))
                yield block

    def _run(
        self, session: Session, tokenized: list[Tokens], policy: Any, then: Callable[[np.ndarray], Any]
    ) -> list[Any]:
        """What `then` makes of each text's output."""
        outputs = [output_name(session, self.onnx_path, self._transformer.has_head)]
        return session.prun(
            outputs, self._feeds(session, tokenized), policy, then=lambda out: then(out[0][0])
        )

    def _feeds(self, session: Session, tokenized: list[Tokens]) -> list[Feed]:
        self._check_length(max((len(tokens.ids) for tokens in tokenized), default=0))
        dtypes = {node.name: node.type[len("tensor(") : -1] for node in session.get_inputs()}
        return [self._feed(tokens, dtypes) for tokens in tokenized]

    def _feed(self, tokens: Tokens, dtypes: dict[str, str]) -> Feed:
        length = len(tokens.ids)
        values = {
            "input_ids": tokens.ids,
            "attention_mask": [1] * length,
            "token_type_ids": tokens.type_ids if self._tokenizer.has_type_ids else [0] * length,
            "position_ids": range(length),
        }
        return {
            name: np.array([values[name]], np.int32 if dtype == "int32" else np.int64)
            for name, dtype in dtypes.items()
        }

    def _session(self, engine: Engine) -> Session:
        if session := self._sessions.get(engine):
            return session
        with self._lock:
            if engine not in self._sessions:
                self._sessions[engine] = self._source.open(engine)
            return self._sessions[engine]

    def _calibration_feeds(self, tokenizer: Tokenizer) -> list[Feed]:
        pairs = given.own_pairs("calibration") if self._transformer.has_head else []
        tokenized = tokenizer([*given.own_texts("calibration"), *pairs[1::3]], "")
        rng, words = np.random.default_rng(0), tokenizer.backend.get_vocab_size(with_added_tokens=False)
        random_texts = [tokenizer.backend.decode(rng.integers(0, words, n).tolist()) for n in _RANDOM_LENGTHS]
        dtypes = inspect_model(self.onnx_path).inputs
        return [
            self._feed(tokens, dtypes) for tokens in tokenized + tokenizer(random_texts, "") if tokens.ids
        ]

    def _first_choice(self) -> Choice | None:
        if self.precision == "float32":
            return Choice()
        if stored := recalled("choices", self._choice_key()):
            return Choice(**stored)
        return None if self.precision == "auto" else self._raced([], self._prompt)

    def _settle(self, tokenized: list[Tokens], prompt: str) -> None:
        """With "auto", the first texts decide. After them an object's answers never change."""
        if not self._is_settled:
            with self._lock:
                if not self._is_settled and (not self._choice or is_outgrown(self._choice, len(tokenized))):
                    self._choice = self._raced(tokenized, prompt)
                self._is_settled = True

    def _raced(self, tokenized: list[Tokens], prompt: str, cache: bool = True) -> Choice:
        if self.precision == "float32" or not (candidates := ladders(self.precision)):
            return Choice()
        spare = given.own_texts("trial") if self._ndim == 1 else given.own_pairs("trial")
        sample, own = sampled(tokenized, partial(self._tokenizer, spare, prompt))

        def opened(engine: Engine) -> Callable[[list[Tokens]], np.ndarray]:
            return partial(self._answers, self._session(engine), prompt=prompt, policy="auto")

        choice = race(opened, candidates, sample, self._error, self.max_error, self.precision != "auto")
        choice = replace(choice, own_texts=own)
        self._sessions = {choice.engine: self._session(choice.engine)}
        if cache and not any(row["fate"].startswith(UNLUCKY) for row in choice.rows):
            remember("choices", self._choice_key(), asdict(choice))
        return choice

    def _choice_key(self) -> list[Any]:
        """All that the error depends on: the graph, our code, and the settings around the transformer."""
        code = [Path(__file__).with_name(f"{name}.py") for name in ("race", "engines", "fusion", "runtimes")]
        installed = [package for package in PACKAGES.values() if find_spec(package)]
        files = files_key([*inspect_model(self.onnx_path).files, *code, Path(int8.__file__)], installed)
        around = [
            *self.folder.glob("*.json"),
            *(path for path in self.folder.glob("[1-9]*_*/*") if path.is_file()),
        ]
        settings = [type(self).__name__, self.precision, self.max_error, self._source.calibration_key]
        settings += [sorted(map(digest, around)), self._prompt, getattr(self, "truncate_dim", None)]
        return [files, *settings, self._cores, processor()]

    def _warn_of(self, choice: Choice) -> None:
        """A precision that was asked for by name may be absent, inaccurate or slow here."""
        if self.precision in ("float32", "auto"):
            return
        fault = ""
        if choice.precision != self.precision:
            cause = choice.rows[-1]["fate"] if choice.rows else "this CPU has no instructions for it"
            fault = f"cannot be used ({cause}), so the model runs in float32"
        elif not choice.error <= self.max_error:
            fault = f"has an error of {choice.error:.2g}, which is over max_error={self.max_error:g}"
        elif choice.speedup < 1:
            fault = f"runs at {choice.speedup:.2f} times the speed of float32 on this CPU"
        if fault:
            warnings.warn(
                f'{self.precision} {fault}. precision="auto" finds the best.', stacklevel=_callers_level()
            )


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this package, however many generators lie between."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(
        1 for _ in takewhile(lambda frame: frame.f_globals.get("__package__") == __package__, frames)
    )


def check_device(device: Any) -> None:
    if str(device) not in ("None", "cpu"):
        raise WorkbenchError(f"This model runs on the CPU, not on {device!r}.")
