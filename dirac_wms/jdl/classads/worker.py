"""A process that evaluates expressions for a server. The kernel ends it when one is over its budget.

It reads pickled Questions. For each it writes every Outcome as it is reached, and then its CPU seconds.
"""

import contextlib
import gc
import os
import pickle
import resource
import signal
import sys
import time
from functools import lru_cache

from dirac_wms.core.limits import EXPRESSION_BYTES, EXPRESSION_CPU_SECONDS
from dirac_wms.core.spec import Needs
from dirac_wms.jdl.classads.conditions import clauses
from dirac_wms.jdl.classads.evaluation import JobAd, job_ad, resource_ad
from dirac_wms.jdl.classads.matching import OWN, Outcome, Question, outcomes

# For reading the largest expressions that a job may have, which is done once.
_READING_CPU_SECONDS = 30


@lru_cache(maxsize=200)
def _job_ad(needs: Needs, owner: str, group: str, is_running: bool) -> JobAd:
    return job_ad(needs, {"Owner": owner, "OwnerGroup": group})


def _send(message: Outcome | float, cpu_seconds: float) -> None:
    """What follows may take `cpu_seconds`. SIGPROF has no handler, so it ends the library too."""
    sys.stdout.buffer.write(pickle.dumps(message))
    sys.stdout.buffer.flush()
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _answer(question: Question) -> None:
    needs, terms, started = question.needs, question.terms, time.process_time()
    _send(Outcome(stopped_at=OWN), _READING_CPU_SECONDS)
    job = _job_ad(needs, question.owner, question.group, terms.usage is not None)
    machine = resource_ad(question.attributes, question.expressions)
    if terms.in_detail or terms.unseen:
        for text in (needs.requirements or "true", *(text for text, _ in terms.rules)):
            clauses(text)
    gc.disable()  # a collection is no part of an expression's cost
    for outcome in outcomes(job, machine, needs.requirements, terms):
        _send(outcome, EXPRESSION_CPU_SECONDS)
    _send(time.process_time() - started, 0)
    gc.enable()


def _limit(kind: int, most: int) -> None:
    # A lower limit that is already there stands.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(kind, (most, most))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the server's whole group
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_AS, EXPRESSION_BYTES)
    # The server has gone, or the outcome that was sent last says what there was no memory for.
    with contextlib.suppress(EOFError, BrokenPipeError, MemoryError):
        while True:
            _answer(pickle.load(sys.stdin.buffer))
    os._exit(0)


if __name__ == "__main__":
    main()
