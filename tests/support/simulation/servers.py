"""Two servers on one database, which fail around their commits."""

import copy
import sys
from collections import Counter
from pathlib import Path

import dirac_wms
from dirac_wms.core.errors import Unavailable
from dirac_wms.db.database import LostRace

PACKAGE = Path(dirac_wms.__file__).parent
FAULTS = (
    "dies before the commit",
    "dies after the commit",  # so before the reply and the notification
    "is rolled back",  # the server lives on, with whatever it put in its caches
    "loses the commit's answer",
    "runs twice",  # as after a deadlock
    "is overtaken",  # the other server acts between this transaction and the one before it
)
_REPEAT_CHANCE = 0.04


class Crash(BaseException):
    """No `except Exception` outlives a SIGKILL."""


class Saboteur:
    """Gives each line that commits every fault once, so that rare lines get theirs, and more by chance."""

    def __init__(self, chance, trace):
        self.tally = Counter()  # by line and fault
        self.is_on, self.overtake, self.depth = False, None, 0
        self._chance, self._trace = chance, trace

    def choose(self):
        if not self.is_on:
            return None
        line = _caller()
        due = [fault for fault in FAULTS if not self.tally[line, fault]]
        if self._chance.random() >= (0.7 if due else _REPEAT_CHANCE):
            return None
        fault = due[0] if due else self._chance.choice(FAULTS)
        self.tally[line, fault] += 1
        self._trace.append(f"    {line[0]}:{line[1]} {fault}")
        return fault

    def crash_sites(self):
        """The modules in which a server has died before and after each commit that has had a fault."""
        lines = {line for line, _ in self.tally}
        spared = {line[0] for line in lines for fault in FAULTS[:2] if not self.tally[line, fault]}
        return {module.removesuffix(".py") for module, _ in lines if module not in spared}


def _caller():
    frame = sys._getframe(3)
    while frame.f_code.co_name == "change" and frame.f_code.co_filename.endswith("ledger.py"):
        frame = frame.f_back
    return frame.f_code.co_filename.removeprefix(f"{PACKAGE}/services/"), frame.f_lineno


class _Line:
    """One server's way to a database."""

    def __init__(self, database, server, saboteur):
        self._database, self._server, self._saboteur = database, server, saboteur

    def __getattr__(self, name):
        return getattr(self._database, name)

    def read(self, work):
        return self._run(self._database.read, work)

    def write(self, work):
        fault, runs = None if self._server.is_dead else self._saboteur.choose(), []
        if fault == "is overtaken" and not self._saboteur.depth:
            self._saboteur.overtake()

        def spoiled(tx):
            runs.append(work(tx))
            self._strike(fault, "dies before the commit", "is rolled back")
            if fault == "runs twice" and len(runs) == 1:
                raise LostRace
            return runs[-1]

        result = self._run(self._database.write, spoiled)
        self._strike(fault, "dies after the commit", "loses the commit's answer")
        return result

    def _run(self, transact, work):
        if self._server.is_dead:
            raise Crash
        self._saboteur.depth += 1
        try:
            return transact(work)
        finally:
            self._saboteur.depth -= 1

    def _strike(self, fault, fatal, passing):
        if fault == fatal:
            self._server.is_dead = True
            raise Crash
        if fault == passing:
            raise Unavailable("the database is not available")


class Server:
    """No news passes from one to the other."""

    def __init__(self, world, saboteur):
        self.is_dead = False
        self._own = copy.copy(world)
        self._own.database = _Line(world.database, self, saboteur)
        self._own.archive = _Line(world.archive, self, saboteur)
        self._own.restart()

    @property
    def wms(self):
        if self.is_dead:
            self.is_dead = False
            self._own.restart()
        return self._own.wms
