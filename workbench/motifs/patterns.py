"""Motifs: ordered lists of directed edges, written as "01 12 20"."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from workbench.core.errors import WorkbenchError

MAX_VERTICES, MAX_EDGES = 8, 16
# The M names, with their edges, are those of the TEACUPS authors' repository.
NAMED = {
    "M3-0": "01 12 20 01 12 20 01 12 20",
    "M3-1": "01 12 20 01 12 20 02 21 10",
    "M4-1": "01 12 23 32 21 10 01 12 23",
    "M4-2": "01 12 23 30 01 12 23 30",
    "M4-3": "01 12 23 31 12 23 31",
    "M4-4": "02 23 30 01 12 20 01 12 23 30",
    "cycle3": "01 12 20",
    "cycle4": "01 12 23 30",
    "cycle5": "01 12 23 34 40",
    "path4": "01 12 23",
    "path6": "01 12 23 34 45",
    "star6": "01 02 03 04 05",
    "clique4": "01 12 23 31 30 02",
    "scatter-gather": "01 02 03 14 24 34",
}
_EDGE = re.compile(r"([^\W_])([^\W_])|(\w+)>(\w+)")

MotifLike = str | Sequence[tuple[Hashable, Hashable]]


@dataclass(frozen=True)
class Motif:
    """Roles are numbered as they first appear, so the first edge is (0, 1)."""

    edges: tuple[tuple[int, int], ...]
    labels: tuple[str, ...]  # the roles as the user wrote them

    @property
    def vertices(self) -> int:
        return len(self.labels)

    def connected_order(self, edges: Iterable[int]) -> list[int]:
        """From edge 0, always the earliest of `edges` that touches those before it, while there is one."""
        order, reached, waiting = [0], {0, 1}, sorted(set(edges) - {0})
        while touching := [j for j in waiting if reached.intersection(self.edges[j])]:
            order.append(touching[0])
            waiting.remove(touching[0])
            reached.update(self.edges[touching[0]])
        return order

    def roles_of(self, edges: Iterable[int]) -> set[int]:
        return {role for j in edges for role in self.edges[j]}


def parse_motif(motif: MotifLike) -> Motif:
    """From a name in `NAMED`, text such as "01 12 20" or "a->b, b->c", or a list of pairs."""
    pairs = _pairs_in_text(motif) if isinstance(motif, str) else _pairs_in_list(motif)
    if not pairs:
        raise WorkbenchError('The motif has no edges; write them in time order, as "01 12 20".')
    roles = {label: i for i, label in enumerate(dict.fromkeys(label for pair in pairs for label in pair))}
    if len(roles) > MAX_VERTICES or len(pairs) > MAX_EDGES:
        raise WorkbenchError(
            f"The motif is too large: it has {len(roles)} vertices and {len(pairs)} edges, "
            f"and the limits are {MAX_VERTICES} and {MAX_EDGES}."
        )
    for number, (source, target) in enumerate(pairs, 1):
        if source == target:
            raise WorkbenchError(f"Edge {number} of the motif is a self-loop, and self-loops never match.")
    parsed = Motif(tuple((roles[source], roles[target]) for source, target in pairs), tuple(roles))
    reached = parsed.roles_of(parsed.connected_order(range(len(pairs))))
    if apart := [label for label, role in roles.items() if role not in reached]:
        raise WorkbenchError(
            f"The motif is disconnected: no edge joins {', '.join(apart)} to the vertices of its first edge."
        )
    return parsed


def _pairs_in_text(text: str) -> list[tuple[str, str]]:
    text = next((edges for name, edges in NAMED.items() if name.lower() == text.strip().lower()), text)
    pairs = []
    for word in re.findall(r"[^\s,;]+", re.sub(r"\s*(-?>|\N{RIGHTWARDS ARROW})\s*", ">", text)):
        if not (match := _EDGE.fullmatch(word)):
            raise WorkbenchError(
                f'Cannot read {word!r} in the motif. An edge is two characters, as in "01 12 20", or two '
                f'names, as in "a->b". Motifs with names: {", ".join(NAMED)}.'
            )
        pairs.append((match[1] or match[3], match[2] or match[4]))
    return pairs


def _pairs_in_list(pairs: Sequence[tuple[Hashable, Hashable]]) -> list[tuple[str, str]]:
    try:
        return [(str(source), str(target)) for source, target in pairs]
    except (TypeError, ValueError):
        raise WorkbenchError(
            f'A motif is text such as "01 12 20", or a list of (source, target) pairs, not {pairs!r:.80}.'
        ) from None
