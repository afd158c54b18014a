"""Compiling a pass for this processor, with Numba's own LLVM, and keeping the result on disk."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding
from numba import config
from numba.core.compiler_lock import global_compiler_lock

from workbench.core.compiling import source_hash
from workbench.core.errors import WorkbenchError
from workbench.core.files import cache_folder, write_atomically
from workbench.gnn.fusion.codegen import source_of
from workbench.gnn.fusion.schedule import Schedule

_DIGEST_BYTES = 32
_addresses: dict[str, int] = {}


@cache
def _processor() -> dict[str, str]:
    features = (
        binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    )
    return {"cpu": config.CPU_NAME or binding.get_host_cpu_name(), "features": features}


def _new_target() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(**_processor(), opt=2, codemodel="jitdefault", jit=True)


@cache
def _loader() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_target())


def _compiled(source: str) -> bytes:
    module, target = binding.parse_assembly(source), _new_target()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    return target.emit_object(module)


def _stored(path: Path) -> bytes | None:
    """A file starts with the hash of the rest, so that damaged code never runs."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == content[:_DIGEST_BYTES] else None


@global_compiler_lock
def address_of(schedule: Schedule, stage: int) -> int:
    made_by = (source_hash(__name__), llvmlite.__version__, binding.get_process_triple(), _processor())
    digest = hashlib.sha256(repr((made_by, schedule.ops, schedule.result, stage)).encode()).hexdigest()
    name = f"kernel_{digest[:32]}"
    if name not in _addresses:
        path = cache_folder() / "gnn" / "kernels" / f"{name}.bin"
        if (code := _stored(path)) is None:
            code = _compiled(source_of(schedule, stage, name))
            with suppress(WorkbenchError):  # a cache that cannot be written costs only the compile time
                write_atomically(path, hashlib.sha256(code).digest() + code)
        _loader().add_object_file(binding.ObjectFileRef.from_data(code))
        _loader().finalize_object()
        _addresses[name] = _loader().get_function_address(name)
    return _addresses[name]
