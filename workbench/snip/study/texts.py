"""Text to train and to test on, and the windows that are drawn from it."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workbench.core import catalogue, provenance
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.core.text_files import encoding_of, open_text

MOST_CHARACTERS = 2_000_000
_GENERATED_CHARACTERS = 300_000


@dataclass(frozen=True)
class Text:
    name: str
    input: str  # real or generated
    training: str
    held_out: str

    @property
    def digest(self) -> str:
        return provenance.hash_of([self.training, self.held_out])


def _split(name: str, input: str, text: str) -> Text:
    cut = len(text) * 9 // 10
    return Text(name, input, text[:cut], text[cut:])


def generated_text(characters: int = _GENERATED_CHARACTERS) -> str:
    """Random words with Zipf's frequencies, each followed mostly by one of a few others."""
    rng = np.random.default_rng(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstv" for vowel in "aeiou"]
    words = ["".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(500)]
    followers = rng.zipf(1.3, (len(words), 8)) % len(words)
    word, pieces = 0, []
    for choice, ends in zip(
        rng.geometric(0.4, characters // 3) % 8, rng.random(characters // 3) < 0.1, strict=True
    ):
        word = int(rng.integers(len(words))) if ends else followers[word, choice]
        pieces.append((".\n" if ends else " ") + words[word])
    return "".join(pieces)[:characters]


def generated() -> Text:
    return _split("made-up words", "generated", generated_text())


def named_text(name: str) -> Text:
    """Tiny Shakespeare with its last tenth held out, or WikiText-2's validation and test texts."""
    try:
        paths = sorted(catalogue.fetch(name), reverse=True)
    except catalogue.DataUnavailableError as error:
        print(f"Generated text stands in: {error}", file=sys.stderr)
        return generated()
    texts = [path.read_text(encoding="utf-8") for path in paths]
    return Text(name, "real", *texts) if len(texts) == 2 else _split(name, "real", texts[0])


def own_text(file: str | Path) -> Text:
    """The start of a user's file, with the last tenth of that held out."""
    path = input_path(file)
    with open_text(path, encoding_of(path)) as opened:
        text = opened.read(MOST_CHARACTERS)
    provenance.note_file(path)
    return _split(path.name, "real", text)


def windows(ids: Tensor, count: int, length: int, *seed: int) -> Tensor:
    """`count` runs of `length` tokens, at places that depend on `seed` alone."""
    if len(ids) < length:
        raise WorkbenchError(
            f"The text is too short: a part of it has {len(ids)} tokens, and {length} are needed."
        )
    starts = np.random.default_rng(seed).integers(len(ids) - length + 1, size=count)
    return torch.stack([ids[start : start + length] for start in starts])
