"""The texts that a model is given: the user's, checked and a window at a time, and the package's own."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from workbench.chunked.text.tokenizing import Text
from workbench.core.errors import WorkbenchError

SAMPLES = Path(__file__).with_name("samples.json")  # model-written: short and long, in several languages
# Texts are sorted and batched within a window, which bounds the memory.
_WINDOW_TEXTS_PER_CORE = 512
_WINDOW_CHARACTERS_PER_CORE = 2**17
_QUERY_WORDS = 6


def windows(
    texts: Any, checked: Callable[[int, Any], Text], cores: int, ndim: int = 1
) -> Iterator[list[Text]]:
    is_sequence = isinstance(texts, Iterable) and getattr(texts, "ndim", 1) in (1, ndim)
    if not is_sequence or isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
        what = "texts must be a list or a stream of strings" if ndim == 1 else "pairs must be a list of pairs"
        raise WorkbenchError(f"{what}, not a {type(texts).__name__}.")
    window: list[Text] = []
    characters = 0
    for index, given in enumerate(texts):
        window.append(text := checked(index, given))
        characters += len(text) if isinstance(text, str) else len(text[0]) + len(text[1])
        if len(window) >= _WINDOW_TEXTS_PER_CORE * cores or (
            characters >= _WINDOW_CHARACTERS_PER_CORE * cores and len(window) >= 8 * cores
        ):
            yield window
            window, characters = [], 0
    if window:
        yield window


def known_count(texts: object) -> int | None:
    return len(texts) if isinstance(texts, Sized) and getattr(texts, "ndim", 1) != 0 else None


def checked_text(index: int, text: object) -> str:
    if not isinstance(text, str):
        raise WorkbenchError(f"Text {index} is {text!r:.60}, not a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WorkbenchError(f"Text {index} is not valid Unicode at character {error.start}.") from error
    return text


def checked_pair(index: int, pair: Any) -> tuple[str, str]:
    if isinstance(pair, str | bytes | Mapping | set) or known_count(pair) != 2:
        raise WorkbenchError(f"Pair {index} is {pair!r:.60}, not two strings.")
    first, second = pair
    return checked_text(index, first), checked_text(index, second)


def chosen_prompt(prompt: Any, name: Any, prompts: Mapping[str, str]) -> str:
    if prompt is None and name is not None:
        if not isinstance(name, str) or name not in prompts:
            raise WorkbenchError(f"The model has no prompt named {name!r}. It has: {', '.join(prompts)}.")
        prompt = prompts[name]
    if not isinstance(prompt, str | None):
        raise WorkbenchError(f"prompt must be a string, not {prompt!r:.60}.")
    return prompt or ""


def by_any_name(texts: Any, others: dict[str, Any], defaults: Mapping[str, Any]) -> Any:
    """The texts, which the libraries call `inputs` or `sentences`. Other options must equal `defaults`."""
    for name, value in others.items():
        if name in ("inputs", "sentences") and texts is None:
            texts = value
        elif name not in defaults or value != defaults[name]:
            raise WorkbenchError(f"{name}={value!r:.60} is not supported here.")
    return texts


def own_texts(use: str) -> list[str]:
    """For "calibration", which sets int8's scales, or for a "trial", which they have not seen."""
    return json.loads(SAMPLES.read_bytes())[use]


def own_pairs(use: str) -> list[tuple[str, str]]:
    """Each text after its own first words, or, by turns, after those of the text before."""
    texts = own_texts(use)
    return [(" ".join(texts[i - i % 2].split()[:_QUERY_WORDS]), text) for i, text in enumerate(texts)]
