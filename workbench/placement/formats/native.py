"""Our own JSON, which docs/placement.md describes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.core.checks import number, whole_number
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.placement.devices import Device
from workbench.placement.formats.json_files import check_format, record, typed
from workbench.placement.problem import FORMAT, VERSION, Operator, Problem, Tensor, assemble, check_size

_KINDS = ("measured", "simulated")


def read_problem(content: Any, name: str) -> Problem:
    check_format(content, FORMAT, VERSION)
    optional = ("format", "version", "name", "objective", "tensors", "noise")
    record("The problem", content, ("devices", "operators"), optional)
    check_size(*(len(typed(key, content[key], list)) for key in ("operators", "devices")))
    links, memory_bytes, kinds = [], {}, []
    for entry in content["devices"]:
        record(
            _title("Device", entry), entry, ("name",), ("memory_bytes", "link_gb_per_s", "link_us", "kind")
        )
        device = typed("A device's name", entry["name"], str)
        if device in memory_bytes:
            raise WorkbenchError(f"Two devices are named {device!r}.")
        link = {key: entry[key] for key in ("link_gb_per_s", "link_us") if key in entry}
        links.append(Device(device, gflops=math.inf, **link))
        room = entry.get("memory_bytes")
        memory_bytes[device] = math.inf if room is None else number(f"memory_bytes of {device!r}", room)
        kinds.append(entry.get("kind", "simulated"))
        if kinds[-1] not in _KINDS:
            raise unknown_name("kind of device", kinds[-1], _KINDS)
    problem = assemble(
        typed("name", content.get("name", name), str),
        content.get("objective", "makespan"),
        memory_bytes,
        kinds,
        [_operator(entry, list(memory_bytes)) for entry in content["operators"]],
        [_tensor(entry, links) for entry in typed("tensors", content.get("tensors", []), list)],
    )
    return replace(problem, noise=number("noise", content.get("noise", 0), 0, 1))


def _title(what: str, entry: Any, key: str = "name") -> str:
    return f"{what} {entry[key]!r}" if isinstance(entry, dict) and key in entry else f"{what} {entry!r:.60}"


def _operator(entry: Any, devices: Sequence[str]) -> Operator:
    title = _title("Operator", entry)
    record(title, entry, ("name", "cost_ms"), ("type", "shape", "memory_bytes", "colocate", "backward"))
    costs = record(f"{title}: cost_ms", entry["cost_ms"], devices, ())
    label = entry.get("colocate")
    if isinstance(label, list | dict):
        raise WorkbenchError(f"{title}: colocate is a label that its partners share, not {label!r:.60}.")
    shape = typed(f"{title}: shape", entry.get("shape", []), list)
    return Operator(
        typed("An operator's name", entry["name"], str),
        [math.inf if costs[d] is None else number(f"{title}: its cost on {d!r}", costs[d]) for d in devices],
        typed(f"{title}: type", entry.get("type", ""), str),
        tuple(whole_number(f"{title}: each size in shape", size, 0) for size in shape),
        number(f"{title}: memory_bytes", entry.get("memory_bytes", 0)),
        label,
        typed(f"{title}: backward", entry.get("backward", False), bool),
    )


def _tensor(entry: Any, links: Sequence[Device]) -> Tensor:
    title = _title("The tensor from", entry, "from")
    record(title, entry, ("from", "to"), ("bytes", "send_ms", "receive_ms"))
    size_bytes = number(f"{title}: bytes", entry.get("bytes", 0))

    if (
        size_bytes
        and len(links) > 1
        and not ({"send_ms", "receive_ms"} & entry.keys() or any(link.transfer_ms(1) for link in links))
    ):
        raise WorkbenchError(f"{title} has bytes, but no device has a link_gb_per_s to carry them at.")

    def times_ms(key: str) -> list[float]:
        given = record(f"{title}: {key}", entry.get(key, {}), (), [link.name for link in links])
        for link in links:
            if link.name not in given and "bytes" not in entry and math.isfinite(link.link_gb_per_s):
                raise WorkbenchError(f"{title} needs bytes, or {key} for {link.name!r}.")
        return [
            number(f"{title}: {key} on {link.name!r}", given.get(link.name, link.transfer_ms(size_bytes)))
            for link in links
        ]

    readers = [entry["to"]] if isinstance(entry["to"], str) else typed(f"{title}: to", entry["to"], list)
    return Tensor(
        typed("A tensor's from", entry["from"], str),
        [typed(f"{title}: each reader", reader, str) for reader in readers],
        times_ms("send_ms"),
        times_ms("receive_ms"),
    )
