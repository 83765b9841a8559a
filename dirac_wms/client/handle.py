"""A job that has been submitted."""

from __future__ import annotations

import codecs
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self, Unpack

from dirac_wms.client import live
from dirac_wms.client.client import Client
from dirac_wms.client.endings import endings, is_stalled, subjob_records
from dirac_wms.client.events import BEGINNING, Event, Subscription
from dirac_wms.client.failures import failed_example, with_error_line
from dirac_wms.client.jdl_writer import write_jdl
from dirac_wms.client.keywords import Resources, jdl_attributes, settled
from dirac_wms.client.progress import Forwarder, progress_bar, summary
from dirac_wms.client.records import Changes, selection
from dirac_wms.client.results import Result
from dirac_wms.client.waiting import deadline_after, watch
from dirac_wms.client.why import cause_lines, why_job
from dirac_wms.core.errors import Conflict, JobFailed, NotFound, TimedOut, WmsError
from dirac_wms.core.records import DataRecord, JobRecord
from dirac_wms.core.states import FINAL, State
from dirac_wms.core.text import printable

_LOG_LINES_SHOWN = 10
_LOG_CHARACTERS_SHOWN = 2000
_DISPLAY_SECONDS = 2.0


class JobHandle:
    """A job or a campaign on a server. `Client.submit` and `Client.job` make these.

    Methods ask the server. Properties don't, and give what this handle last saw.
    """

    def __init__(self, client: Client, record: JobRecord) -> None:
        self._client = client
        self._record = record

    @property
    def id(self) -> int:
        return self._record["JobID"]

    @property
    def index(self) -> int:
        """A subjob's place among its parent's, from 0. Any other job's is 0."""
        return self._record.get("Index", 0)

    @property
    def record(self) -> JobRecord:
        return self._record

    @property
    def succeeded(self) -> bool:
        return self._record["Status"] == State.OUTPUTREADY

    def status(self) -> str:
        """The state now, such as `Running`. It brings `record` up to date."""
        self._record = record = self._client.session.call("getJobStatus", id=self.id)
        return str(record["Status"])

    def wait(
        self, *, timeout_seconds: float | None = None, progress: bool | None = None, check: bool = True
    ) -> Self:
        """Returns when the job has ended, or when its campaign is held with failed subjobs.

        With `check` it raises JobFailed unless the job succeeded. A time-out or Ctrl-C leaves it running.
        """
        session = self._client.session
        session = session.heard_by(Forwarder(session.listener))
        with progress_bar(progress) as bar:
            for counted in watch(session, selection(self.id, ""), timeout_seconds):
                if counted["parents"]:
                    self._record = counted["parents"][0]
                elif counted["final"] or self._record["Status"] not in counted["counts"] or bar:
                    self.status()
                if bar:
                    bar.show(self._record)
                if is_stalled(self._record):
                    break
        if check and not self.succeeded:
            raise self._failure()
        return self

    def as_completed(self, *, timeout_seconds: float | None = None) -> Iterator[JobHandle]:
        """Each subjob when it ends, well or not, and at once if it has. A plain job gives itself.

        One that is rescheduled meanwhile comes again when it ends again. Merge jobs are left out.
        """
        if "Subjobs" not in self._record:
            yield self.wait(timeout_seconds=timeout_seconds, progress=False, check=False)
            return
        count = 0
        try:
            for record in endings(self._client, self.id, deadline_after(timeout_seconds)):
                count += 1
                yield JobHandle(self._client, record)
        except TimedOut:
            self.status()
            cause = f"timed out after {timeout_seconds:g} seconds, with job {self.id} {summary(self._record)}"
            raise TimedOut(cause) from None
        # Either way some subjobs have not been given, and a sum over the others would look whole.
        self.status()
        if is_stalled(self._record) or not (count or self.succeeded):
            raise self._failure()

    def subjobs(self) -> list[JobHandle]:
        """Those that have been made so far, in order and without merge jobs."""
        return [JobHandle(self._client, record) for record in subjob_records(self._client, self.id)]

    def events(self, *, subjobs: bool = True, timeout_seconds: float | None = None) -> Iterator[Event]:
        """Every state change from the submission on, until the job has ended."""
        subscription = Subscription(
            self._client, self.id, cursor=BEGINNING, subjobs=subjobs, until_final=True
        )
        for events, _ in subscription._pages(deadline_after(timeout_seconds)):
            yield from events

    def follow_log(self, stream: Literal["stdout", "stderr"] = "stdout") -> Iterator[str]:
        """Pieces of text as they are written, from the start and through every attempt, to the end."""
        # A character may be split between two pieces.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for piece in live.follow(self._client, self.id, stream):
            if piece.skipped:
                Forwarder(self._client.session.listener).warned(
                    f"{piece.skipped:,} bytes of this log were not kept"
                )
            if text := decoder.decode(piece.data):
                yield text
        if text := decoder.decode(b"", final=True):
            yield text

    def why(self) -> str:
        """What keeps it from running, as `dirac-wms why` says it."""
        found = why_job(self._client.session, self.id)
        return "\n".join([f"Job {self.id} is {found['Status']}.", *cause_lines(found, self.id, False)])

    def stdout(self) -> str:
        """All of it, once the job has ended. Bytes that aren't UTF-8 are replaced: `read` gives them."""
        return self._result().log("stdout").decode(errors="replace")

    def stderr(self) -> str:
        return self._result().log("stderr").decode(errors="replace")

    def files(self) -> list[str]:
        """The names in the output sandbox."""
        return self._result().names()

    def read(self, name: str) -> bytes:
        """A file of the output sandbox, or a log by its file name."""
        return self._result().read(name)

    def download(self, folder: str | os.PathLike[str] = ".", *, subjobs: bool = False) -> Path:
        """Writes `folder/ID/` as `dirac-wms output` does, and returns that path."""
        if not any(output["Folder"] for output in self._client.output(self.id, folder, subjobs=subjobs)):
            kind = NotFound if self.status() in FINAL else Conflict
            raise kind(f"job {self.id} has no output. It is {summary(self._record)}")
        return Path(folder, str(self.id))

    def output_data(self) -> list[DataRecord]:
        """The catalogue files that it and its subjobs made."""
        return list(self._client.session.pages("listJobData", selection(self.id, "")))

    def kill(self) -> None:
        self._changed(self._client.kill(self.id))

    def hold(self, reason: str = "") -> None:
        self._changed(self._client.hold(self.id, reason=reason))

    def release(self) -> None:
        self._changed(self._client.release(self.id))

    def close_campaign(self, *, partial: bool = False) -> None:
        self._changed(self._client.close_campaign(self.id, partial=partial))

    def suspend(self) -> None:
        self._changed(live.suspend(self._client, self.id))

    def resume(self) -> None:
        self._changed(live.resume(self._client, self.id))

    def modify(self, **resources: Unpack[Resources]) -> None:
        """None takes a setting away."""
        changes = {}
        for name, value in jdl_attributes(settled(resources, Resources.__annotations__)).items():
            changes[name] = write_jdl({name: "" if value is None else value}).partition(" = ")[2][:-2]
        self._changed(self._client.modify(self.id, changes=changes))

    def reschedule(self) -> JobHandle:
        """Runs it again, or just its failed and killed subjobs. An archived job gives a copy's handle."""
        changes = self._client.reschedule(self.id)
        self._changed(changes)
        copies = changes.get("copies")
        return self._client.job(copies[0]["CopyID"]) if copies else self

    def extend(self, events: int, *, request_id: str = "") -> JobHandle:
        """Adds events to its sample. The new job's merged output has the old and the new ones."""
        return JobHandle(self._client, self._client.extend(self.id, events, request_id=request_id))

    def _result(self) -> Result:
        return Result(self._client.session, self.id)

    def _changed(self, changes: Changes) -> None:
        self.status()
        if refused := changes["refused"]:
            raise Conflict(f"job {refused[0]['JobID']}: {refused[0]['Reason']}", refused=refused)

    def _failure(self) -> JobFailed:
        record = self._record
        failures = record.get("FailureCauses", [])
        lines = [f"job {self.id} is {record['Status']}: {with_error_line(record['MinorStatus'], record)}"]
        for f in failures:
            lines.append(f"{f['Count']:,} failed, such as job {f['JobID']}: {with_error_line(f['Cause'], f)}")
        if is_stalled(record):
            lines.append("release() lets the other subjobs go on, and kill() ends them")
        # No subjob may have run, and the log of an archived job may be gone.
        with suppress(WmsError):
            example = failed_example(self._client, record)["JobID"] if "Subjobs" in record else self.id
            log = self._client.log(example, "stderr")[-_LOG_CHARACTERS_SHOWN:].decode(errors="replace")
            if log.strip():
                lines.append(f"The standard error of job {example} ends:")
                lines += (f"  {line}" for line in log.splitlines()[-_LOG_LINES_SHOWN:])
        return JobFailed("\n".join(printable(line, keep="\t") for line in lines), job=record)

    def __index__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobHandle) and (self._client, self.id) == (other._client, other.id)

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        name = self._record["JobName"]
        return f"<JobHandle {self.id}{f' {name!r}' if name else ''} {summary(self._record)}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """A notebook shows the present state. It doesn't ask so of the handles in a list."""
        session = self._client.session
        with suppress(WmsError):
            self._record = session.repeat(
                lambda: session.connection.call("getJobStatus", {"id": self.id}, _DISPLAY_SECONDS),
                time.monotonic(),
            )
        return {"text/plain": repr(self)}
