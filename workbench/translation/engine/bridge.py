"""Python's side of a design of one's own: it turns the engines' words into events, and checks the answers."""

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from workbench.core.checks import whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import WrongAnswerError, name_of
from workbench.translation.design import Connection, Design, Event
from workbench.translation.engine import hooks
from workbench.translation.engine.policies import COUNTER, DUPLICATION, ON_TOUCH
from workbench.translation.engine.state import NONE, State
from workbench.translation.engine.tlb import PAGE_MASK
from workbench.translation.machine import Machine
from workbench.translation.requests import PAGE_NUMBER_BITS

MOST_WALKS = 64  # that one request may ask for
_METHODS = {
    **{hooks.LOOKUP: "lookup", hooks.MISS: "miss", hooks.FILL: "fill", hooks.EVICT: "evict"},
    **{hooks.FAULT: "fault", hooks.INVALIDATE: "invalidate"},
}
_MAY_WALK = hooks.LOOKUP | hooks.MISS | hooks.FAULT  # so that no walk can cause another
_NEARLY = 0.85  # alike, by difflib: `invalidated` is, and `misses` is not
_POLICIES = {None: 0, "on-touch": ON_TOUCH, "counter": COUNTER, "duplication": DUPLICATION}


class Bridge:
    def __init__(self, given: Design | Callable[[], Any]) -> None:
        self.name = name_of(given)
        try:
            self.design = given if isinstance(given, Design) else given()
        except TypeError as error:
            raise WorkbenchError(
                f"The design {self.name} must be made without arguments: {error}."
            ) from error
        if not isinstance(self.design, Design):
            raise WorkbenchError(f"The design {self.name} must be a subclass of translation.Design.")
        self._methods = {
            hook: getattr(self.design, name) for hook, name in _METHODS.items() if self._has(name)
        }
        if not self._methods:
            raise WorkbenchError(
                f"The design {self.name} has none of the hooks {', '.join(_METHODS.values())}."
            )
        self._refuse_misspellings()
        self.hooks, self.counters = sum(self._methods), Counter[str]()
        self._error: BaseException | None = None
        self._current = (0, 0, 0, NONE)  # hook, gpu, key and request

    def _refuse_misspellings(self) -> None:
        """A hook under another name would never be called, and nothing would show it."""
        unset = [name for name in (*_METHODS.values(), "start", "builds_on", "papers") if not self._has(name)]
        for name in set(dir(type(self.design))) - set(dir(Design)):
            if not name.startswith("_") and (meant := get_close_matches(name, unset, 1, _NEARLY)):
                raise WorkbenchError(
                    f"The design {self.name} has {name!r}, which is never used. Did you mean {meant[0]!r}? "
                    "If not, begin its name with an underscore."
                )

    def _has(self, name: str) -> bool:
        own = getattr(self.design, name)
        return getattr(own, "__func__", own) is not getattr(Design, name)

    def attach(self, sim: State, machine: Machine, gpus_by_stream: Sequence[int]) -> None:
        if self.hooks == hooks.FAULT and machine.placement is None:
            raise WorkbenchError(
                f"{self.name} has only a fault hook, and this machine places no pages; use the preset idyll."
            )
        self._sim, self._callback = sim, hooks.Callback(self._called)
        sim.callback = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._wishes = sim.allocate("wishes", MOST_WALKS).view(np.int64, np.ndarray)
        self._stream_of_gpu = np.repeat(range(len(gpus_by_stream)), gpus_by_stream).tolist()
        self._is_counted = sim.streams.view(np.ndarray)["counted"]
        self.design._connection = Connection(self._walk, self._count)
        self.design.start(machine)

    def check(self) -> None:
        if self._error:
            raise self._error

    def _count(self, name: str, amount: int) -> None:
        gpu = self._current[1]
        if gpu >= len(self._stream_of_gpu) or self._is_counted[self._stream_of_gpu[gpu]]:
            self.counters[name] += amount

    def _called(self, hook: int, gpu: int, key: int, value: int, *context: int) -> int:
        if self._error is None:
            try:
                return self._answer(hook, gpu, key, value, *context)
            except BaseException as error:  # none can pass through compiled code, not even an interrupt
                self._error = error
                self._sim.run.needs_room = 1  # so that the engine returns
        return 0

    def _answer(self, hook: int, gpu: int, key: int, value: int, *context: int) -> int:
        (cycle, request, facts, kernel), page = context, key & PAGE_MASK
        if hook == hooks.WRONG:
            raise WrongAnswerError(
                f"{self.name}.lookup gave GPU {gpu} a mapping that page {page} does not have now. "
                "Return only an event's `mapping`, for its own page, and forget it in `invalidate`."
            )
        mapping, holders = value or None, tuple[int, ...]()
        if hook == hooks.FAULT:
            mapping, holders = None, tuple(each for each in range(self._sim.gpus) if value >> each & 1)
        self._current = hook, gpu, key, request
        demand = request != NONE, bool(facts & 1), facts >> 1, kernel
        answer = self._methods[hook](
            Event(gpu, key >> PAGE_NUMBER_BITS, page, cycle, mapping, *demand, holders)
        )
        if hook == hooks.MISS and answer is not None:
            raise WrongAnswerError(f"{self.name}.miss must return nothing; call self.walk(page) to prefetch.")
        if answer is None or hook & (hooks.EVICT | hooks.INVALIDATE):
            return 0
        if hook == hooks.FILL:
            if not isinstance(answer, bool | np.bool_):
                raise WrongAnswerError(
                    f"{self.name}.fill must return True, False or None, not {answer!r:.60}."
                )
            return not answer
        if hook == hooks.LOOKUP:
            return self._mapping(answer)
        if not isinstance(answer, str) or answer not in _POLICIES:
            raise WrongAnswerError(
                f"{self.name}.fault must return on-touch, counter, duplication or None, not {answer!r:.60}."
            )
        return _POLICIES[answer]

    def _mapping(self, answer: Any) -> int:
        if isinstance(answer, bool) or not hasattr(answer, "__index__") or not 0 <= answer < 2**63:
            raise WrongAnswerError(
                f"{self.name}.lookup must return an event's `mapping` or None, not {answer!r:.60}."
            )
        return int(answer)

    def _walk(self, page: int) -> None:
        hook, gpu, key, request = self._current
        if not hook & _MAY_WALK:
            raise WorkbenchError(f"{self.name} may call walk only from lookup, miss or fault.")
        if type(page) is not int or not 0 <= page <= PAGE_MASK:
            page = whole_number(f"The page of {self.name}'s walk", page, 0, PAGE_MASK)
        wished = self._sim.run["wished"]
        if wished == MOST_WALKS:
            raise WorkbenchError(f"{self.name} asked for over {MOST_WALKS} walks at one request.")
        self._wishes[3 * wished : 3 * wished + 3] = gpu, key & ~PAGE_MASK | page, request
        self._sim.run["wished"] = wished + 1
