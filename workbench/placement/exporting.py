"""`export`: a plan as files that OpenVINO or ONNX Runtime runs by itself."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.core.agreement import snapshot
from workbench.core.checks import number, of_type, one_of
from workbench.core.errors import WorkbenchError, first_line, unknown_name
from workbench.core.files import user_path
from workbench.placement.models import source_of
from workbench.placement.names import check_names
from workbench.placement.plan import Plan
from workbench.placement.runtime import travel
from workbench.placement.runtime.profiling import check_close
from workbench.placement.runtime.running import Runner
from workbench.placement.runtime.sources import OnnxSource, calls_of


def export(
    model: Any,
    plan: Plan | str | Path,
    folder: str | Path,
    runtime: str = "openvino",
    inputs: Any = None,
    *,
    devices: Mapping[str, str] | None = None,
    rtol: float | None = 1e-3,
) -> Path:
    """Write the model with its plan as OpenVINO's affinities, or as ONNX Runtime's layer assignment.

    The files are then loaded in that runtime and, if there are inputs, checked against the whole model. A
    device that this machine lacks is replaced by the CPU for the check alone, with a warning. Only the
    devices travel: the runtime chooses the order, and runs one piece at a time.

    Args:
        model: the one that was profiled, on ONNX's operators. It is not changed.
        plan: from `solve`, or the file that it was saved in.
        folder: a new or empty one, for the model and `placement.json`. The manual shows how to load it.
        runtime: "openvino" or "onnxruntime".
        inputs: to trace a module and to check with; by default the profiled ones.
        devices: the runtime's name for any of the plan's devices, such as {"gpu": "GPU.1"} for OpenVINO or
            {"gpu": "CUDA"} for ONNX Runtime. The runtime's own back ends, "cpu" and "gpu" need none.
        rtol: the largest difference allowed, over an output's largest magnitude. None skips that check.

    Returns:
        The folder.

    Example:
        >>> import torch
        >>> from workbench import placement
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
        >>> plan = placement.solve(placement.profile(model, torch.ones(1, 3, 32, 32), ["openvino"]))
        >>> sorted(file.name for file in placement.export(model, plan, "placed").iterdir())
        ['model.bin', 'model.xml', 'placement.json']
    """
    plan = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
    of_type("The plan", plan, Plan, "one from solve")
    rtol, folder = None if rtol is None else number("rtol", rtol, finite=False), user_path(folder)
    target = _targets(plan, one_of("runtime", runtime, travel.RUNTIMES), devices)
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise WorkbenchError(f"{folder} is there already; name a new or an empty folder.")
    source, profiled = source_of(model), plan.problem.source if plan.problem is not None else None
    if inputs is not None or profiled:
        graph, feeds = source.bind((profiled.calls if inputs is None and profiled else calls_of(inputs))[0])
    elif isinstance(source, OnnxSource):
        graph, feeds = source.export, None
    else:
        raise WorkbenchError("A module is traced to be exported, so it needs inputs.")
    check_names(graph.model.names, plan.device_of, "The plan")
    targets = [target[plan.device_of[name]] for name in graph.model.names]
    write = travel.for_openvino if runtime == "openvino" else travel.for_onnxruntime
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as scratch:
            (draft := Path(scratch) / "draft").mkdir()
            outputs = write(graph.model, targets, draft, feeds)
            if feeds is not None and rtol is not None and not graph.model.random:
                check_close(outputs, snapshot(Runner.whole(graph.model, graph.reference)(feeds)), rtol)
            folder.mkdir(exist_ok=True)
            for file in draft.iterdir():
                file.replace(folder / file.name)
    except OSError as error:
        raise WorkbenchError(f"Cannot write {folder}: {error.strerror}.") from error
    except Exception as error:  # the runtimes' errors share no narrower base
        cause = (
            first_line(error) if isinstance(error, WorkbenchError) else " ".join(str(error).split())[-500:]
        )
        raise WorkbenchError(f"The export fails in {runtime}, so nothing was written: {cause}") from error
    return folder


def _targets(plan: Plan, runtime: str, given: Mapping[str, str] | None) -> dict[str, str]:
    given = of_type("devices", given or {}, Mapping, "a dict by the names of the plan's devices")
    used = list(dict.fromkeys(plan.device_of.values()))
    for device, name in given.items():
        of_type(f"The name for {device!r}", name, str, "text")
        if plan.problem is not None and device not in plan.problem.devices:
            raise unknown_name("device", device, plan.problem.devices)
    if any(device.startswith("torch:") for device in used):
        raise WorkbenchError(
            f"The plan is on torch's operators, which {runtime} lacks; profile with {runtime}."
        )
    target = {device: travel.target_of(device, runtime, given) for device in used}
    if len(set(target.values())) < len(used) and not given:
        raise WorkbenchError(
            f"{' and '.join(used)} are not different devices in {runtime}; say which they are with devices=."
        )
    return target
