"""What the `.toml` file beside a notebook says of its study. docs/adding-a-study.md describes the keys."""

import ast
import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from workbench.core.errors import WorkbenchError
from workbench.runner.studies import Study, read_study, shipped_notebooks


@dataclass(frozen=True)
class Guide:
    purpose: str
    call: str = ""
    classes: list[str] = field(default_factory=list)
    base_classes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    hub_models: bool = False
    hub_needs: list[str] = field(default_factory=list)
    hub_refuses: list[str] = field(default_factory=list)
    hub_calls: dict[str, str] = field(default_factory=dict)
    kind: str = ""
    caveat: str = ""
    papers: dict[str, dict[str, str]] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)

    def paper_named_in(self, text: str) -> str:
        """For a claim that was stored without its paper. A study of one paper needs no naming."""
        return next((name for name in self.papers if name in text or len(self.papers) == 1), "")

    def cause_of_miss(self, claim: str) -> str:
        return next((cause for pattern, cause in self.causes.items() if fnmatchcase(claim, pattern)), "")


def guide_of(study: Study) -> Guide:
    path = study.path.with_suffix(".toml")
    if not path.exists():
        return Guide(study.title)
    try:
        return Guide(**tomllib.loads(path.read_text(encoding="utf-8")))
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise WorkbenchError(f"{path} is not a study's guide: {error}.") from error


def shipped_guide(name: str) -> Guide:
    """An empty one for a user's own study."""
    path = shipped_notebooks().get(name)
    return guide_of(read_study(path)) if path else Guide("")


def shipped_captions(name: str) -> dict[str, str]:
    """The captions that today's notebook gives its figures, for runs that stored none."""
    path, captions = shipped_notebooks().get(name), {}
    for node in ast.walk(ast.parse(read_study(path).code if path else "")):
        match node:
            case ast.Call(
                ast.Attribute(attr="figure"), [ast.Constant(str(figure)), _, ast.Constant(str(caption))]
            ):
                captions[figure] = caption
    return captions
