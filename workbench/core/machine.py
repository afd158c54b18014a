"""Facts about this machine, and an id under which its timings may be pooled."""

import hashlib
import json
import math
import os
import platform
import re
from functools import cache
from pathlib import Path
from typing import Any

import psutil

# These change timings, so a manifest records the ones that are set.
_TIMING_SETTINGS = ("OMP_", "GOMP_", "MKL_", "OPENBLAS_", "NUMBA_NUM_", "NUMBA_THREADING_", "MALLOC_", "THP_")
_GPU_FOLDER = Path("/proc/driver/nvidia/gpus")


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _field(name: str, path: str | Path = "/proc/cpuinfo") -> str:
    for line in _read(path).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


@cache
def _cgroup_folders(memberships: str) -> set[Path]:
    """A process's CPU cgroup and all above it, since the quota of each one binds."""
    mounts = {("/", "/sys/fs/cgroup"), ("/", "/sys/fs/cgroup/cpu")}  # where versions 2 and 1 usually are
    for line in _read("/proc/self/mountinfo").splitlines():
        if re.search(r" - (cgroup2 |cgroup .*[ ,]cpu(,|$))", line):
            root, mount_point = line.split()[3:5]  # a container's mount may show only a part of the tree
            mounts.add((root, mount_point))
    folders = {Path(mount_point) for _, mount_point in mounts}
    for own in re.findall(r"^\d+:(?:|(?:\w+,)*cpu(?:,\w+)*):(.*)$", memberships, re.MULTILINE):
        for root, mount_point in mounts:
            groups = (group for group in (Path(own), *Path(own).parents) if group.is_relative_to(root))
            folders.update(mount_point / group.relative_to(root) for group in groups)
    return folders


def _quota_cores(cgroup: Path) -> float:
    limit = _read(f"{cgroup}/cpu.max").split() or [
        _read(f"{cgroup}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    return int(limit[0]) / int(limit[1]) if all(part.isdigit() for part in limit) else math.inf


def usable_cores() -> int:
    """The cores that the affinity mask and the cgroup quota leave to this process."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # joblib and loky read only the topmost cgroup, which outside a container has no quota.
    quotas = map(_quota_cores, _cgroup_folders(_read("/proc/self/cgroup")))
    return max(1, int(min(allowed, *quotas)))


def machine_facts() -> dict[str, Any]:
    """The hardware and system, with their hash as `id`. It holds no host or user name."""
    flags = _field("flags").split()
    facts: dict[str, Any] = {
        "cpu": _field("model name") or platform.processor() or platform.machine(),
        "cpu_model": "/".join(_field(name) for name in ("vendor_id", "cpu family", "model")).strip("/"),
        "vector_isa": next((name for name in ("avx512f", "avx2") if name in flags), ""),
        "architecture": platform.machine(),
        "cores": usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
    }
    if gpus := sorted(_field("Model", path) for path in _GPU_FOLDER.glob("*/information")):
        facts["gpus"] = gpus
    return {**facts, "id": hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]}


def has_vnni() -> bool:
    """Whether the CPU has x86's instruction for int8 dot products, which doubles their speed."""
    return not {"avx512_vnni", "avx_vnni"}.isdisjoint(_field("flags").split())


def timing_settings() -> dict[str, str]:
    """Thread and allocator settings in force."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_TIMING_SETTINGS)}
    huge_pages = _read("/sys/kernel/mm/transparent_hugepage/enabled").partition("[")[2].partition("]")[0]
    return {**settings, "transparent_hugepage": huge_pages or "unknown"}
