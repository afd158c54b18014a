"""An object in another process, so that a crash, a hang or a lack of memory there is only an error here."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from workbench.core.errors import WorkbenchError, first_line

_POLL_S = 0.05
_SPARE_MEMORY_SHARE = 0.05  # of the machine's, which the process must leave free
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from workbench.start.optimizing.worker import serve; serve()"
)


class Worker:
    """Calls the methods of a copy of `target`. After a crash, the next call gets a new process and copy."""

    def __init__(self, target: Any, log: Path) -> None:
        self._target, self._log = target, log
        self._process: subprocess.Popen[bytes] | None = None
        self._talker = ThreadPoolExecutor(1)

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        reply = self._talker.submit(self._exchange, self._requests(method, arguments))
        deadline_s, fault = time.monotonic() + timeout_s, ""
        while not fault and not wait([reply], _POLL_S).done:
            memory = psutil.virtual_memory()
            if memory.available < _SPARE_MEMORY_SHARE * memory.total:
                fault = "It ran out of memory."
            elif time.monotonic() > deadline_s:
                fault = f"It was stopped after {timeout_s:.0f} s."
        if fault or reply.exception():
            status = self.close()
            if isinstance(error := reply.exception(), Exception) and not isinstance(
                error, EOFError | OSError
            ):
                fault = fault or f"Its answer could not be read: {first_line(error)}"
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise WorkbenchError(fault or f"Its process died ({cause}).")
        failure, result = reply.result()
        if failure:
            raise WorkbenchError(failure)
        return result

    def close(self) -> int:
        """Ends the process with all that it started, and returns its status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_S)  # one that is dying keeps its own status
        with suppress(psutil.Error):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
        process.kill()
        status = process.wait()
        self._talker.submit(lambda: None).result()
        with suppress(OSError), process:  # which closes its pipes
            return status
        return status

    def _requests(self, method: str, arguments: tuple[Any, ...]) -> list[bytes]:
        requests = [cloudpickle.dumps((method, arguments))]
        if self._process is None:
            try:
                requests.insert(0, cloudpickle.dumps(self._target))
            except Exception as error:  # a model's attributes may be anything
                raise WorkbenchError(
                    f"The model and its data cannot be sent to another process: {first_line(error)}"
                ) from error
            with self._log.open("ab") as log:
                command = [sys.executable, "-c", _PROGRAM, *sys.path]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
                )
        self._pipes: Any = self._process.stdin, self._process.stdout
        return requests

    def _exchange(self, requests: list[bytes]) -> Any:
        to_worker, from_worker = self._pipes
        for request in requests:
            pickle.dump(request, to_worker)
        to_worker.flush()
        return pickle.loads(pickle.load(from_worker))


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a model prints must not reach the replies
    threading.Thread(target=_end_with, args=[psutil.Process(os.getppid())], daemon=True).start()
    with suppress(
        OSError
    ):  # where memory runs out in an instant, Linux then ends this process and not the caller
        Path("/proc/self/oom_score_adj").write_text("1000")
    packed, target = pickle.load(sys.stdin.buffer), None
    while True:
        request = pickle.load(sys.stdin.buffer)
        try:
            target, packed = target or pickle.loads(packed), b""
            method, arguments = pickle.loads(request)
            reply = cloudpickle.dumps(("", getattr(target, method)(*arguments)))
        except Exception as error:
            kind = "" if isinstance(error, WorkbenchError) else f"{type(error).__name__}: "
            reply = cloudpickle.dumps((kind + first_line(error), None))
        pickle.dump(reply, replies)
        replies.flush()


def _end_with(parent: psutil.Process) -> None:
    parent.wait()
    os._exit(1)
