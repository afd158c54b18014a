"""Between the names that users give operators and devices, and the numbers that the simulator reads."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.core.checks import of_type
from workbench.core.errors import WorkbenchError
from workbench.placement.plan import Plan
from workbench.placement.problem import Problem
from workbench.placement.simulation import decoded_order


def check_names(operators: Sequence[str], given: Collection[str], what: str) -> None:
    """That `given` names each operator once."""
    of_type(what, given, Collection, "a list of operators' names")
    known = set(operators)
    for name in given:
        if not isinstance(name, str) or name not in known:
            raise WorkbenchError(f"{what} names operator {name!r}, which the model does not have.")
    named = set(given)
    for name in operators:
        if name not in named:
            raise WorkbenchError(f"{what} leaves out operator {name!r}.")
    if len(given) > len(operators):
        raise WorkbenchError(f"{what} names an operator twice.")


def as_arrays(problem: Problem, device_of: Any, order: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """One placement, by name or by number."""
    devices, orders, is_batch = as_batch(problem, device_of, order)
    if is_batch:
        raise WorkbenchError(f"One placement is wanted here, and this is a batch of {len(devices)}.")
    return devices[0], None if orders is None else orders[0]


def as_batch(problem: Problem, placements: Any, order: Any) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Rows of devices and of orders, and whether a batch was given. One order may serve a whole batch."""
    count = len(problem.operators)
    if isinstance(placements, Plan):
        devices = _numbers_of(problem, placements.device_of)
        order = order if order is not None and np.size(order) else placements.order or None
    elif isinstance(placements, Mapping):
        devices = _numbers_of(problem, placements)
    elif isinstance(placements, list | tuple) and any(isinstance(x, Mapping | Plan) for x in placements):
        rows_given = [as_arrays(problem, each, None) for each in placements]
        devices = np.stack([device for device, _ in rows_given])
        if order is None and any(own is not None for _, own in rows_given):
            order = [decoded_order(problem, device) if own is None else own for device, own in rows_given]
    else:
        devices = _table_of("device", placements, count, len(problem.devices))
    rows = np.atleast_2d(devices)
    if order is None:
        return rows, None, devices.ndim == 2
    if isinstance(order, Collection) and any(isinstance(name, str) for name in order):
        check_names(problem.operators, order, "The order")
        index = {name: v for v, name in enumerate(problem.operators)}
        order = [index[name] for name in order]
    orders = _table_of("operator", order, count, count)
    if (np.sort(orders) != np.arange(count)).any():
        raise WorkbenchError("An order must hold each operator once.")
    if orders.ndim == 2 and len(orders) != len(rows):
        raise WorkbenchError(f"There are {len(orders)} orders for {len(rows)} placements.")
    return rows, np.broadcast_to(orders, rows.shape).copy(), devices.ndim == 2


def _numbers_of(problem: Problem, device_of: Mapping[str, str]) -> np.ndarray:
    check_names(problem.operators, device_of, "The placement")
    return np.array([problem.device_index(device_of[name]) for name in problem.operators])


def _table_of(what: str, values: Any, operators: int, limit: int) -> np.ndarray:
    """Whole numbers below `limit`, in one row or several."""
    wanted = "A placement maps operators to devices" if what == "device" else "An order lists operators"
    wanted += f", by name or as an array of {operators} numbers"
    try:
        table = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError):
        raise WorkbenchError(f"{wanted}; this {type(values).__name__} is no such array.") from None
    if table.ndim not in (1, 2):
        shape = f" of shape {table.shape}" if table.ndim else ""
        raise WorkbenchError(f"{wanted}; this is a {type(values).__name__}{shape}.")
    if table.dtype.kind not in "iub" or table.shape[-1] != operators:
        raise WorkbenchError(f"{wanted}; this holds {table.dtype} in shape {table.shape}.")
    for wrong in table[(table < 0) | (table >= limit)][:1]:
        raise WorkbenchError(f"There is no {what} number {wrong}; they run from 0 to {limit - 1}.")
    return np.ascontiguousarray(table, dtype=np.int64)


def by_name(problem: Problem, device: np.ndarray) -> dict[str, str]:
    return {name: problem.devices[d] for name, d in zip(problem.operators, device, strict=True)}
