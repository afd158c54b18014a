"""How parameters, machines and commands are written, alike in the terminal, the report and notebooks."""

import json
import os
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

from workbench.runner.parameters import as_stored
from workbench.runner.studies import Study, shipped_notebooks


def as_typed(value: Any) -> str:
    """A parameter's value as `-p` takes it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_cell(value: Any) -> Any:
    """A parameter's value for a table, in which a number stays a number."""
    return as_typed(value) if isinstance(value, list | tuple | dict) else value


def assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(name + "=" + (as_typed(value) or '""') for name, value in values.items())


def machine_text(facts: Mapping[str, Any]) -> str:
    gpus = "".join(f", {count} x {name}" for name, count in Counter(facts.get("gpus", [])).items())
    hardware = f"{facts['cpu']}, {facts['cores']} cores, {facts['memory_gib']} GiB{gpus}"
    return f"{hardware}, {facts['system']} (machine {facts['id']})"


def run_command(study: Study, parameters: Mapping[str, Any]) -> str:
    """The command that makes this run again."""
    is_shipped = study.path in shipped_notebooks().values()
    words = ["workbench", "run", study.name if is_shipped else os.path.relpath(study.path)]
    for name, value in study.with_defaults(parameters).items():
        if name == "scale":
            words += ["--scale", as_typed(value)]
        elif as_stored(value) != as_stored(study.parameters[name].default):
            words += ["-p", name, as_typed(value)]
    return shlex.join(words)
