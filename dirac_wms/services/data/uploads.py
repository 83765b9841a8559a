"""Uploads of many files, which enter the catalogue together or not at all."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import msgspec
import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import CAMPAIGN_FILES, UPLOAD_METADATA_VALUES, UPLOAD_SILENCE_SECONDS
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import CHUNK_ROWS, KEYS, Transaction
from dirac_wms.db.tables import history, jobs, waits
from dirac_wms.db.tables.data_tables import upload_files, uploads
from dirac_wms.services.common.steps import Read, Steps
from dirac_wms.services.data import replicas
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.replicas import Arrival, DataFile
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger

SUBJECT = "upload:"
LOST_UPLOAD = "was cancelled or fell silent"
# Until then a client that was cut off can go on, and one whose reply was lost can ask again.
_KEEP_SECONDS = 3600
_ID = re.compile(r"[A-Za-z0-9_-]{16,64}")


class Stage(StrEnum):
    OPEN = "open"
    SILENT = "silent"  # patterns no longer wait for it
    FINISHED = "finished"
    DROPPED = "dropped"
    LOST = "lost"  # dropped, and kept only for the jobs that have yet to hear of it


_THIS = uploads.c.id == sa.bindparam("upload")
_FILES = sa.select(upload_files).where(upload_files.c.upload_id == sa.bindparam("upload"))
_PAGE = _FILES.where(upload_files.c.name > sa.bindparam("after")).order_by(upload_files.c.name)
_DROP_FILES = upload_files.delete().where(
    upload_files.c.upload_id == sa.bindparam("upload"), upload_files.c.name.in_(KEYS)
)
_OPEN = sa.select(uploads).where(uploads.c.state == Stage.OPEN.value)
_LOST = sa.select(uploads).where(
    uploads.c.state.in_([Stage.SILENT.value, Stage.DROPPED.value, Stage.LOST.value])
)
_STEPS = sa.select(history.c.id).where(history.c.job_id == sa.bindparam("job"))
_SUBMITTED = _STEPS.order_by(history.c.id).limit(1)
_TOLD = (
    _STEPS.where(history.c.state == State.FAILED.value, history.c.minor_status.contains(LOST_UPLOAD))
    .order_by(history.c.id.desc())
    .limit(1)
)
# A job that has failed for want of another, and so watches that, may come back by itself.
_MAY_STILL_READ = (
    sa.select(jobs.c.id)
    .where(
        jobs.c.state.in_([s.value for s in State if s not in FINAL or s is State.FAILED]),
        jobs.c.queue_id == 0,
    )
    .where((jobs.c.owner == sa.bindparam("owner")) | (jobs.c.owner_group == sa.bindparam("group")))
    .where((jobs.c.state != State.FAILED.value) | sa.exists().where(waits.c.job_id == jobs.c.id))
    .where(sa.exists().where(history.c.job_id == jobs.c.id, history.c.id <= sa.bindparam("lost_after")))
    .limit(1)
)
_DUE = sa.select(uploads).where(
    (uploads.c.state == Stage.DROPPED.value)
    | (uploads.c.heard_at < sa.bindparam("old"))
    | ((uploads.c.state == Stage.OPEN.value) & (uploads.c.heard_at < sa.bindparam("silent")))
)


def upload_subject(upload_id: str) -> str:
    """What is signalled when patterns stop waiting for it."""
    return SUBJECT + upload_id


def uploads_under_way(read: Read, job: Job, patterns: PatternSet) -> Steps[list[Any]]:
    return _bearing_on(read, _OPEN, job, patterns)


def lost_upload(read: Read, job: Job, patterns: PatternSet) -> Steps[Any]:
    """One that was to add to these, and was lost since the job was submitted or last failed for that."""
    lost = yield from _bearing_on(read, _LOST, job, patterns)
    since = lost and read(lambda tx: tx.scalar(_TOLD, job=job.id) or tx.scalar(_SUBMITTED, job=job.root_id))
    return next((row for row in lost if since and since <= (row.lost_after or 0)), None)


def _bearing_on(read: Read, query: sa.Select[Any], job: Job, patterns: PatternSet) -> Steps[list[Any]]:
    is_readable, found = (uploads.c.owner == job.owner) | (uploads.c.owner_group == job.owner_group), []
    for row in read(lambda tx: tx.rows(query.where(is_readable))):
        if (yield from patterns.overlapping(row.target)):
            found.append(row)
    return found


def begin(
    tx: Transaction, caller: Caller, upload_id: str, target: str, overwrite: bool, metadata: Metadata
) -> None:
    """The client chooses the id, so that it can repeat this."""
    if not _ID.fullmatch(upload_id):
        raise BadInput("an upload's id must be 16 to 64 letters, digits, `_` or `-`")
    target = logical_names.clean_new(target, patterns=True)
    if logical_names.fixed_start(target) != target:
        raise BadInput(f"an upload goes to a file or a folder, and {target[:200]} is a pattern")
    text = msgspec.json.encode(metadata, order="sorted").decode() if metadata else None
    if not (row := tx.row(sa.select(uploads).where(_THIS), upload=upload_id)):
        tx.insert_row(
            uploads,
            id=upload_id,
            owner=caller.owner,
            owner_group=caller.group,
            target=target,
            overwrite=overwrite,
            state=Stage.OPEN.value,
            heard_at=tx.now,
            metadata=text,
        )
    elif row.owner != caller.owner:
        raise NotPermitted(f"the upload {upload_id} is another user's")
    elif (row.target, row.overwrite, row.metadata) != (target, overwrite, text):
        raise Conflict(f"the id {upload_id} was used for another upload")


def find(tx: Transaction, caller: Caller, upload_id: str, lock: bool = False) -> Any:
    query = sa.select(uploads).where(_THIS)
    row = tx.row(query.with_for_update() if lock else query, upload=upload_id)
    is_own = row and (row.owner, row.owner_group) == (caller.owner, caller.group)
    if not is_own or row.state in (Stage.DROPPED, Stage.LOST):
        raise NotFound(
            "the upload was cancelled or given up, and none of its files is stored: put them again"
        )
    return row


def metadata_given(upload: Any) -> Metadata:
    return msgspec.json.decode(upload.metadata or "{}", type=Metadata)


def require_room(upload: Any, name: str) -> None:
    if upload.state == Stage.FINISHED:
        raise Conflict("the upload is finished, and takes no more files")
    if name != upload.target and not (upload.target.endswith("/") and name.startswith(upload.target)):
        raise BadInput(f"{name} isn't in {upload.target}, where this upload goes")


def renew(tx: Transaction, caller: Caller, upload_id: str) -> Any:
    upload = find(tx, caller, upload_id, lock=True)
    state = Stage.FINISHED if upload.state == Stage.FINISHED else Stage.OPEN
    tx.execute(uploads.update().where(_THIS), upload=upload_id, state=state.value, heard_at=tx.now)
    return upload


def add(ledger: Ledger, caller: Caller, upload_id: str, arrival: Arrival) -> None:
    tx, file = ledger.tx, arrival.file
    require_room(renew(tx, caller, upload_id), file.name)
    _drop_files(ledger, upload_id, tx.rows(_FILES.where(upload_files.c.name == file.name), upload=upload_id))
    tx.insert_row(
        upload_files,
        upload_id=upload_id,
        name=file.name,
        size=file.size,
        sha256=file.sha256,
        element=arrival.element,
        path=arrival.path,
    )


def finish(
    ledger: Ledger, caller: Caller, upload_id: str, count: int
) -> tuple[list[Arrival], bool, Metadata]:
    """The files to enter now, whether they may overwrite, and their metadata. None, the second time."""
    tx = ledger.tx
    if count > CAMPAIGN_FILES:
        raise TooLarge(f"one upload may have at most {CAMPAIGN_FILES:,} files")
    upload = find(tx, caller, upload_id, lock=True)
    if upload.state == Stage.FINISHED:
        return [], False, {}
    if count * len(metadata := metadata_given(upload)) > UPLOAD_METADATA_VALUES:
        raise TooLarge(
            f"an upload's files may have at most {UPLOAD_METADATA_VALUES:,} metadata values in all"
        )
    rows = tx.rows(_FILES, upload=upload_id)
    if len(rows) != count:
        raise Conflict(f"the upload has {len(rows):,} files, and not {count:,}")
    _end(ledger, upload, Stage.FINISHED)
    new = [DataFile(0, row.name, caller.owner, caller.group, row.size, row.sha256) for row in rows]
    return (
        [Arrival(file, row.element, row.path) for file, row in zip(new, rows, strict=True)],
        upload.overwrite,
        metadata,
    )


def names(tx: Transaction, caller: Caller, upload_id: str, after: str, limit: int) -> list[str]:
    if find(tx, caller, upload_id).state != Stage.FINISHED:
        raise Conflict("the upload isn't finished")
    return [row.name for row in tx.rows(_PAGE.limit(limit), upload=upload_id, after=after)]


def cancel(ledger: Ledger, caller: Caller, upload_id: str) -> None:
    """One that has finished stays so."""
    if (upload := find(ledger.tx, caller, upload_id, lock=True)).state != Stage.FINISHED:
        _end(ledger, upload, Stage.DROPPED)
        ledger.notification.copies = True


def _end(ledger: Ledger, upload: Any, stage: Stage) -> None:
    is_lost_now = upload.state == Stage.OPEN and stage is not Stage.FINISHED
    lost_after = ledger.exclude_others() if is_lost_now else upload.lost_after
    values = {"state": stage.value, "heard_at": ledger.tx.now, "lost_after": lost_after}
    ledger.tx.execute(uploads.update().where(_THIS), upload=upload.id, **values)
    ledger.signal([upload_subject(upload.id)])


def _may_be_missed(tx: Transaction, upload: Any) -> bool:
    who = {"owner": upload.owner, "group": upload.owner_group}
    return upload.state != Stage.FINISHED and bool(
        tx.row(_MAY_STILL_READ, lost_after=upload.lost_after or 0, **who)
    )


def _drop_files(ledger: Ledger, upload_id: str, rows: Sequence[Any]) -> None:
    replicas.discard(ledger, [(row.element, row.path) for row in rows])
    ledger.tx.change_in(_DROP_FILES, [row.name for row in rows], upload=upload_id)


def sweep(db: JobDb) -> bool:
    """A background duty: stops patterns waiting for silent uploads, and later deletes their files."""

    def due(tx: Transaction, query: sa.Select[Any]) -> Sequence[Any]:
        return tx.rows(query, old=tx.now - _KEEP_SECONDS, silent=tx.now - UPLOAD_SILENCE_SECONDS)

    def step(ledger: Ledger, upload_id: str) -> None:
        tx = ledger.tx
        for upload in due(tx, _DUE.where(uploads.c.id == upload_id).with_for_update()):
            if upload.state in (Stage.OPEN, Stage.SILENT):
                return _end(ledger, upload, Stage.SILENT if upload.state == Stage.OPEN else Stage.DROPPED)
            rows = tx.rows(_FILES.limit(CHUNK_ROWS), upload=upload_id)
            if not rows and _may_be_missed(tx, upload):
                _end(ledger, upload, Stage.LOST)
            elif not rows:
                tx.execute(uploads.delete().where(_THIS), upload=upload_id)
            elif upload.state == Stage.DROPPED:
                _drop_files(ledger, upload_id, rows)
            else:
                tx.change_in(_DROP_FILES, [row.name for row in rows], upload=upload_id)
        return None

    rows = db.read(lambda tx: due(tx, _DUE.limit(100)))
    for row in rows:
        db.change(lambda ledger: step(ledger, row.id))  # noqa: B023
    return bool(rows)
