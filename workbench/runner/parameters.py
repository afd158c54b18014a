"""A notebook's parameters, and the checking of values given for them."""

import ast
import json
import math
from dataclasses import dataclass
from typing import Any

from workbench.core.errors import WorkbenchError, unknown_name

SCALES = ("smoke", "quick", "paper")
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object"}


@dataclass(frozen=True)
class Parameter:
    """The default gives the type. A default of None takes JSON or text."""

    name: str
    default: Any
    help: str

    def parse(self, text: str) -> Any:
        try:
            value = _parse(text, self.default)
        except ValueError:
            raise WorkbenchError(
                f"Parameter {self.name} takes {_describe(self.default)}, not {text!r}."
            ) from None
        if self.name == "scale" and value not in SCALES:
            raise unknown_name("scale", value, SCALES)
        return value


def parameters_in(source: str, notebook_name: str) -> dict[str, Parameter]:
    """Read the cell tagged `parameters`. papermill's own reader drops some lines and cuts others."""
    try:
        statements = ast.parse(source).body
    except SyntaxError as error:
        raise WorkbenchError(f"The parameters cell of {notebook_name} is not Python: {error}.") from error
    found = {}
    for statement in statements:
        try:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    default = json.loads(json.dumps(ast.literal_eval(value)))
                case _:
                    raise ValueError
        except (ValueError, TypeError):
            raise WorkbenchError(
                f"The parameters cell of {notebook_name} may hold only `name = literal` lines, "
                f"not `{ast.unparse(statement)}`."
            ) from None
        last_line = source.encode().splitlines()[(statement.end_lineno or 0) - 1]
        comment = last_line[statement.end_col_offset :].decode()
        found[name] = Parameter(name, default, comment.strip(" #"))
    return found


def _describe(default: Any) -> str:
    if isinstance(default, list):
        return f"a list like {json.dumps(default)}"
    return _TYPE_NAMES.get(type(default), "text")


def _parse(text: str, like: Any) -> Any:
    if isinstance(like, str):
        return text
    if like is None:
        try:
            return json.loads(text, parse_constant=int)  # "NaN" stays text
        except ValueError:
            return None if text == "None" else text
    if isinstance(like, bool):
        return _conform(json.loads(text.lower()), like)
    if isinstance(like, int | float):
        return _conform(type(like)(text), like)
    if isinstance(like, list) and not text.lstrip().startswith("["):
        return [_parse(part.strip(), like[0] if like else None) for part in text.split(",") if text]
    return _conform(json.loads(text), like)


def _conform(value: Any, like: Any) -> Any:
    if like is None:
        return value
    if isinstance(like, float) and type(value) is int:
        value = float(value)
    if type(value) is not type(like) or (isinstance(value, float) and math.isnan(value)):
        raise ValueError
    return [_conform(item, like[0]) for item in value] if isinstance(like, list) and like else value
