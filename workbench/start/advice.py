"""What each study is for, and which fits a user's model. docs/adding-a-study.md describes the guides."""

import re
import tomllib
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.files import user_path
from workbench.runner.studies import START, Study, find_studies

_NAMED_KINDS = 6
_LISTED_FILES = 1000


@dataclass(frozen=True)
class _Guide:
    purpose: str
    call: str = ""
    classes: list[str] = field(default_factory=list)
    base_classes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    hub_models: bool = False
    caveat: str = ""


def _guides() -> list[tuple[Study, _Guide]]:
    return [(study, _guide_of(study)) for study in find_studies() if study.name != START]


def _guide_of(study: Study) -> _Guide:
    path = study.path.with_suffix(".toml")
    if not path.exists():
        return _Guide(study.title)
    try:
        return _Guide(**tomllib.loads(path.read_text(encoding="utf-8")))
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise WorkbenchError(f"{path} is not a study's guide: {error}.") from error


def studies() -> pd.DataFrame:
    """A row for each installed study: what it is for, its notebook, and the call to take away.

    Returns:
        The columns `study`, `purpose`, `notebook` and `call`.

    Example:
        >>> from workbench import start
        >>> "gnn" in set(start.studies().study)
        True
    """
    rows = [(study.name, guide.purpose, study.path.name, guide.call) for study, guide in _guides()]
    return pd.DataFrame(rows, columns=["study", "purpose", "notebook", "call"])


def advise(model: Any) -> pd.DataFrame:
    """Which studies apply to a model or to data, and why. Nothing is loaded, run or changed.

    Args:
        model: an `nn.Module` or other object, the path of a file or folder, or a Hugging Face name.

    Returns:
        A row a study: `fits`, `reason` and `next_step`. If none fits, a first row named "none" says so.
        A fit promises no gain: the study measures that.

    Example:
        >>> from torch_geometric.nn import GCN
        >>> from workbench import start
        >>> start.advise(GCN(8, 16, num_layers=2)).set_index("study").reason["gnn"]
        'it handles 2 GCNConv...'
    """
    guides = _guides()
    if isinstance(model, str | Path):
        _require_file_or_hub_name(model, [guide for _, guide in guides])
    rows = []
    for study, guide in guides:
        fits, reason = _fit_of_name(model, guide) if isinstance(model, str | Path) else _fit(model, guide)
        if not (guide.classes or guide.base_classes or guide.files or guide.hub_models):
            reason = f"it does not say what it takes; see {study.path.name}"
        elif fits and guide.caveat:
            reason += f"; {guide.caveat}"
        rows.append((study.name, fits, reason, (guide.call or f"open {study.path.name}") if fits else ""))
    if not any(fits for _, fits, *_ in rows):
        rows.insert(
            0, ("none", False, "no installed study applies", "time your own ideas with workbench.compare")
        )
    table = pd.DataFrame(rows, columns=["study", "fits", "reason", "next_step"])
    return table.sort_values("fits", ascending=False, kind="stable", ignore_index=True)


def _matches(kind: type, patterns: list[str]) -> bool:
    return any(fnmatchcase(f"{kind.__module__}.{kind.__name__}", pattern) for pattern in patterns)


def _fit(model: Any, guide: _Guide) -> tuple[bool, str]:
    handled: Counter[str] = Counter()
    others: Counter[str] = Counter()

    def visit(part: Any) -> None:
        kind = type(part)
        is_module = hasattr(part, "named_modules")
        if _matches(kind, guide.classes) or any(_matches(base, guide.base_classes) for base in kind.__mro__):
            handled[kind.__name__] += 1
            return
        # Layers with weights, and graph layers, are where the time goes; containers and activations are not.
        if is_module and (list(part.parameters(recurse=False)) or hasattr(part, "propagate")):
            others[kind.__name__] += 1
        for child in part.children() if is_module else ():
            visit(child)

    visit(model)
    if not handled:
        return False, f"it does not handle {_counted(others) or type(model).__name__}"
    return True, f"it handles {_counted(handled)}" + (f", and not {_counted(others)}" if others else "")


def _counted(kinds: Counter[str]) -> str:
    named = ", ".join(f"{count} {name}" for name, count in kinds.most_common(_NAMED_KINDS))
    return named + (f" and {len(kinds) - _NAMED_KINDS} more kinds" if len(kinds) > _NAMED_KINDS else "")


def _fit_of_name(name: str | Path, guide: _Guide) -> tuple[bool, str]:
    path = user_path(name)
    if not path.exists():
        return guide.hub_models, f"it takes {'' if guide.hub_models else 'no '}Hugging Face names"
    for file in sorted(islice(path.iterdir(), _LISTED_FILES)) if path.is_dir() else [path]:
        if _is_among(file, guide):
            return True, f"it reads files such as {file.name}"
    return False, f"it does not read {path.name or path}"


def _is_among(file: Path, guide: _Guide) -> bool:
    name = re.sub(r"\.(gz|bz2|xz)$", "", file.name.lower())
    return any(fnmatchcase(name, pattern) for pattern in guide.files)


def _require_file_or_hub_name(name: str | Path, guides: list[_Guide]) -> None:
    is_hub_name = (
        isinstance(name, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        and not re.search(r"\.[a-z]{2,4}$", name)
        and not any(_is_among(Path(name), guide) for guide in guides)
    )
    if not is_hub_name and not (str(name) and user_path(name).exists()):
        raise WorkbenchError(
            f"{str(name)!r} is no file or folder, and no Hugging Face name like owner/model."
        )
