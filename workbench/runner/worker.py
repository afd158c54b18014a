"""The process that drives papermill for one run. It reads its job from standard input."""

import json
import logging
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.iorw import papermill_io
from papermill.translators import PythonTranslator, papermill_translators

from workbench.core.files import write_atomically
from workbench.core.manifest import NOTEBOOK_NAME
from workbench.runner.processes import end_marked

# On a busy machine a kernel that shuts down can log its sockets' callbacks and its own unfinished tasks,
# although the run completes.
_QUIET_SHUTDOWN = (
    "__import__('logging').getLogger('tornado.general').setLevel('CRITICAL'); "
    "__import__('logging').getLogger('asyncio').addFilter("
    "lambda record: 'Kernel.dispatch_' not in record.getMessage())"
)


class _Files:
    """papermill's file access, made atomic and kept from formatting the braces in a path."""

    def __init__(self, source: str, target: Path) -> None:
        self._source, self._target = source, target
        self.saved: dict[str, Any] = {"cells": []}

    def read(self, _path: str) -> str:
        return self._source

    def write(self, content: str, _path: str) -> None:
        self.saved = json.loads(content)
        self.saved["metadata"].pop("widgets", None)
        for cell in self.saved["cells"]:
            if "outputs" in cell:
                cell["outputs"] = [output for output in cell["outputs"] if not _is_progress_bar(output)]
        write_atomically(self._target, json.dumps(self.saved, indent=1, ensure_ascii=False) + "\n")

    def pretty_path(self, path: str) -> str:
        return path


class _Literals(PythonTranslator):
    """papermill would turn a tuple, and a dictionary's keys, into text."""

    @classmethod
    def translate(cls, value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(cls.translate, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            items = (f"{cls.translate(key)}: {cls.translate(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        return super().translate(value)


def _is_progress_bar(output: dict[str, Any]) -> bool:
    text = "".join(output.get("text", ""))
    return output.get("name") == "stderr" and "\r" in text and "\n" not in text


def _kernel_manager(scratch: Path) -> type[AsyncKernelManager]:
    class OwnKernel(AsyncKernelManager):
        """Runs this interpreter, whatever the user's `python3` kernel is, and opens no TCP port."""

        def __init__(self, **options: Any) -> None:
            super().__init__(
                kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
                connection_file=str(scratch / "kernel.json"),
                transport="ipc",
                ip=str(scratch / "k"),
                **options,
            )

        async def _async_interrupt_kernel(self) -> None:
            """A shutdown starts with this, and an idle kernel may print a KeyboardInterrupt in reply."""

    return OwnKernel


def _execute(job: dict[str, Any]) -> str | None:
    """Run the notebook. Returns why it failed, or None."""
    files = _Files(job["source"], Path(job["folder"]) / NOTEBOOK_NAME)
    papermill_io.register("workbench:", files)
    papermill_translators.register("python", _Literals)
    # The kernel and its Python children find their `sitecustomize` there: see `inputs.hook`.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(job["scratch"]), os.getenv("PYTHONPATH")]))
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # or older kernels warn about a debugger
    arguments = ["--HistoryManager.enabled=False", f"--InteractiveShellApp.exec_lines={_QUIET_SHUTDOWN}"]
    if Path("datasets/catalogue.csv").exists():  # importable from a checkout, it poses as Hugging Face's
        arguments.append("--InteractiveShellApp.ignore_cwd=True")
    try:
        papermill.execute_notebook(
            "workbench:source.ipynb",
            f"workbench:{NOTEBOOK_NAME}",
            parameters=job["parameters"],
            kernel_name="python3",
            language="python",
            kernel_manager_class=_kernel_manager(Path(job["scratch"])),
            extra_arguments=arguments,
            progress_bar=False,
            stdout_file=None if job["is_quiet"] else sys.stdout,
            stderr_file=sys.stderr,
        )
    except DeadKernelError:
        return "the kernel died (it crashed, was killed or ran out of memory)"
    except papermill.PapermillExecutionError as error:
        return f"cell {error.exec_count} raised {error.ename}: {error.evalue}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for cell in files.saved["cells"]:  # papermill takes sys.exit(0) for success
        if any(output.get("ename") == "SystemExit" for output in cell.get("outputs", [])):
            return f"cell {cell['execution_count']} called sys.exit before the notebook's end"
    return None


def _end_with_supervisor(mark: str) -> None:
    while os.read(sys.stdin.fileno(), 1):  # the pipe closes when the supervisor dies, even by SIGKILL
        pass
    end_marked(mark)
    os._exit(1)


def main() -> None:
    try:
        job = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the supervisor was killed before it could say what to run
        sys.exit(1)
    logging.disable(logging.CRITICAL)
    threading.Thread(target=_end_with_supervisor, args=(job["mark"],), daemon=True).start()
    cause = _execute(job)
    if cause is not None:
        os.write(job["cause_fd"], cause.encode(errors="replace")[:4000])
    sys.exit(cause is not None)


if __name__ == "__main__":
    main()
