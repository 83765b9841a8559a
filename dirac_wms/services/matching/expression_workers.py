"""Has worker processes evaluate the expressions that may be costly, for owners in turn."""

import contextlib
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from dirac_wms.core.pacing import Budget
from dirac_wms.jdl.classads.matching import Outcome, Question

log = logging.getLogger(__name__)

# An owner's budget on the prompt worker, in CPU seconds: at once, and for each second that passes.
BURST_SECONDS, SHARE = 1.0, 0.05
# An evaluation that is stopped also costs a new process. It bars its owner from that worker for a minute.
_STOPPED_SECONDS = BURST_SECONDS + 60 * SHARE
# For passing a question and its answer.
_LEAST_SECONDS = 0.001
# More than this are asked again when there is room.
_MOST_WAITING = 2000
# The library leaks a little with each ad.
_QUESTIONS_A_PROCESS = 50_000
_IDLE_SECONDS = 600
_ANNOUNCE_SECONDS = 0.1
_IMMINENT_SECONDS = 2
_LOW_PRIORITY = 15
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)


@dataclass(eq=False, slots=True)
class Request:
    key: Hashable
    question: Question
    subject: Hashable  # the job's queue. Once one of its evaluations is stopped, the others are not begun
    keep: Callable[[Outcome], None]
    is_prompt: bool
    asked_at: float = field(default_factory=time.monotonic)
    is_repeat: bool = False
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def is_imminent(self) -> bool:
        return self.is_prompt and time.monotonic() < self.asked_at + _IMMINENT_SECONDS


class _Process:
    def __init__(self, niceness: int) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "dirac_wms.jdl.classads.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        # From here, so that it covers the start as well, which costs more than an evaluation may.
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._child.pid, os.nice(0) + niceness)
        self.questions = 0

    def ask(self, question: Question) -> tuple[Outcome | None, float | None]:
        """The last outcome, and the CPU seconds. Those are None if the process has ended."""
        assert self._child.stdin
        assert self._child.stdout
        self.questions += 1
        outcome = None
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            self._child.stdin.write(pickle.dumps(question))
            self._child.stdin.flush()
            while isinstance(message := pickle.load(self._child.stdout), Outcome):
                outcome = message
            return outcome, message
        return outcome, None

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> int:
        with contextlib.suppress(OSError):
            self._child.communicate()
        return self._child.wait()


class _Lane:
    """One process, and the thread that feeds it. Both exist only while there has been work lately."""

    def __init__(self, niceness: int) -> None:
        self.niceness = niceness
        self.lines: OrderedDict[str, list[Request]] = OrderedDict()
        self.process: _Process | None = None
        self.is_served = False


class ExpressionWorkers:
    """Owners within their budget share a prompt worker. The others share one that has a low priority."""

    def __init__(self, announce: Callable[[], None]) -> None:
        """`announce` is called when answers have come."""
        self._announce = announce
        self._prompt, self._late = _Lane(0), _Lane(_LOW_PRIORITY)
        self._changed = threading.Condition()
        self._open: dict[Hashable, Request] = {}
        self._waiting = Counter[str]()
        self._budgets: dict[str, Budget] = {}
        self._closed = False

    def has_room(self, owner: str) -> bool:
        return self._waiting[owner] < _MOST_WAITING

    def find(self, key: Hashable) -> Request | None:
        return self._open.get(key)

    def ask(self, request: Request) -> Request:
        """Returns the same request, or an equal one that is already open."""
        owner = request.question.owner
        with self._changed:
            if (found := self._open.setdefault(request.key, request)) is request:
                self._waiting[owner] += 1
                request.is_prompt &= self._budget(owner).left() > 0
                self._enqueue(self._prompt if request.is_prompt else self._late, owner, [request])
        return found

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for lane in (self._prompt, self._late):
                if lane.process:
                    lane.process.kill()
            for request in self._open.values():
                request.done.set()

    def _budget(self, owner: str) -> Budget:
        if owner not in self._budgets:
            self._budgets[owner] = Budget(BURST_SECONDS, SHARE, most_debt=_STOPPED_SECONDS)
        return self._budgets[owner]

    def _enqueue(self, lane: _Lane, owner: str, requests: Iterable[Request]) -> None:
        lane.lines.setdefault(owner, []).extend(requests)
        self._changed.notify_all()
        if not lane.is_served:
            lane.is_served = True
            threading.Thread(target=self._serve, args=[lane], name="expressions", daemon=True).start()

    def _serve(self, lane: _Lane) -> None:
        announce_at = math.inf
        while request := self._next(lane):
            outcome = self._evaluate(lane, request)
            # A pilot may be waiting for any prompt answer. A late one matters only if a job can start.
            if lane is self._prompt or (outcome and not outcome.failures and outcome.stopped_at is None):
                announce_at = min(announce_at, time.monotonic() + _ANNOUNCE_SECONDS)
            # One owner's answers are announced together, so that Rank can choose among all pilots.
            is_last = request.question.owner not in lane.lines
            if announce_at < (math.inf if is_last else time.monotonic()):
                announce_at = math.inf
                with contextlib.suppress(RuntimeError):  # the server's loop has closed
                    self._announce()

    def _next(self, lane: _Lane) -> Request | None:
        with self._changed:
            self._changed.wait_for(lambda: lane.lines or self._closed, _IDLE_SECONDS)
            if lane.lines and not self._closed:
                owner, line = lane.lines.popitem(last=False)
                request = line.pop(0)
                if line:
                    lane.lines[owner] = line
                return request
            process, lane.process, lane.is_served = lane.process, None, False
        if process:
            process.close()
        return None

    def _evaluate(self, lane: _Lane, request: Request) -> Outcome | None:
        outcome, seconds, status = None, None, 0
        try:
            process = lane.process = lane.process or _Process(lane.niceness)
        except OSError as error:
            log.error("no process can be started to evaluate expressions: %s", error)
        else:
            outcome, seconds = process.ask(request.question)
            if seconds is None or process.questions >= _QUESTIONS_A_PROCESS:
                lane.process, status = None, process.close()
        if seconds is None and (not outcome or (status in _FROM_OUTSIDE and not request.is_repeat)):
            # The job is not to blame.
            if not request.is_repeat:
                request.is_repeat = True
                return self._evaluate(lane, request) if not self._closed else None
            log.error("the process that evaluates expressions has ended with status %d", status)
            time.sleep(1)
            outcome, seconds = None, 0
        self._finish(request, outcome, _STOPPED_SECONDS if seconds is None else seconds)
        return outcome

    def _finish(self, request: Request, outcome: Outcome | None, seconds: float) -> None:
        owner, ended = request.question.owner, [request]
        if outcome and not self._closed:
            request.keep(outcome)
        with self._changed:
            budget = self._budget(owner)
            budget.spend(max(seconds, _LEAST_SECONDS))
            if budget.left() <= 0 and (line := self._prompt.lines.pop(owner, None)):
                for each in line:
                    each.is_prompt = False
                self._enqueue(self._late, owner, line)
            if outcome and outcome.stopped_at is not None and (line := self._late.lines.get(owner)):
                ended += (each for each in line if each.subject is request.subject)
                line[:] = (each for each in line if each.subject is not request.subject)
                if not line:
                    del self._late.lines[owner]
            for each in ended:
                del self._open[each.key]
                self._waiting[owner] -= 1
                each.done.set()
