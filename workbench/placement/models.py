"""`profile` and `deploy`: from a user's model to a problem, and from a plan to a model that runs."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.core import provenance
from workbench.core.checks import number, of_type, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.files import input_path
from workbench.placement.devices import Device
from workbench.placement.plan import Plan
from workbench.placement.problem import Problem
from workbench.placement.runtime import profiling
from workbench.placement.runtime.cuts import calibrated
from workbench.placement.runtime.deployment import Deployed
from workbench.placement.runtime.finding import are_torchs, backend_named, working_backends
from workbench.placement.runtime.onnx_model import OnnxModel
from workbench.placement.runtime.sources import OnnxSource, Source, calls_of


def profile(
    model: Any,
    inputs: Any,
    devices: Sequence[str | Device] | None = None,
    *,
    threads: int | None = None,
    repeats: int = 9,
    rtol: float | None = 1e-3,
    probes: int = 6,
) -> Problem:
    """Measure each operator and each transfer of an ONNX model or a torch module.

    Args:
        model: a torch module, an ONNX file's path or an `onnx.ModelProto`. It is not changed.
        inputs: an array or tensor, a tuple of them, or a dict by name. Of a list of such tuples or dicts the
            first is profiled, and `deploy` times them all.
        devices: back ends such as "onnxruntime:CUDA" or "openvino:CPU", or else torch's own, "torch:cpu" and
            "torch:cuda"; and described `Device`s, whose costs are simulated. By default all of ONNX Runtime's
            and OpenVINO's, or torch's if ONNX Runtime is not installed.
        threads: for each CPU back end; by default one a core.
        repeats: timed runs on each back end.
        rtol: a back end whose outputs differ from ONNX Runtime's by more gets no operator. None allows all.
        probes: how many splits of the model to compile and time, to learn what a cut costs. With 0 a cut
            costs only its transfers, which is quicker to measure and too hopeful.

    Returns:
        A `Problem` on the model's ONNX operators or, for torch's back ends, on those of `torch.export`. Its
        objective is sequential where back ends share a processor, and else the makespan.

    Example:
        >>> import torch
        >>> from workbench import placement
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
        >>> gpu = placement.Device("gpu", gflops=16_000, link_gb_per_s=31.5)
        >>> problem = placement.profile(model, torch.ones(1, 3, 32, 32), ["onnxruntime", gpu])
        >>> problem.types, problem.devices, problem.kinds
        (('Conv', 'Relu'), ('onnxruntime:CPU', 'gpu'), ('measured', 'simulated'))
    """
    threads = None if threads is None else whole_number("threads", threads, 1)
    if devices is None:
        chosen: list[Any] = working_backends(threads, _lacks_onnx(model))
    else:
        listed = [devices] if isinstance(devices, str | Device) else devices
        of_type("devices", listed, Iterable, "a list of back ends' names and Devices")
        chosen = [each if isinstance(each, Device) else backend_named(each, threads) for each in listed]
    for name, count in Counter(device.name for device in chosen).items():
        if count > 1:
            raise WorkbenchError(f"Two devices are named {name!r}.")
    repeats, rtol = (
        whole_number("repeats", repeats, 1),
        None if rtol is None else number("rtol", rtol, finite=False),
    )
    real, probes = (
        [each for each in chosen if not isinstance(each, Device)],
        whole_number("probes", probes, 0),
    )
    source = source_of(model, are_torchs(real) if real else _lacks_onnx(model))
    return calibrated(profiling.profile(source, calls_of(inputs), chosen, repeats, rtol), probes, repeats)


def deploy(
    model: Any,
    plan: Plan | str | Path,
    inputs: Any = None,
    *,
    backends: Mapping[str, str] | None = None,
    threads: int | None = None,
    rtol: float | None = 1e-3,
    rounds: int | None = None,
) -> Deployed:
    """Compile the plan, check it against the whole model, and time it beside each single back end.

    Args:
        model: the one that was profiled. It is not changed.
        plan: from `solve`, or the file that it was saved in.
        inputs: to check and time with; by default the profiled ones or, failing those, the first call's.
        backends: the back end for each device that is not named after one, such as {"gpu": "openvino:GPU"}.
        threads: for each CPU back end; by default as profiled, or one a core.
        rtol: the largest difference allowed, over an output's largest magnitude. None skips the check.
        rounds: of timing; by default from 7 to 101, as fit in a second.

    Returns:
        A function that runs the plan, and is called as the model is. Its `timings` hold the comparison, its
        `recommendation` is "plan" or the back end that is faster, and `fastest(...)` runs that. It also has
        `segments`, `error`, `check(...)`, and `save(folder)` for `workbench.load_optimized`.

    Example:
        >>> import torch
        >>> from workbench import placement
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
        >>> x = torch.ones(1, 3, 32, 32)
        >>> plan = placement.solve(placement.profile(model, x, ["onnxruntime"]))
        >>> fast = placement.deploy(model, plan, rounds=7)
        >>> torch.allclose(fast(x), model(x), atol=1e-5)
        True
        >>> fast.segments[["backend", "operators"]].values.tolist()
        [['onnxruntime:CPU', 2]]
    """
    plan = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
    if not isinstance(plan, Plan):
        raise WorkbenchError(f"deploy takes a plan from solve, not a {type(plan).__name__}.")
    of_type("backends", backends, Mapping | None, "a dict from device name to back end")
    rounds = None if rounds is None else whole_number("rounds", rounds, 1)
    profiled = plan.problem.source if plan.problem is not None else None
    measured = list(profiled.backends.values()) if profiled else []
    threads = (
        whole_number("threads", threads, 1)
        if threads is not None
        else next((b.threads for b in measured), None)
    )
    backend_of = {}
    for device in dict.fromkeys(plan.device_of.values()):
        try:
            backend_of[device] = backend_named((backends or {}).get(device, device), threads)
        except WorkbenchError as error:
            raise WorkbenchError(
                f"The plan uses the device {device!r}, which is not here. {error} "
                f"To run its operators on one of those, pass backends={{{device!r}: ...}}."
            ) from None
    in_torch = are_torchs([*backend_of.values(), *measured])
    singles = working_backends(threads, in_torch)
    rtol = None if rtol is None else number("rtol", rtol, finite=False)
    deployed = Deployed(source_of(model, in_torch), plan, backend_of, singles, rtol, rounds)
    if inputs is not None or profiled:
        deployed.measure(profiled.calls if inputs is None and profiled else calls_of(inputs))
    return deployed


def _is_module(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _lacks_onnx(model: Any) -> bool:
    """Whether only torch's back ends can run it here."""
    return _is_module(model) and not (find_spec("onnx") and find_spec("onnxruntime"))


def source_of(model: Any, in_torch: bool = False) -> Source:
    if _is_module(model):
        from workbench.placement.runtime.torch_source import ExportedSource, TorchSource

        return (ExportedSource if in_torch else TorchSource)(model)
    if in_torch:
        raise WorkbenchError(f"torch's back ends take a torch module, not a {type(model).__name__}.")
    if isinstance(model, OnnxModel):
        return OnnxSource(model)
    if isinstance(model, str | os.PathLike):
        path = input_path(model)
        source = OnnxSource(OnnxModel(path, path.stem))
        provenance.note_file(path)
        return source
    if isinstance(model, require("onnx", "placement").ModelProto):
        return OnnxSource(OnnxModel(model))
    raise WorkbenchError(
        f"The model must be an ONNX file's path or a torch module, not a {type(model).__name__}."
    )
