"""A plan: a precision for each linear layer, by name. It is stored as JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core import provenance
from workbench.core.checks import of_type, whole_number
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.files import file_path, input_path, write_atomically
from workbench.core.text_files import encoding_of, open_text
from workbench.snip.products import FP4, FP8, HIGH, Recipe

FORMAT = 1
_KIND = "workbench.snip.Plan"
_MAX_CHARACTERS = 2**28


@dataclass(frozen=True)
class LayerPlan:
    precision: str
    shape: tuple[int, int]  # outputs, inputs
    flops: int  # in one step on the batch that was planned on
    stage: int = 0

    def __post_init__(self) -> None:
        if self.precision not in (FP4, FP8, HIGH):
            raise unknown_name("precision", self.precision, (FP4, FP8, HIGH))
        if not isinstance(self.shape, tuple | list) or len(self.shape) != 2:
            raise WorkbenchError(f"shape must be [outputs, inputs], not {self.shape!r}.")
        object.__setattr__(self, "shape", tuple(whole_number("shape", size) for size in self.shape))
        whole_number("flops", self.flops, 1)
        whole_number("stage", self.stage)


@dataclass(frozen=True, repr=False)
class Plan:
    """A precision for each linear layer, for `snip.apply`. Get one from `snip.plan` or `Plan.load`.

    Attributes:
        layers: the planned layers by name, in the order of their first use. Each has the fields that
            `to_frame` lists.
        skipped: the other linear layers and weight matrices, with the reasons why they stay as they are.
        recipe: the formats that "fp4" and "fp8" stand for.
        policy: the name of the policy, or of the function, that chose.

    Example:
        >>> import torch
        >>> from workbench import snip
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> batch = (torch.randn(32, 16), torch.randn(32, 16))
        >>> snip.plan(model, optimizer, batch, fp4_share=0.5).save("plan.json")
        >>> snip.Plan.load("plan.json").fp4_share
        0.5
    """

    layers: dict[str, LayerPlan]
    skipped: dict[str, str] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    policy: str = "snip"

    def __post_init__(self) -> None:
        layers = self.layers.values() if isinstance(self.layers, Mapping) else [None]
        if not all(isinstance(layer, LayerPlan) for layer in layers):
            raise WorkbenchError("A plan's layers must come from snip.plan or Plan.load.")
        of_type("skipped", self.skipped, Mapping, "a Mapping, from another plan")
        of_type("recipe", self.recipe, Recipe, "a Recipe, from snip.Recipe")

    @property
    def precision_of(self) -> dict[str, str]:
        """Each planned layer's precision, by name: "fp4", "fp8" or "high"."""
        return {name: layer.precision for name, layer in self.layers.items()}

    @property
    def fp4_share(self) -> float:
        """The share of the planned layers' FLOPs that runs in FP4."""
        in_fp4 = sum(layer.flops for layer in self.layers.values() if layer.precision == FP4)
        return in_fp4 / (sum(layer.flops for layer in self.layers.values()) or 1)

    def to_frame(self) -> pd.DataFrame:
        """A row a `layer`: `precision`, `shape` (outputs, inputs), `flops` in a step, pipeline `stage`."""
        return pd.DataFrame([{"layer": name, **asdict(layer)} for name, layer in self.layers.items()])

    def __repr__(self) -> str:
        counts = sorted(Counter(self.precision_of.values()).items())
        layers = ", ".join(f"{count} layers in {precision}" for precision, count in counts)
        skipped = "".join(
            f"; {count} skipped: {why}" for why, count in Counter(self.skipped.values()).items()
        )
        return f"Plan({self.policy}: {self.fp4_share:.1%} of FLOPs in FP4; {layers}{skipped})"

    def to_json(self) -> str:
        """The text of the plan's file."""
        return json.dumps({"kind": _KIND, "format": FORMAT, **asdict(self)}, indent=1) + "\n"

    def save(self, path: str | Path) -> None:
        """Write the plan as JSON, atomically."""
        write_atomically(file_path(path), self.to_json())

    @classmethod
    def load(cls, path: str | Path) -> "Plan":
        """Read a file that `save` wrote."""
        path = input_path(path)
        with open_text(path, encoding_of(path)) as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise WorkbenchError(f"{path} holds over {_MAX_CHARACTERS:,} characters, the limit for a plan.")
        try:
            plan = cls.from_json(text)
        except WorkbenchError as error:
            raise WorkbenchError(f"{path}: {error}") from None
        provenance.note_file(path)
        return plan

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """Read the text that `to_json` gave."""
        try:
            stored = json.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, TypeError, RecursionError) as error:
            raise WorkbenchError(f"This is not JSON: {error}.") from None
        if not isinstance(stored, dict) or stored.get("kind") != _KIND:
            raise WorkbenchError(f'This is not a SNIP plan: its "kind" should be "{_KIND}".')
        if stored.get("format") != FORMAT:
            raise WorkbenchError(
                f"The plan has format {stored.get('format')!r}; this release reads {FORMAT}."
            )
        layers, skipped = stored.get("layers"), stored.get("skipped", {})
        if not (layers and isinstance(layers, dict) and isinstance(skipped, dict)):
            raise WorkbenchError(
                'A plan\'s "layers" and "skipped" are objects by layer name, and it has layers.'
            )
        return cls(
            {name: _record(LayerPlan, f"Layer {name!r}", entry) for name, entry in layers.items()},
            {name: str(reason) for name, reason in skipped.items()},
            _record(Recipe, "The recipe", stored.get("recipe")),
            str(stored.get("policy", "unknown")),
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise WorkbenchError(f"{repeated[0]!r} stands twice in one object.")
    return dict(pairs)


def _record(cls: Any, what: str, entry: Any) -> Any:
    try:
        return cls(**entry)
    except TypeError:
        fields = ", ".join(cls.__dataclass_fields__)
        raise WorkbenchError(f"{what} must be an object with {fields}, not {str(entry)[:120]}.") from None
    except WorkbenchError as error:
        raise WorkbenchError(f"{what}: {error}") from None
