"""How numbers, machines and commands are written, alike in the terminal, the report and notebooks."""

import json
import math
import os
import shlex
from collections.abc import Mapping
from typing import Any

from workbench.runner.studies import Study, shipped_notebooks


def three_digits(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def as_typed(value: Any) -> str:
    """A parameter's value as `-p` takes it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={as_typed(value)}" for name, value in values.items())


def machine_text(facts: Mapping[str, Any]) -> str:
    return "{cpu}, {cores} cores, {memory_gib} GiB, {system} (machine {id})".format_map(facts)


def run_command(study: Study, parameters: Mapping[str, Any]) -> str:
    """The command that makes this run again."""
    is_shipped = study.path in shipped_notebooks().values()
    words = ["workbench", "run", study.name if is_shipped else os.path.relpath(study.path)]
    for name, value in study.with_defaults(parameters).items():
        if name == "scale":
            words += ["--scale", value]
        elif value != study.parameters[name].default:
            words += ["-p", name, as_typed(value)]
    return shlex.join(words)
