"""The server's side of the live view: stores a pilot's status updates, and works out its commands."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import msgspec
import sqlalchemy as sa

from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import attempts
from dirac_wms.services.auth.delegation import Delegation, current_versions
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.descriptions import Descriptions, NotParsed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.payload_commands import wanted
from dirac_wms.services.jobdb.second_attempts import is_second
from dirac_wms.services.live import log_stream
from dirac_wms.services.live.rendezvous import Barriers, forget_archived
from dirac_wms.services.live.updates import CheckedWord
from dirac_wms.wire.live import Answer, LiveReply, Orders
from dirac_wms.wire.messages import CALL_BYTES, AttemptId, SyncRequest

_FORGET_SECONDS = 600.0
_MATCHED = sa.select(attempts.c.job_id, attempts.c.number).where(
    attempts.c.job_id.in_(KEYS), attempts.c.pilot_id == sa.bindparam("pilot")
)
_SET_PARAMETERS = attempts.update().where(
    attempts.c.job_id == sa.bindparam("job"), attempts.c.number == sa.bindparam("attempt")
)


class Call(Protocol):
    """What the live view reads of a pilot's `sync` call."""

    pilot_id: int
    request: SyncRequest
    holding: set[tuple[int, int]]
    words: dict[tuple[int, int], CheckedWord]


class LiveView:
    def __init__(self, db: JobDb, descriptions: Descriptions, settings: ServerSettings, key: bytes) -> None:
        self.delegation = Delegation(db, descriptions, key)
        self.duties = [
            Duty("log expiry", partial(log_stream.close_expired, db), min(5 * settings.poll_seconds, 5)),
            Duty("barrier sweeper", partial(forget_archived, db), _FORGET_SECONDS),
        ]

    def jobs_to_lock(self, call: Call) -> list[int]:
        return [word.id[0] for word in call.words.values() if word.changes_the_job]

    def exchange(
        self, ledger: Ledger, call: Call, held: Sequence[Any], locked: Mapping[int, Job]
    ) -> LiveReply:
        """In the call's transaction, after its reports. `held` are the pilot's rows of OPEN_ATTEMPTS."""
        if "live" not in call.request or not (call.words or any(row.orders for row in held)):
            return {}
        stored: dict[AttemptId, str | None] = {row[1:3]: row.orders for row in held}
        # What a payload said just before its end comes with the report that closes its attempt.
        late = [key[0] for key in call.words if key not in stored]
        own = stored.keys() | {tuple(row) for row in ledger.tx.rows_in(_MATCHED, late, pilot=call.pilot_id)}
        words = [word for word in call.words.values() if word.id in own]
        for word in words:
            _take_in(ledger, word, locked)
        answers = _meet(ledger, [word for word in words if word.check_ins], locked)
        asking = [word for word in words if word.credentials is not None and word.id in stored]
        versions = current_versions(ledger.tx, [word.id[0] for word in asking])
        outdated = {word.id for word in asking if word.credentials != versions[word.id[0]]}
        changed, urgent = [], not call.request["live"].get("patient")
        for key in call.words.keys() | {key for key, text in stored.items() if text and key in call.holding}:
            orders = _orders(key, stored.get(key))
            said = call.words.get(key) or CheckedWord({"job": key[0], "attempt": key[1]})
            if said.serial is not None:
                orders["heard"] = said.serial
            if key in answers:
                orders["answers"] = answers[key]
            if key in outdated:
                orders["credentials"] = {"version": versions[key[0]], "files": {}, "lack": ""}
            if _asks_for_change(orders, said, is_open=key in stored):
                urgent = True
            elif "heard" not in orders:
                continue
            changed.append(orders)
        if not changed:
            return {}
        return {"orders": changed} if urgent else {"orders": changed, "can_wait": True}

    def finish(self, reply: LiveReply) -> LiveReply:
        """After the commit, since only a job's JDL says whether it may have credentials."""
        for orders in reply.get("orders", ()):
            if "credentials" in orders and not orders["credentials"]["lack"]:
                try:
                    orders["credentials"] = self.delegation.for_job(orders["job"])
                except NotParsed:
                    del orders["credentials"]  # the pilot's next call asks again
        return reply


def _orders(key: AttemptId, stored: str | None) -> Orders:
    want = wanted(stored)
    orders: Orders = {"job": key[0], "attempt": key[1], "suspended": want.suspended, "windows": want.windows}
    if want.vacate:
        orders["vacate"] = want.vacate
    return orders


def _asks_for_change(orders: Orders, said: CheckedWord, is_open: bool) -> bool:
    if "answers" in orders or "credentials" in orders or ("vacate" in orders and not said.vacating):
        return True
    # A closed attempt is told to stop, and nothing else about it matters.
    windows_wanted = {window["id"] for window in orders["windows"]}
    return is_open and (orders["suspended"], windows_wanted) != (said.suspended, said.windows)


def _take_in(ledger: Ledger, word: CheckedWord, locked: Mapping[int, Job]) -> None:
    for window_id, offset, data in word.chunks:
        log_stream.fill(ledger, *word.id, window_id, offset, data)
    if word.parameters is not None:
        text = msgspec.json.encode(word.parameters).decode()
        ledger.tx.execute(_SET_PARAMETERS, job=word.id[0], attempt=word.id[1], parameters=text)
    if word.status is not None:
        job = locked[word.id[0]]
        if job.attempts == word.id[1] and job.application_status != word.status:
            job.application_status = word.status
            ledger.save(job)
        elif (second := job.second) and second.number == word.id[1]:
            job.second = replace(second, application_status=word.status)
            ledger.save(job)


def _meet(
    ledger: Ledger, words: list[CheckedWord], locked: Mapping[int, Job]
) -> dict[AttemptId, list[Answer]]:
    """As many answers as a reply has room for. The rest are asked for again."""
    unlocked = [word.id[0] for word in words if word.id[0] not in locked]
    jobs = {**locked, **{row.id: Job.from_row(row) for row in ledger.tx.rows_in(SELECT_JOBS, unlocked)}}
    # Its job is at a barrier only once. A second attempt waits there, and asks again if it takes over.
    words = [word for word in words if not is_second(jobs[word.id[0]], word.id[1])]
    barriers, room = Barriers(ledger), CALL_BYTES
    answers = {word.id: barriers.check_in(jobs[word.id[0]], word.id[1], word.check_ins) for word in words}
    for word in words:
        if room > 0 and not answers[word.id]:
            answers[word.id] = barriers.answers(jobs[word.id[0]], word.check_ins)
            room -= _size(answers[word.id])
    return {key: given for key, given in answers.items() if given}


def _size(answers: Iterable[Answer]) -> int:
    return sum(len(message) for answer in answers for message in answer["messages"])
