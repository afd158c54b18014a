"""Which columns of a table of edges are the source and the target."""

import re
from collections.abc import Collection, Hashable, Sequence
from itertools import product

from workbench.core.errors import WorkbenchError
from workbench.core.user_tables import Table, column_key


def _spellings(stems: str, starts: str = "node", ends: str = "id node nodeid") -> set[str]:
    return set(map("".join, product(["", *starts.split()], stems.split(), ["", *ends.split()])))


_RARER = ("id", "id node nodeid account address name user ip index")
# For the source and for the target, the names to look for, in turn.
_END_NAMES = [
    (_spellings(usual), _spellings(f"{usual} {rarer}", *_RARER), _spellings(letter))
    for usual, rarer, letter in (
        ("source src from sender", "origin initnode", "u"),
        ("target dst dest destination to receiver", "tgt recipient termnode", "v"),
    )
]
# These name the ends only together: alone, `start` may be a time and `row` a row's number.
_PAIRS = (
    (_spellings("start"), _spellings("end")),
    (_spellings("1") - {"1"} | {"id1"}, _spellings("2") - {"2"} | {"id2"}),
    ({"row"}, {"col"}),
)
END_NAMES: set[str] = set().union(
    *_END_NAMES[0], *_END_NAMES[1], *(names for pair in _PAIRS for names in pair)
)
_PARTNERS = {
    "source": "target tgt destination dest dst",
    "src": "target tgt destination dest dst",
    "origin": "destination dest",
    "from": "to",
    "sender": "receiver recipient",
    "u": "v",
}
_SOURCE_WORDS = {*_PARTNERS, "start"} - {"u"}
_TARGET_WORDS = {*" ".join(_PARTNERS.values()).split(), "end"} - {"v"}
_NO_PROSE = re.compile(r".|.*[_\d].*|user|item|node|id", re.IGNORECASE)


def named_keys(columns: Sequence[Hashable] | None) -> set[str]:
    return {column_key(column) for column in columns or () if isinstance(column, str)}


def find_ends(table: Table, start_and_end: bool = True) -> list[int | None]:
    """The positions of the source and the target, where the header names them."""
    if [key for key in table.keys if key in END_NAMES or key == "w"] == ["v", "w"]:
        return [table.keys.index("v"), table.keys.index("w")]  # as in Sedgewick's books
    if matching := _matching_pair(table.keys):
        return list(matching)
    ends = [next((i for i in map(table.find, names) if i is not None), None) for names in _END_NAMES]
    for pair in _PAIRS[not start_and_end :]:
        if ends == [None, None] and not any(names.isdisjoint(table.keys) for names in pair):
            ends = [table.find(names) for names in pair]
    return ends


def _matching_pair(keys: list[str]) -> tuple[int, int] | None:
    """Two names that belong together, so that in `u,v,source` the last is where the edge was found."""
    usual = [
        next(filter(None, ([i for i, key in enumerate(keys) if key in names] for names in role)), [])
        for role in _END_NAMES
    ]
    known = {key: i for i, key in enumerate(keys) if key in END_NAMES}
    pairs = {
        (source, target)
        for key, source in known.items()
        for stem, partners in _PARTNERS.items()
        for partner in partners.split()
        if stem in key and (target := known.get(key.replace(stem, partner, 1))) is not None
        if source in usual[0] or target in usual[1]
    }
    if len(pairs) > 1 and len(usual[0]) == len(usual[1]) == 1 and len({target for _, target in pairs}) == 1:
        pairs = {(source, target) for source, target in pairs if target == source + 1}
    return pairs.pop() if len(pairs) == 1 and len(known) == sum(key in known for key in keys) else None


def in_order(table: Table, first: int, second: int) -> list[int]:
    """Two columns as source and target, unless a word says otherwise, as in `to_station,from_station`."""
    leanings = [
        bool(_SOURCE_WORDS & words) - bool(_TARGET_WORDS & words)
        for words in (set(table.words(first)), set(table.words(second)))
    ]
    return [second, first] if leanings[0] < leanings[1] else [first, second]


def heed_comment(table: Table, third_names: Collection[str]) -> None:
    """Take a comment such as `# t i j` as the header, where position would overrule its one known name."""
    roles = [*(set().union(*names) for names in _END_NAMES), third_names]
    places = {
        (place, role)
        for place, name in enumerate(table.comment_names)
        for role, names in enumerate(roles)
        if column_key(name) in names
    }
    is_misplaced = any(place != role for place, role in places)
    unknown = [name for name in table.comment_names if not any(column_key(name) in names for names in roles)]
    if all(map(_NO_PROSE.fullmatch, unknown)) and (is_misplaced or (2, 2) in places):
        table.rename(table.comment_names)
    elif is_misplaced:
        raise WorkbenchError(
            f"{table.title}: the comment {' '.join(table.comment_names)!r:.80} may name the columns; "
            "pass header=True if it does, or header=False."
        )
