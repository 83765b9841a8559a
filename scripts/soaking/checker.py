"""Judges a soak by plain SQL and plain files. It imports nothing of dirac-wms, so it shares none of its bugs.

The evidence is a folder:

    asked.json        how many events and subjobs the campaign has
    acknowledged      `NAME ID` for each submission that the server acknowledged
    journal           `began|ended JOB ATTEMPT INDEX`, written by the payloads themselves
    output/ID/        the campaign's merged output, whose events.txt has `EVENT JOB ATTEMPT` on each line
    accounting.json   the server's report on all of it
"""

import contextlib
import io
import json
import sqlite3
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pymysql

DATABASE_ERRORS = (sqlite3.OperationalError, pymysql.OperationalError, pymysql.InternalError)
Finding = tuple[str, Iterable[object]]  # what is wrong, and the cases of it


def query(url: str, statement: str) -> list[Any]:
    at = urlsplit(url)
    if at.scheme == "sqlite":
        connection: Any = sqlite3.connect(f"file:{at.path[1:]}?mode=ro", uri=True, timeout=30)
    else:
        connection = pymysql.connect(
            host=at.hostname,
            port=at.port or 3306,
            user=at.username,
            password=at.password,
            database=at.path[1:],
        )
    with contextlib.closing(connection):
        cursor = connection.cursor()
        cursor.execute(statement)
        return [tuple(row) for row in cursor.fetchall()]


class Checker:
    """For a system at rest, all of whose jobs should be in the Provenance DB by now."""

    def __init__(self, evidence: Path, job_db: str, provenance_db: str) -> None:
        self._evidence, self._live, self._archive = evidence, job_db, provenance_db
        self._asked = json.loads((evidence / "asked.json").read_text())
        self._acknowledged = {name: int(job) for name, job in _lines(evidence / "acknowledged")}
        self._journal = Counter((word, int(job), int(n)) for word, job, n, _ in _lines(evidence / "journal"))
        rows = self._either("SELECT id, kind, parent_id, CAST(name AS CHAR), state, attempts FROM jobs")
        self._jobs = {row[0]: row[1:] for row in rows}
        rows = self._either("SELECT job_id, number, outcome FROM attempts")
        self.outcomes = {(job, number): outcome for job, number, outcome in rows}
        self._accepted = defaultdict(list)
        for (job, number), outcome in self.outcomes.items():
            if outcome == "succeeded":
                self._accepted[job].append(number)

    def verdicts(self) -> dict[str, list[str]]:
        """For each claim, what speaks against it."""
        claims = {
            "no acknowledged job lost": self._jobs_are_kept,
            "no result accepted twice": self._results_are_fenced,
            "each event once": self._events_are_merged,
            "each attempt accounted once": self._attempts_are_accounted,
        }
        return {
            claim: [
                f"{what}: {len(found)}, such as {found[:3]}"
                for what, cases in check()
                if (found := list(cases))
            ]
            for claim, check in claims.items()
        }

    def figures(self) -> dict[str, int]:
        ran = Counter(job for word, job, _ in self._journal if word == "ended")
        late = "SELECT job_id, number FROM attempts NATURAL JOIN results WHERE message LIKE '%lease%'"
        return {
            "submissions acknowledged": len(self._acknowledged),
            "jobs": len(self._jobs),
            "attempts": len(self.outcomes),
            **{f"  {name}": n for name, n in Counter(self.outcomes.values()).most_common()},
            "jobs whose payload ran to its end more than once": sum(n > 1 for n in ran.values()),
            "reports that came after their lease": len(set(self._either(late))),
        }

    def _either(self, statement: str) -> list[Any]:
        return query(self._archive, statement) + query(self._live, statement)

    def _jobs_are_kept(self) -> Iterator[Finding]:
        roots = {(name, job) for job, (_, parent, name, *_) in self._jobs.items() if not parent}
        yield "acknowledged, but in neither database", self._acknowledged.items() - roots
        yield "made twice by one request", _repeated(name for name, _ in roots)
        yield "not Outputready", ((job, row[3]) for job, row in self._jobs.items() if row[3] != "Outputready")
        for table in ("jobs", "attempts", "results", "history", "files"):
            yield f"rows of {table} left in the Job DB", query(self._live, f"SELECT 1 FROM {table}")
        history = sorted(set(self._either("SELECT id, job_id, state FROM history")))
        ((last,),) = query(self._live, "SELECT value FROM counters WHERE name = 'history'")
        yield "history rows missing", set(range(1, last + 1)) - {row[0] for row in history}
        told = {job: state for _, job, state in history}
        yield "history ends in another state", (j for j, row in self._jobs.items() if told.get(j) != row[3])

    def _results_are_fenced(self) -> Iterator[Finding]:
        ran = {job: row for job, row in self._jobs.items() if row[0] != "parent"}
        yield (
            "the accepted attempt is not just the last",
            ((j, self._accepted[j]) for j, row in ran.items() if self._accepted[j] != [row[4]]),
        )
        endings = set(self._either("SELECT id, job_id FROM history WHERE state = 'Outputready'"))
        yield "became Outputready twice", _repeated(job for _, job in endings if job in ran)
        # A pilot is told to stop only an attempt that is closed, so this word must have been another's.
        stopped = "SELECT job_id, number FROM attempts WHERE message LIKE 'Stopped at the server%'"
        yield "closed by the report of an earlier attempt", self._either(stopped)
        accepted = {(job, n) for job, row in ran.items() if row[0] != "merge" for n in self._accepted[job]}
        yield "accepted, but it never ran to its end", (k for k in accepted if not self._journal["ended", *k])
        rows = self._either(
            "SELECT job_id, number, data FROM files WHERE kind = 'output' AND data IS NOT NULL"
        )
        makers = {(job, n): _makers(data) for job, n, data in rows if ran[job][0] != "merge"}
        yield "accepted without its own output", (key for key in accepted if makers.get(key) != {key})
        yield (
            "output kept from a stale attempt",
            (k for k in makers if self.outcomes[k] in ("lost", "abandoned")),
        )

    def _events_are_merged(self) -> Iterator[Finding]:
        campaign = self._acknowledged["campaign"]
        merged = self._evidence / f"output/{campaign}/events.txt"
        lines = [tuple(map(int, line)) for line in _lines(merged)] if merged.exists() else []
        events, asked = [line[0] for line in lines], range(self._asked["events"])
        yield "events missing", sorted(set(asked).difference(events))
        yield "events repeated", _repeated(events)
        yield "events that nobody asked for", (event for event in events if event not in asked)
        yield "events out of order", (b for a, b in pairwise(events) if b < a)
        makers = {line[1:] for line in lines}
        yield (
            "merged from an attempt that was not accepted",
            (k for k in makers if self._accepted[k[0]] != [k[1]]),
        )
        subjobs = {job for job, row in self._jobs.items() if row[1] == campaign and row[0] != "merge"}
        yield "subjobs not in the merge", subjobs - {job for job, _ in makers}
        yield from _same("subjobs", len(subjobs), self._asked["subjobs"])

    def _attempts_are_accounted(self) -> Iterator[Finding]:
        attempts = self.outcomes.keys()
        yield "one attempt started twice", (key[1:] for key, times in self._journal.items() if times > 1)
        yield "ran, but is not recorded", {key[1:] for key in self._journal} - attempts
        numbered = {(job, n + 1) for job, row in self._jobs.items() for n in range(row[4])}
        yield "attempts missing or beyond their job's count", numbered ^ attempts
        yield "attempts still open", (key for key, outcome in self.outcomes.items() if outcome is None)
        facts = query(self._archive, "SELECT job_id, number, outcome, attempts, batch FROM usage_facts")
        counted = {(job, number, outcome, times) for job, number, outcome, times, _ in facts}
        yield (
            "not once in usage_facts",
            counted ^ {(*key, outcome, 1) for key, outcome in self.outcomes.items()},
        )
        for step in (3600, 86400):
            ((summed, folded),) = query(
                self._archive,
                f"SELECT (SELECT SUM(attempts) FROM usage_sums WHERE step = {step}),"
                " (SELECT COUNT(*) FROM usage_facts, counters WHERE name = 'folded' AND batch <= value)",
            )
            yield from _same(f"attempts in the sums by {step} s", summed or 0, folded)
        total = json.loads((self._evidence / "accounting.json").read_text())["Total"]
        yield from _same("attempts in the report", total["Attempts"], len(attempts))
        used = set(self._either("SELECT job_id, number, cpu_seconds FROM results"))
        if abs(total["CPUSeconds"] - (cpu := sum(row[2] for row in used))) > 0.001:
            yield "CPU seconds in the report, and as pilots measured them", [(total["CPUSeconds"], cpu)]


def _lines(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text().splitlines()]


def _repeated(items: Iterable[object]) -> list[object]:
    return [item for item, times in Counter(items).items() if times > 1]


def _same(what: str, found: int, expected: int) -> Iterator[Finding]:
    yield f"{what}, found and expected", [(found, expected)] * (found != expected)


def _makers(archive: bytes) -> set[tuple[int, ...]]:
    """The attempts that wrote the events in an output sandbox."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = (tar.extractfile(member) for member in tar if member.name == "events.txt")
        return {tuple(map(int, line.split()[1:])) for file in files if file for line in file}
