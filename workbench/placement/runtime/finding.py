"""The back ends that this machine has."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.extras import require
from workbench.core.machine import usable_cores
from workbench.placement.runtime import backends
from workbench.placement.runtime.backends import Backend, BackendError


def backend_named(name: str, threads: int | None = None) -> Backend:
    """A runtime's name alone means its CPU."""
    wanted, kind = str(name).lower(), Backend
    if wanted.startswith("torch"):
        from workbench.placement.runtime import torch_backend

        names, kind = torch_backend.present(), torch_backend.TorchBackend
        wanted = wanted.removesuffix(":0")
        if wanted == "torch:cuda" and wanted not in names:
            raise WorkbenchError(
                "torch:cuda needs a GPU that this build of torch can use, and there is none."
            )
    else:
        if wanted.startswith("openvino"):
            require("openvino", "placement")
        names = [*backends.present(), "torch:cpu"]
    for known in names:
        if known.lower() in (wanted, f"{wanted}:cpu"):
            return kind(known, threads or usable_cores())
    raise unknown_name("back end", name, names)


def are_torchs(chosen: Sequence[Backend]) -> bool:
    """Whether they run `torch.export`'s graph, and not ONNX's."""
    of_kind = {backend.name.startswith("torch:"): backend.name for backend in chosen}
    if len(of_kind) > 1:
        raise WorkbenchError(
            f"{of_kind[True]} runs torch's operators and {of_kind[False]} runs ONNX's, "
            "so one problem cannot have both."
        )
    return True in of_kind


def working_backends(threads: int | None, in_torch: bool) -> list[Backend]:
    """Those present, less any that cannot run one Relu, such as a CUDA build on a machine with no GPU."""
    if in_torch:
        from workbench.placement.runtime import torch_backend

        return [backend_named(name, threads) for name in torch_backend.present()]
    working = []
    with tempfile.TemporaryDirectory(prefix="workbench-placement-") as folder:
        for name in backends.present():
            try:
                (backend := backend_named(name, threads)).relu(1, Path(folder))()
                working.append(backend)
            except BackendError as error:
                warnings.warn(f"Leaving out a back end. {error}", stacklevel=3)
    return working
