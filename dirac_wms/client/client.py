"""Everything that a user or an operator can ask of a server."""

from __future__ import annotations

import binascii
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, cast, overload

from dirac_wms.client.credentials import find_endpoint, make_endpoint, read_login
from dirac_wms.client.data_calls import DataCalls
from dirac_wms.client.failures import failed_example
from dirac_wms.client.records import (
    Changes,
    FetchedFile,
    Ids,
    JobOutput,
    Listener,
    Progress,
    listed_ids,
    selection,
)
from dirac_wms.client.session import Session
from dirac_wms.client.site_calls import SiteCalls
from dirac_wms.client.waiting import watch
from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.records import JobRecord, Mended

if TYPE_CHECKING:
    from dirac_wms.client.handle import JobHandle
    from dirac_wms.client.job import Job


def _one_id(job: SupportsIndex | str) -> int:
    (number,) = listed_ids([job])
    if not (str(number).isascii() and str(number).isdecimal()):
        raise BadInput(f"{job!r:.100} is not a job id")
    return int(number)


class Client(DataCalls, SiteCalls):
    """A way to one server. Threads can share it, and each gets a connection of its own.

    With no `url` it finds the server as the command line does. Once the server has answered, a call that is
    safe to repeat waits out an outage of up to `patience_seconds`, and then raises Unavailable.
    Wherever a method takes `ids`, a parent stands for its subjobs too, and `group` is a JobGroup.
    """

    def __init__(
        self,
        url: str = "",
        token: str = "",
        fingerprint: str = "",
        *,
        listener: Listener | None = None,
        patience_seconds: float = 120.0,
    ) -> None:
        if not url and (token or fingerprint):
            raise BadInput("a token or a fingerprint needs the server's URL beside it")
        endpoint = make_endpoint(url, token, fingerprint) if url else find_endpoint()
        self._session = Session(endpoint, listener or Listener(), patience_seconds)

    @classmethod
    def from_login(
        cls, login: str, *, listener: Listener | None = None, patience_seconds: float = 120.0
    ) -> Self:
        """`login` is what `dirac-wms token create --login` printed."""
        found = read_login(login)
        return cls(
            found.url, found.token, found.fingerprint, listener=listener, patience_seconds=patience_seconds
        )

    @property
    def session(self) -> Session:
        """For the modules beside this one, and for operations that have no method here."""
        return self._session

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def submit(self, path: Job, *, request_id: str = "", hold: bool = False) -> JobHandle: ...

    @overload
    def submit(
        self,
        path: str | os.PathLike[str],
        *,
        request_id: str = "",
        hold: bool = False,
        args: Sequence[str] = (),
        dialect: str | None = None,
    ) -> JobRecord: ...

    def submit(
        self,
        path: Job | str | os.PathLike[str],
        *,
        request_id: str = "",
        hold: bool = False,
        args: Sequence[str] = (),
        dialect: str | None = None,
    ) -> JobHandle | JobRecord:
        """Submits a Job and gives its handle, or a JDL file and gives its record.

        The input sandbox goes with it. Repeating a `request_id` gives the same job.
        """
        if isinstance(path, str | os.PathLike):
            (job,) = self.submit_many([path], request_id=request_id, hold=hold, args=args, dialect=dialect)
            return job
        from dirac_wms.client.job import submit_job

        if args or dialect:
            raise BadInput("a Job has its args and its dialect already: give them to Job.from_file")
        return submit_job(self, path, request_id, hold)

    def _admit(self, text: str, dialect: str) -> None:
        """Sees a Job's JDL before it is submitted, and may refuse it."""

    def job(self, job: SupportsIndex | str) -> JobHandle:
        """The handle of any job that the caller may see, archived or not."""
        from dirac_wms.client.handle import JobHandle

        return JobHandle(self, self._session.call("getJobStatus", id=_one_id(job)))

    def extend(self, job: SupportsIndex | str, events: int, *, request_id: str = "") -> JobRecord:
        """Adds events to a split by events, and gives the new job, whose merged output is the whole sample.

        Repeating a `request_id` gives the same job.
        """
        request_id = request_id or os.urandom(16).hex()
        try:
            accepted = self._session.call("extendJob", id=_one_id(job), events=events, requestId=request_id)
        except Unavailable as error:
            advice = f"to be sure that it isn't extended twice, repeat this with the request id {request_id}"
            raise Unavailable(f"{error.message}; {advice}", request_id=request_id) from None
        for warning in accepted["warnings"]:
            self._session.listener.warned(warning)
        return cast(JobRecord, accepted["job"])

    def submit_many(
        self,
        paths: Sequence[str | os.PathLike[str]],
        *,
        request_id: str = "",
        hold: bool = False,
        args: Sequence[str] = (),
        dialect: str | None = None,
    ) -> Iterator[JobRecord]:
        """Reads and packs every file before it sends any, and yields each job once it is stored."""
        # The reader and the archivers would double the start-up time of every other command.
        from dirac_wms.client.transfer.submission import submit_files

        paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise BadInput("submit_many takes the paths of JDL files: give each Job to submit")
        return submit_files(self._session, paths, request_id, hold, args, dialect)

    def status(self, ids: Ids = (), *, group: str = "") -> list[JobRecord]:
        return list(self._session.pages("getJobs", selection(ids, group)))

    def jobs(
        self,
        *,
        parent: int = 0,
        status: str = "",
        site: str = "",
        owner: str = "",
        group: str = "",
        limit: int = 1000,
        archived: bool = False,
        cause: str = "",
        error_id: str = "",
    ) -> list[JobRecord]:
        """Newest first. Subjobs are listed only with `parent`, `status`, `site`, `cause` or `error_id`."""
        filters = {"parent": parent, "status": status, "site": site, "owner": owner, "group": group}
        if archived:
            filters["archived"] = True
        filters |= {name: value for name, value in (("cause", cause), ("errorId", error_id)) if value}
        found: list[JobRecord] = []
        while len(found) < limit:
            rows = min(limit - len(found), PAGE_ROWS)
            page = self._session.call(
                "listJobs", **filters, limit=rows, before=found[-1]["JobID"] if found else 0
            )
            found += page
            if len(page) < rows:
                break
        return found

    def wait(
        self, ids: Ids = (), *, group: str = "", timeout_seconds: float | None = None
    ) -> list[JobRecord]:
        """The jobs' records once all are final. Raises TimedOut if `timeout_seconds` runs out first."""
        ids = listed_ids(ids)
        for _ in self.watch(ids, group=group, timeout_seconds=timeout_seconds):
            pass
        return self.status(ids, group=group)

    def watch(
        self, ids: Ids = (), *, group: str = "", timeout_seconds: float | None = None
    ) -> Iterator[Progress]:
        """As `wait`, but it yields at once, when all are final, and in between when they have changed.

        That is at most once in the listener's `refresh_seconds`, and ever more rarely while nothing changes.
        """
        return watch(self._session, selection(ids, group), timeout_seconds)

    def output(
        self, ids: Ids = (), folder: str | os.PathLike[str] = ".", *, group: str = "", subjobs: bool = False
    ) -> list[JobOutput]:
        """Writes `folder/JOBID/` for each job that has output, and `folder/PARENT/JOBID/` for a subjob.

        A merged parent's folder gets the merged output and its receipt instead, unless `subjobs` is set.
        Each appears whole or not at all. One that is there with other content is renamed, never deleted.
        """
        from dirac_wms.client.transfer.outputs import fetch_outputs

        return fetch_outputs(self._session, {**selection(ids, group), "subjobs": subjobs}, folder)

    def output_data(
        self, ids: Ids = (), folder: str | os.PathLike[str] = ".", *, group: str = ""
    ) -> list[FetchedFile]:
        """Fetches the catalogue files that these jobs made, each under its whole logical name in `folder`.

        A local file that is there with other content is renamed, never deleted.
        """
        from dirac_wms.client.transfer.downloads import get_whole_names

        return get_whole_names(
            self._session, self._session.pages("listJobData", selection(ids, group)), folder
        )

    def log(self, job: int, stream: Literal["stdout", "stderr"] = "stdout", attempt: int = 0) -> bytes:
        """The last megabyte, while the job runs too. The listener is warned if there was more.

        For a parent it is a failed subjob's, and the listener is told whose. `attempt` picks one by number.
        """
        try:
            log = self._session.call("getJobLog", id=job, stream=stream, attempt=attempt)
        except BadInput:
            (record,) = self.status(job)
            if "Subjobs" not in record:
                raise
            subjob = failed_example(self, record)["JobID"]
            self._session.listener.warned(f"job {job} is a parent; this is its failed subjob {subjob}'s log")
            return self.log(subjob, stream, attempt)
        if not log["complete"]:
            self._session.listener.warned(f"this is only the end of job {job}'s log; its output has it all")
        return binascii.a2b_base64(log["data"])

    def history(self, ids: Ids = (), *, group: str = "") -> list[dict[str, Any]]:
        """Every state change, by job and oldest first."""
        return list(self._session.pages("getJobHistory", selection(ids, group)))

    def parameters(self, ids: Ids = (), *, group: str = "") -> list[dict[str, Any]]:
        """Where each job's last attempt ran, and what it used."""
        return list(self._session.pages("getJobParameters", selection(ids, group)))

    def jdl(self, job: int, version: int = 0) -> str:
        """With no `version`, the one that the job has."""
        return cast(str, self._session.call("getJobJDL", id=job, version=version))

    def kill(self, ids: Ids = (), *, group: str = "") -> Changes:
        return cast(Changes, self._session.call("killJobs", **selection(ids, group)))

    def hold(self, ids: Ids = (), *, group: str = "", reason: str = "") -> Changes:
        return cast(Changes, self._session.call("holdJobs", **selection(ids, group), reason=reason))

    def release(self, ids: Ids = (), *, group: str = "") -> Changes:
        return cast(Changes, self._session.call("releaseJobs", **selection(ids, group)))

    def close_campaign(self, ids: Ids = (), *, group: str = "", partial: bool = False) -> Changes:
        """Closes open-ended campaigns. With `partial` they leave out the files that they can't take."""
        return cast(Changes, self._session.call("closeJobs", **selection(ids, group), partial=partial))

    def reschedule(self, ids: Ids = (), *, group: str = "") -> Changes:
        """Never repeated by itself, since a job that has ended again meanwhile would run once more."""
        return cast(Changes, self._session.call_once("rescheduleJobs", **selection(ids, group)))

    def modify(self, ids: Ids = (), *, group: str = "", changes: Mapping[str, str]) -> Changes:
        """`changes` maps attribute names to JDL values, as text."""
        return cast(Changes, self._session.call("modifyJobs", **selection(ids, group), changes=dict(changes)))

    def mend(
        self,
        job: int,
        path: str | os.PathLike[str],
        scope: Literal["failed", "all"],
        *,
        request_id: str = "",
        args: Sequence[str] = (),
        dialect: str | None = None,
    ) -> Mended:
        """Makes a JDL file and its sandbox the job's next version. It returns once all subjobs have it."""
        from dirac_wms.client.transfer.mending import mend_with_file

        return mend_with_file(self._session, job, os.fspath(path), scope, request_id, args, dialect)

    def delete(self, ids: Ids = (), *, group: str = "", sandboxes: bool = False) -> Changes:
        """Archives jobs that have ended. With `sandboxes` their input, output and logs are gone for good."""
        return cast(Changes, self._session.call("deleteJobs", **selection(ids, group), sandboxes=sandboxes))

    def quotas(self, owner: str = "") -> list[dict[str, Any]]:
        """The caller's use of the sandbox store. An operator gets everyone's, or that of `owner`."""
        return list(self._session.call("getQuotas", owner=owner))

    def largest_jobs(self, owner: str = "") -> list[dict[str, Any]]:
        """The submissions whose sandboxes take most of the caller's quota, or of `owner`'s."""
        return list(self._session.call("listLargestJobs", owner=owner))

    def queues(self) -> list[dict[str, Any]]:
        return list(self._session.call("listQueues"))
