"""What each study is for, and which fits a user's model. docs/adding-a-study.md describes the guides."""

import json
import re
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from workbench.core.catalogue import is_offline
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.models.hub import model_folder
from workbench.runner.guides import Guide, guide_of
from workbench.runner.studies import START, Study, find_studies

_NAMED_KINDS = 6
_LISTED_FILES = 1000
_OPTIMIZE = "optimize"  # the row of the start notebook's guide
_ORDER_OF_KIND = {"makes it faster": 0, "simulator": 2}


def _guides() -> list[tuple[Study, Guide]]:
    return [(study, guide_of(study)) for study in find_studies() if study.name != START]


class _StudiesTable(pd.DataFrame):
    """A DataFrame that a notebook shows with links to the papers and the notebooks."""

    def _repr_html_(self) -> str:
        urls = {name: each.get("url") for _, guide in _guides() for name, each in guide.papers.items()}

        def link(text: str, url: str | None) -> str:
            return f'<a href="{escape(url)}">{escape(text)}</a>' if url else escape(text)

        def papers(names: str) -> str:
            return ", ".join(link(name, urls.get(name)) for name in names.split(", "))

        formatters = dict.fromkeys(self.columns, lambda value: escape(str(value)))
        formatters |= {"notebook": lambda name: link(name, quote(name)), "papers": papers}
        with pd.option_context("display.max_colwidth", None):
            return self.to_html(index=False, escape=False, formatters=formatters, border=0)


def studies() -> pd.DataFrame:
    """A row for each installed study: what it is for, its notebook, and the call to take away.

    Returns:
        The columns `study`, `purpose`, `notebook`, `call` and `papers`. A notebook shows them with links.

    Example:
        >>> from workbench import start
        >>> "gnn" in set(start.studies().study)
        True
    """
    rows = [
        (study.name, guide.purpose, study.path.name, guide.call, ", ".join(guide.papers))
        for study, guide in _guides()
    ]
    return _StudiesTable(rows, columns=["study", "purpose", "notebook", "call", "papers"])


def advise(model: Any) -> pd.DataFrame:
    """Which studies apply to a model or to data, and why. Of a hub model no weights are fetched.

    Args:
        model: an `nn.Module` or other object, the path of a file or folder, or a Hugging Face name.

    Returns:
        A row a study, and one for `optimize`: `fits`, `reason`, `next_step` and `kind`. The best route to a
        faster model comes first, and simulators last. If none fits, a first row named "none" says so. A fit
        promises no gain: the study measures that.

    Example:
        >>> from torch_geometric.nn import GCN
        >>> from workbench import start
        >>> start.advise(GCN(8, 16, num_layers=2)).set_index("study").reason["gnn"]
        'it handles 2 GCNConv...'
    """
    guides = [
        (_OPTIMIZE if each.name == START else each.name, each, guide_of(each)) for each in find_studies()
    ]
    config = None
    if isinstance(model, str | Path):
        config = _config_of_named(model, [guide for *_, guide in guides])
    rows = []
    for name, study, guide in guides:
        own_call = ""
        if config:
            fits, reason, own_call = _fit_of_config(config, guide)
        else:
            fits, reason = _fit_of_name(model, guide) if isinstance(model, str | Path) else _fit(model, guide)
        if not (guide.classes or guide.base_classes or guide.files or guide.hub_models):
            reason = f"it does not say what it takes; see {study.path.name}"
        elif fits and guide.caveat:
            reason += f"; {guide.caveat}"
        step = (own_call or guide.call or f"open {study.path.name}") if fits else ""
        # A call written for this very architecture beats the general search.
        place = (not fits, not own_call, name != _OPTIMIZE, _ORDER_OF_KIND.get(guide.kind, 1))
        rows.append((place, (name, fits, reason, step, guide.kind)))
    ordered = [row for _, row in sorted(rows, key=lambda each: each[0])]
    if not any(fits for _, fits, *_ in ordered):
        ordered.insert(
            0, ("none", False, "no installed study applies", "time your own ideas with workbench.compare", "")
        )
    return pd.DataFrame(ordered, columns=["study", "fits", "reason", "next_step", "kind"])


def _hub_config(name: str | Path) -> dict[str, Any] | None:
    """None for a file, for a folder that is no model, or where the hub cannot be asked."""
    with suppress(WorkbenchError, OSError, ValueError):
        config = json.loads((model_folder(name, ["config.json"]) / "config.json").read_bytes())
        return config if isinstance(config, dict) and "model_type" in config else None
    return None


def _fit_of_config(config: dict[str, Any], guide: Guide) -> tuple[bool, str, str]:
    """With the guide's call for this architecture, if it has one."""
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    fits = (
        guide.hub_models
        and all(map(config.get, guide.hub_needs))
        and not any(map(config.get, guide.hub_refuses))
    )
    calls = (call for pattern, call in guide.hub_calls.items() if fits and fnmatchcase(architecture, pattern))
    reason = f"its call {'takes' if fits else 'does not take'} a {architecture} by name"
    return fits, reason, next(calls, "")


def _matches(kind: type, patterns: list[str]) -> bool:
    return any(fnmatchcase(f"{kind.__module__}.{kind.__name__}", pattern) for pattern in patterns)


def _fit(model: Any, guide: Guide) -> tuple[bool, str]:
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


def _fit_of_name(name: str | Path, guide: Guide) -> tuple[bool, str]:
    path = input_path(name)
    if not path.exists():
        if guide.hub_needs or guide.hub_refuses:
            return False, "it takes only some models, and this one's config could not be fetched"
        return guide.hub_models, f"its call takes {'' if guide.hub_models else 'no '}Hugging Face names"
    for file in sorted(islice(path.iterdir(), _LISTED_FILES)) if path.is_dir() else [path]:
        if _is_among(file, guide):
            return True, f"it reads files such as {file.name}"
    return False, f"its call does not take {path.name or path}"


def _is_among(file: Path, guide: Guide) -> bool:
    name = re.sub(r"\.(gz|bz2|xz)$", "", file.name.lower())
    return any(fnmatchcase(name, pattern) for pattern in guide.files)


def _config_of_named(name: str | Path, guides: list[Guide]) -> dict[str, Any] | None:
    """As `_hub_config`, but a name that can be neither a file nor a model is an error."""
    is_present = str(name) and input_path(name).exists()
    may_be_on_hub = (
        isinstance(name, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
        and not re.search(r"\.[a-z]{2,4}$", name)
        and not any(_is_among(Path(name), guide) for guide in guides)
    )
    config = _hub_config(name) if is_present or may_be_on_hub else None
    # The oldest models have no owner, as bert-base-uncased. Only the hub tells those from a typo.
    looks_right = "/" in str(name) or (is_offline() and re.search(r"[\d-]", str(name)))
    if not (config or is_present or (may_be_on_hub and looks_right)):
        raise WorkbenchError(
            f"{str(name)!r} is no file or folder, and no Hugging Face name like owner/model."
        )
    return config
