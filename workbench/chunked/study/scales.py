"""How much each scale measures."""

from dataclasses import dataclass, field

from workbench.chunked.job import Policy
from workbench.core.checks import one_of, whole_number

Lengths = tuple[int, ...]

_SEEDS_PER_RUN = 1000  # more than any scale has draws or pages


@dataclass(frozen=True)
class MixGrid:
    """The paper's four BERT experiments, for one model."""

    draws: dict[int, tuple[int, int]]  # by batch size: how many batches of random lengths, and their rounds
    presets: tuple[Lengths, ...]
    shorts: tuple[int, ...]  # how many sequences of 16 go with one of 256
    equal: tuple[tuple[int, int], ...]  # (count, length)
    rounds: int


@dataclass(frozen=True)
class Grid:
    scale: str
    seed: int
    sentences: int
    paragraphs: int
    mixes: tuple[MixGrid, ...]  # for the main model, then for BERT-base
    receipts: int
    whole_receipts: int  # those of them that also go through the whole pipeline
    lines_per_receipt: int | None
    box_counts: tuple[int, ...]
    rounds: int
    rounds_per_sample: int  # for one receipt: the interval comes from the many of them
    calls: int  # that a corpus is dealt into, each a round of timing
    embedded_corpora: int  # how many of the corpora the precisions are compared on
    queries: int  # to rerank for
    waits: int  # rounds of single queries, and of new processes
    rivals: dict[str, Policy] = field(default_factory=dict, compare=False)  # the user's, by their rows' names

    def seed_of(self, number: int) -> int:
        """For a numbered draw or page. No run with another seed gets the same one."""
        return self.seed * _SEEDS_PER_RUN + number


_SIZES: dict[str, dict] = {
    "smoke": {
        "sentences": 24,
        "paragraphs": 3,
        "mixes": (MixGrid({8: (2, 1)}, ((16, 64, 256),), (3,), ((4, 16),), rounds=2),),
        "receipts": 1,
        "whole_receipts": 1,
        "lines_per_receipt": 4,
        "box_counts": (2, 3),
        "rounds": 1,
        "calls": 1,
        "embedded_corpora": 1,
        "queries": 0,
        "waits": 1,
        "rounds_per_sample": 1,
    },
    "quick": {
        "sentences": 144,
        "paragraphs": 12,
        "calls": 6,
        "embedded_corpora": 1,
        "queries": 0,
        "waits": 3,
        "mixes": (MixGrid({8: (2, 1)}, ((16, 64, 256),), (7,), ((4, 64), (16, 16)), rounds=6),),
        "receipts": 2,
        "whole_receipts": 1,
        "lines_per_receipt": 12,
        "box_counts": (2, 6),
        "rounds": 6,
        "rounds_per_sample": 1,
    },
    "paper": {
        "sentences": 872,
        "paragraphs": 240,
        "calls": 9,
        "embedded_corpora": 2,
        "queries": 18,
        "waits": 15,
        "mixes": (
            MixGrid(
                draws={2: (3, 3), 4: (3, 2), 8: (20, 1)},
                presets=((16, 64, 256), (16, 512)),
                shorts=(1, 7, 15),
                equal=((4, 16), (4, 128), (16, 16)),
                rounds=11,
            ),
            MixGrid({}, ((16, 64, 256),), (3,), ((4, 64),), rounds=6),
        ),
        "receipts": 8,
        "whole_receipts": 2,
        "lines_per_receipt": None,
        "box_counts": (2, 5, 12),
        "rounds": 6,
        "rounds_per_sample": 2,
    },
}


def grid_for(scale: str, seed: int = 0) -> Grid:
    """How many texts, mixes, receipts and rounds a scale measures."""
    one_of("scale", scale, _SIZES)
    return Grid(scale, whole_number("seed", seed), **_SIZES[scale])
