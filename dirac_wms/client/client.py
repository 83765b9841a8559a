"""Everything that a user or an operator can ask of a server."""

from __future__ import annotations

import binascii
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, cast

from dirac_wms.client.credentials import find_endpoint, make_endpoint, read_login
from dirac_wms.client.records import (
    Changes,
    DataRecord,
    FetchedFile,
    Ids,
    JobOutput,
    JobRecord,
    Listener,
    Names,
    Progress,
)
from dirac_wms.client.session import Session
from dirac_wms.core.errors import BadInput, TimedOut
from dirac_wms.core.limits import PAGE_ROWS

# How much longer than it was asked to hold a call the server may stay silent.
_SLACK_SECONDS = 10.0
_LONGEST_HOLD_SECONDS = 60.0


class Client:
    """A connection to one server, for one thread at a time.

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
        self._session.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        path: str | os.PathLike[str],
        *,
        request_id: str = "",
        hold: bool = False,
        args: Sequence[str] = (),
        dialect: str | None = None,
    ) -> JobRecord:
        """Submits a JDL file with its input sandbox. Repeating a `request_id` gives the same job."""
        (job,) = self.submit_many([path], request_id=request_id, hold=hold, args=args, dialect=dialect)
        return job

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
        from dirac_wms.client.submission import submit_files

        return submit_files(self._session, paths, request_id, hold, args, dialect)

    def status(self, ids: Ids = (), *, group: str = "") -> list[JobRecord]:
        return list(self._session.pages("getJobs", _selection(ids, group)))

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
    ) -> list[JobRecord]:
        """Newest first. Subjobs are listed only with `parent`, `status` or `site`."""
        filters = {"parent": parent, "status": status, "site": site, "owner": owner, "group": group}
        if archived:
            filters["archived"] = True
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
        for _ in self.watch(ids, group=group, timeout_seconds=timeout_seconds):
            pass
        return self.status(ids, group=group)

    def watch(
        self, ids: Ids = (), *, group: str = "", timeout_seconds: float | None = None
    ) -> Iterator[Progress]:
        """As `wait`, but it yields at once, when all are final, and in between when they have changed.

        That is at most once in the listener's `refresh_seconds`, and ever more rarely while nothing changes.
        """
        session, selection = self._session, _selection(ids, group)
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        # The first call isn't held, so that there are counts to show and an outage is known to be one.
        hold_seconds, refresh_seconds, last_counts = 0.0, session.listener.refresh_seconds, None

        def ask() -> Any:
            seconds = max(0.0, min(hold_seconds, deadline - time.monotonic()))
            params = {**selection, "timeoutSeconds": seconds, "progressSeconds": refresh_seconds}
            return session.connection.call("waitJobs", params, seconds + _SLACK_SECONDS)

        while True:
            progress = session.repeat(ask, deadline)
            session.listener.counted(progress)
            yield progress
            if progress["final"]:
                return
            if time.monotonic() >= deadline:
                counts = ", ".join(f"{count} {state}" for state, count in progress["counts"].items())
                raise TimedOut(
                    f"timed out after {timeout_seconds:g} seconds, with {counts or 'no subjob yet'}"
                )
            longer = min(2 * hold_seconds, _LONGEST_HOLD_SECONDS) if progress["counts"] == last_counts else 0
            hold_seconds, last_counts = max(longer, refresh_seconds), progress["counts"]

    def output(
        self, ids: Ids = (), folder: str | os.PathLike[str] = ".", *, group: str = "", subjobs: bool = False
    ) -> list[JobOutput]:
        """Writes `folder/JOBID/` for each job that has output, and `folder/PARENT/JOBID/` for a subjob.

        A merged parent's folder gets the merged output and its receipt instead, unless `subjobs` is set.
        Each appears whole or not at all. One that is there with other content is renamed, never deleted.
        """
        from dirac_wms.client.outputs import fetch_outputs

        return fetch_outputs(self._session, {**_selection(ids, group), "subjobs": subjobs}, folder)

    def output_data(
        self, ids: Ids = (), folder: str | os.PathLike[str] = ".", *, group: str = ""
    ) -> list[FetchedFile]:
        """Fetches the catalogue files that these jobs made, each under its whole logical name in `folder`.

        A local file that is there with other content is renamed, never deleted.
        """
        from dirac_wms.client.downloads import get_whole_names

        return get_whole_names(
            self._session, self._session.pages("listJobData", _selection(ids, group)), folder
        )

    def log(self, job: int, stream: Literal["stdout", "stderr"] = "stdout") -> bytes:
        """The last megabyte, while the job runs too. The listener is warned if there was more."""
        log = self._session.call("getJobLog", id=job, stream=stream)
        if not log["complete"]:
            self._session.listener.warned(f"this is only the end of job {job}'s log; its output has it all")
        return binascii.a2b_base64(log["data"])

    def history(self, ids: Ids = (), *, group: str = "") -> list[dict[str, Any]]:
        """Every state change, by job and oldest first."""
        return list(self._session.pages("getJobHistory", _selection(ids, group)))

    def parameters(self, ids: Ids = (), *, group: str = "") -> list[dict[str, Any]]:
        """Where each job's last attempt ran, and what it used."""
        return list(self._session.pages("getJobParameters", _selection(ids, group)))

    def jdl(self, job: int) -> str:
        return cast(str, self._session.call("getJobJDL", id=job))

    def kill(self, ids: Ids = (), *, group: str = "") -> Changes:
        return cast(Changes, self._session.call("killJobs", **_selection(ids, group)))

    def hold(self, ids: Ids = (), *, group: str = "", reason: str = "") -> Changes:
        return cast(Changes, self._session.call("holdJobs", **_selection(ids, group), reason=reason))

    def release(self, ids: Ids = (), *, group: str = "") -> Changes:
        return cast(Changes, self._session.call("releaseJobs", **_selection(ids, group)))

    def reschedule(self, ids: Ids = (), *, group: str = "") -> Changes:
        """Never repeated by itself, since a job that has ended again meanwhile would run once more."""
        return cast(Changes, self._session.call_once("rescheduleJobs", **_selection(ids, group)))

    def modify(self, ids: Ids = (), *, group: str = "", changes: Mapping[str, str]) -> Changes:
        """`changes` maps attribute names to JDL values, as text."""
        selection = _selection(ids, group)
        return cast(Changes, self._session.call("modifyJobs", **selection, changes=dict(changes)))

    def delete(self, ids: Ids = (), *, group: str = "", sandboxes: bool = False) -> Changes:
        """Archives jobs that have ended. With `sandboxes` their input, output and logs are gone for good."""
        return cast(Changes, self._session.call("deleteJobs", **_selection(ids, group), sandboxes=sandboxes))

    def quotas(self, owner: str = "") -> list[dict[str, Any]]:
        """The caller's use of the sandbox store. An operator gets everyone's, or that of `owner`."""
        return list(self._session.call("getQuotas", owner=owner))

    def queues(self) -> list[dict[str, Any]]:
        return list(self._session.call("listQueues"))

    def put_data(
        self,
        paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        name: str,
        *,
        element: str = "",
        overwrite: bool = False,
    ) -> list[DataRecord]:
        """Stores a file or a folder as `name`, or several under their own names if `name` ends in a slash.

        A name that has other content raises Conflict, unless `overwrite` is set.
        """
        from dirac_wms.client.uploads import put

        return put(
            self._session,
            [paths] if isinstance(paths, str | os.PathLike) else paths,
            name,
            element,
            overwrite,
        )

    def get_data(
        self, names: Names, folder: str | os.PathLike[str] = ".", *, overwrite: bool = False
    ) -> list[FetchedFile]:
        """Each file appears verified and whole or not at all, from the first replica that is right.

        A local file with other content raises Conflict before any is fetched, unless `overwrite` is set.
        """
        from dirac_wms.client.downloads import get

        return get(self._session, _several(names), folder, overwrite)

    def list_data(self, names: Names = "/") -> Iterator[DataRecord]:
        """The files with their replicas, a page at a time. A name that matches nothing raises NotFound."""
        from dirac_wms.client.catalogue import find

        return find(self._session, _several(names))

    def remove_data(self, names: Names, *, element: str = "", recursive: bool = False) -> list[str]:
        """Removes files, or just their replicas on `element`, and returns their names."""
        from dirac_wms.client.catalogue import remove

        return remove(self._session, _several(names), element, recursive)

    def replicate_data(
        self, names: Names, element: str, *, wait: bool = True, timeout_seconds: float | None = None
    ) -> list[DataRecord]:
        """With `wait` it returns once every copy is made, or raises the error of one that was given up."""
        from dirac_wms.client.catalogue import replicate

        return replicate(self._session, _several(names), element, wait, timeout_seconds)

    def register_data(self, name: str, element: str, path: str, *, sha256: str = "") -> DataRecord:
        """Enters a file that is on the element already, at a `path` under `GROUP/user/OWNER/`."""
        record = self._session.call("registerData", name=name, element=element, path=path, sha256=sha256)
        return cast(DataRecord, record)

    def storage_elements(self) -> list[dict[str, Any]]:
        """Each with the sites that it is close to, by the server's settings or by one of their CEs'."""
        elements, sites = list(self._session.call("listStorageElements")), self.sites()
        for element in elements:
            close = (s["Site"] for s in sites for ce in s["CEs"] if element["Name"] in ce["StorageElements"])
            element["Sites"] = sorted({*element["Sites"], *close})
        return elements

    def sites(self) -> list[dict[str, Any]]:
        return list(self._session.call("listSites"))

    def pilots(self, *, site: str = "", state: str = "", limit: int = 1000) -> list[dict[str, Any]]:
        """Newest first. It takes an operator's token or an agent's."""
        return list(self._session.call("listPilots", site=site, state=state, limit=limit))

    def set_site_state(
        self,
        site: str,
        state: Literal["Active", "Banned", "Draining"],
        *,
        reason: str = "",
        evict: bool = False,
    ) -> None:
        """`evict` reschedules the jobs that run there, at no cost to their retries."""
        self._session.call("setSiteState", site=site, state=state, reason=reason, evict=evict)

    def whoami(self) -> dict[str, Any]:
        return dict(self._session.call("whoAmI"))

    def create_token(
        self,
        owner: str,
        *,
        role: str = "user",
        group: str = "users",
        sites: Sequence[str] = (),
        lifetime_seconds: int = 0,
    ) -> str:
        """The token can't be read again. With no lifetime it never expires."""
        token = self._session.call_once(
            "createToken",
            owner=owner,
            role=role,
            group=group,
            sites=list(sites),
            lifetimeSeconds=lifetime_seconds,
        )
        return cast(str, token)

    def tokens(self) -> list[dict[str, Any]]:
        return list(self._session.call("listTokens"))

    def revoke_token(self, token_id: int) -> None:
        self._session.call("revokeToken", id=token_id)


def _several(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _selection(ids: Ids, group: str) -> dict[str, object]:
    return {"ids": [ids] if isinstance(ids, int | str) else list(ids), "group": group}
