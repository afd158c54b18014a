"""The ranks that train one model under `DistributedDataParallel`, and what they must agree on."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from workbench.core.errors import WorkbenchError, first_line


@dataclass(frozen=True)
class Replicas:
    """Without a process group, there is just this process."""

    group: Any = None
    device: torch.device | str = "cpu"

    @staticmethod
    def of(model: nn.Module) -> "Replicas":
        model = model._modules.get("_orig_mod") or model
        if not isinstance(model, nn.parallel.DistributedDataParallel):
            return Replicas()
        return Replicas(model.process_group, next(model.parameters()).device)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def count(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def gathered(self, value: Any) -> list[Any]:
        """Every rank's tensors and plain values. Torch's own gathering of objects would unpickle them."""
        if self.count == 1:
            return [value]
        torch.save(value, saved := io.BytesIO())
        own = torch.frombuffer(bytearray(saved.getvalue()), dtype=torch.uint8).to(self.device)
        sizes = [torch.zeros(1, dtype=torch.long, device=self.device) for _ in range(self.count)]
        dist.all_gather(sizes, torch.full_like(sizes[0], len(own)), self.group)
        padded = nn.functional.pad(own, (0, int(max(sizes)) - len(own)))
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, self.group)
        contents = (
            part[: int(size)].cpu().numpy().tobytes() for part, size in zip(parts, sizes, strict=True)
        )
        return [torch.load(io.BytesIO(content), weights_only=True) for content in contents]

    def from_each(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` returns on each rank. If it fails on one, all raise, and none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gathered((None, first_line(error)))
            raise
        outcomes = self.gathered((result, ""))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise WorkbenchError(f"On rank {rank}: {failure}")
        return [result for result, _ in outcomes]
