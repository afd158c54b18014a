"""What a placement costs, whether it is valid, and the order in which to run it.

A placement is an array with a device's number for each operator.
"""

import numpy as np

from workbench.placement import graphs
from workbench.placement.kernels import schedule, simulate
from workbench.placement.problem import Problem


def finish_times_ms(problem: Problem, device: np.ndarray, order: np.ndarray) -> np.ndarray:
    """When each operator ends, with the devices running at once."""
    finish = np.empty(len(device))
    simulate.finish_times(problem.arrays, device, order, finish, np.zeros(len(problem.devices)))
    return finish


def loads_ms(
    problem: Problem, devices: np.ndarray, order: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For a batch of placements: each device's load, and when each operator ends if they run in turn."""
    loads, elapsed = np.zeros((len(devices), len(problem.devices))), np.empty(devices.shape)
    order = np.arange(devices.shape[1]) if order is None else order
    paid = np.zeros(problem.send_ms.shape, np.int64)
    simulate.add_loads(problem.arrays, np.ascontiguousarray(devices), order, loads, elapsed, paid)
    return loads, elapsed


def cost_ms(problem: Problem, objective: str, device: np.ndarray, order: np.ndarray | None = None) -> float:
    """Without an order, a makespan is that of `decoded_order`."""
    if objective == "makespan":
        order = decoded_order(problem, device) if order is None else order
        return float(finish_times_ms(problem, device, order).max())
    loads = loads_ms(problem, device[None])[0]
    return float(loads.sum() if objective == "sequential" else loads.max())


def batch_cost_ms(
    problem: Problem, objective: str, devices: np.ndarray, orders: np.ndarray | None = None
) -> np.ndarray:
    """For each row of `devices`, and of `orders`; infinite where `fault` would find one."""
    leader = graphs.first_of_each(problem.group)[problem.group]
    runs = np.isfinite(problem.cost_ms[np.arange(devices.shape[1]), devices]).all(axis=1)
    runs &= (devices == devices[:, leader]).all(axis=1)
    for d in (
        range(len(problem.devices)) if problem.operator_bytes.sum() > problem.arrays.memory.min() else ()
    ):
        runs &= (devices == d) @ problem.operator_bytes <= problem.arrays.memory[d]
    if orders is not None:
        place = np.argsort(orders, axis=1)
        runs &= (place[:, problem.edges[:, 0]] < place[:, problem.edges[:, 1]]).all(axis=1)
    costs_ms, devices = np.full(len(devices), np.inf), devices[runs]
    if objective != "makespan":
        costs_ms[runs] = (np.sum if objective == "sequential" else np.max)(
            loads_ms(problem, devices)[0], axis=1
        )
    elif orders is None:
        costs_ms[runs] = decoded_finish_ms(problem, devices).max(axis=1)
    else:
        costs_ms[runs] = [
            cost_ms(problem, objective, *row) for row in zip(devices, orders[runs], strict=True)
        ]
    return costs_ms


def insert_in_order(problem: Problem, devices: np.ndarray, orders: np.ndarray) -> np.ndarray | None:
    """Finish times under list scheduling. It fills in the devices that are -1, or else returns None."""
    finish, slots = np.empty(devices.shape), np.empty((len(problem.devices), devices.shape[1], 2))
    return finish if schedule.insert_in_order(problem.arrays, devices, orders, finish, slots) else None


def decoded_finish_ms(problem: Problem, devices: np.ndarray) -> np.ndarray:
    """The decoder that all methods without an order of their own share, for a batch of placements.

    The operator with the longest path to the end goes first, into the earliest gap on its device.
    """
    devices, length = np.ascontiguousarray(devices), np.empty(devices.shape)
    schedule.paths_to_exit(problem.arrays, devices, length)
    finish = insert_in_order(problem, devices, np.argsort(-length, axis=1, kind="stable"))
    assert finish is not None
    return finish


def decoded_order(problem: Problem, device: np.ndarray) -> np.ndarray:
    return order_of(problem, device, decoded_finish_ms(problem, device[None])[0])


def order_of(problem: Problem, device: np.ndarray, finish_ms: np.ndarray) -> np.ndarray:
    """A topological order that keeps each device's sequence. Midpoints survive rounding and zero costs."""
    middle_ms = finish_ms - problem.cost_ms[np.arange(len(device)), device] / 2
    return graphs.topological_order(len(device), problem.edges, middle_ms)


def fault(problem: Problem, device: np.ndarray, order: np.ndarray | None = None) -> str | None:
    """Why the placement cannot run, if so."""
    names, everyone = problem.operators, np.arange(len(device))
    for v in np.flatnonzero(np.isinf(problem.cost_ms[everyone, device]))[:1]:
        return f"{problem.devices[device[v]]!r} does not support operator {names[v]!r}"
    leader = graphs.first_of_each(problem.group)[problem.group]
    for v in np.flatnonzero(device != device[leader])[:1]:
        return f"operators {names[leader[v]]!r} and {names[v]!r} must share a device"
    used = np.bincount(device, problem.operator_bytes, len(problem.devices))
    for d in np.flatnonzero(used > problem.arrays.memory)[:1]:
        overflow = np.argmax(np.cumsum(problem.operator_bytes * (device == d)) > problem.memory_bytes[d])
        return (
            f"{problem.devices[d]!r} would hold {used[d]:,.0f} bytes and has {problem.memory_bytes[d]:,.0f}; "
            f"it is full at operator {names[overflow]!r}"
        )
    if order is not None:
        position = np.argsort(order)[problem.edges]
        for parent, child in problem.edges[position[:, 0] > position[:, 1]][:1]:
            return f"operator {names[child]!r} comes before {names[parent]!r}, whose output it reads"
    return None
