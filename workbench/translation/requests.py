"""What passes from a trace to the engines."""

from dataclasses import dataclass

import numpy as np

# A request stands for a run of accesses, each to a 64-byte line, by one compute unit to one page.
REQUEST = np.dtype(
    [
        ("page", np.int64),
        ("accesses", np.int32),
        ("allocation", np.int32),
        ("cu", np.int16),
        ("gpu", np.int8),
        ("tenant", np.int8),
        ("write", np.int8),
    ],
    align=True,
)
LINE_BITS = 6
LINE_BYTES = 1 << LINE_BITS
PAGE_NUMBER_BITS = 52
MOST_TENANTS = 64
BATCH_BITS = 20
BATCH_REQUESTS = 1 << BATCH_BITS


@dataclass(frozen=True)
class Batch:
    """Describes the requests that a source has just written to its buffer. They belong to one kernel."""

    requests: int
    launches: bool  # whether the kernel starts here
    flops_per_access: float = 0.0
    issue_cycles: np.ndarray | None = None  # before which each request may not be issued
    instructions_per_access: float = 0.0
