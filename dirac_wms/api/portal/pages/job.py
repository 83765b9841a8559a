"""A job's page, and a parent's."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from dirac_wms.api.http.request import Response
from dirac_wms.api.http.threads import on_storage
from dirac_wms.api.portal.actions import offer, outcome
from dirac_wms.api.portal.cookies import Message
from dirac_wms.api.portal.logs import STREAMS, log_tail
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Fields, Visit
from dirac_wms.api.portal.timeline import timeline
from dirac_wms.core.errors import BadInput, Conflict, NotFound
from dirac_wms.core.records import JobRecord
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.services.sandboxes.output_archive import Listing

pages = Pages()

_JDL_CHARACTERS = 20_000
_SUBJOBS_SHOWN = 8
# The output may lie on a storage element that hangs.
_LISTING_SECONDS = 5
_UNSTARTED = {State.READY, State.WAITING, State.RESCHEDULED, State.HELD}
# The attributes that have a field of their own, each with an example.
CHANGEABLE = {
    "Memory": "4GB",
    "WallTime": "2 hours",
    "NumberOfProcessors": "4",
    "Priority": "0 to 10",
    "Site": "",
    "BannedSites": "",
}


@pages.get("/jobs/{id}", needs="getJobStatus")
async def show(visit: Visit, job_id: int, error: str = "") -> Response:
    job: JobRecord = await visit.call("getJobStatus", id=job_id)
    is_parent = "Subjobs" in job
    waits = _UNSTARTED & {job["Status"], *job.get("Subjobs", ())} and job["Status"] not in FINAL
    history = await visit.call("getJobHistory", ids=[job_id], subjobs=False)
    # The script leaves the JDL alone.
    jdl = "" if visit.is_refresh else await visit.call("getJobJDL", id=job_id)
    return await visit.page(
        "parent.html" if is_parent else "job.html",
        400 if error else 200,
        job=job,
        is_final=job["Status"] in FINAL,
        offer=offer(visit, job),
        steps=timeline(history.items),
        why=await visit.call("getWhy", id=job_id) if waits else None,
        jdl=jdl[:_JDL_CHARACTERS],
        is_jdl_cut=len(jdl) > _JDL_CHARACTERS,
        changeable=CHANGEABLE,
        error=error,
        **await (_of_parent(visit, job) if is_parent else _of_job(visit, job)),
    )


async def _of_job(visit: Visit, job: JobRecord) -> dict[str, Any]:
    job_id = job["JobID"]
    values: dict[str, Any] = {
        "attempts": await visit.call("getJobAttempts", id=job_id),
        "output": None,
        "task": None,
        "logs": {},
        "gone": "",
        "receipt": None,
    }
    if job.get("IsMerge") and job["Status"] == State.OUTPUTREADY:
        with suppress(Conflict):  # only the final merge of a value or a node has one of its own
            values["receipt"] = await visit.call("getJobReceipt", id=job_id)
    if "ParentID" in job:
        values["task"] = await asyncio.to_thread(visit.context.wms.outputs.task, visit.context.caller, job_id)
    # A running job's logs have to come from its pilot, which the page doesn't wait for unless it is asked to.
    wants_logs = not visit.is_refresh and (job["Status"] not in LEASED or visit.query.get("logs"))
    try:
        if job["Status"] in FINAL:
            values["output"] = await _output(visit, job_id)
        if wants_logs:
            tails = await asyncio.gather(*(log_tail(visit, job_id, stream) for stream in STREAMS))
            values["logs"] = dict(zip(STREAMS, tails, strict=True))
    except NotFound as error:
        values["gone"] = error.message
    return values | {"data": await _data(visit, job_id) if job["Status"] == State.OUTPUTREADY else []}


async def _of_parent(visit: Visit, job: JobRecord) -> dict[str, Any]:
    job_id = job["JobID"]
    status = State.RUNNING.value if job["Subjobs"].get(State.RUNNING) else ""
    subjobs = await visit.call("listJobs", parent=job_id, status=status, limit=_SUBJOBS_SHOWN)
    values: dict[str, Any] = {"subjobs": subjobs, "receipt": None, "data": [], "output": None}
    # The last subjob is the final merge, if there is one.
    if subjobs and subjobs[0].get("IsMerge") and subjobs[0]["Status"] == State.OUTPUTREADY:
        try:
            values["receipt"] = await visit.call("getJobReceipt", id=job_id)
        except Conflict:
            return values  # it is being redone
        values["data"] = await _data(visit, subjobs[0]["JobID"])
        with suppress(NotFound):  # it is no longer kept
            values["output"] = await _output(visit, subjobs[0]["JobID"])
    return values


async def _output(visit: Visit, job_id: int) -> Listing | None:
    """None if there is nothing to download, not even a log."""
    record = (await visit.call("getJobOutputs", ids=[job_id])).items[0]
    bundle = visit.context.wms.output_archive(visit.context.caller)
    try:
        async with asyncio.timeout(_LISTING_SECONDS):
            return await on_storage(bundle.listing, record) if record["Files"] else None
    except TimeoutError:
        return Listing({}, False)


async def _data(visit: Visit, job_id: int) -> Any:
    return (await visit.call("listJobData", ids=[job_id])).items


@pages.get("/jobs/{id}/receipt", needs="getJobReceipt")
async def receipt(visit: Visit, job_id: int) -> Response:
    page = await visit.call("getJobReceipt", id=job_id, after=visit.query.number("after"))
    return await visit.page("receipt.html", job_id=job_id, receipt=page)


@pages.post("/jobs/{id}/modify", needs="modifyJobs")
async def modify(visit: Visit, job_id: int) -> Response:
    try:
        changes = await visit.call("modifyJobs", ids=[job_id], changes=_changes(visit.form))
    except BadInput as error:
        # A field has no line and column worth naming, where the message names its attribute.
        return await show(visit, job_id, re.sub(r"^the new value:1:1: (?=\w+: )", "", error.message))
    message = outcome("modified", changes)
    if visit.form.get("again") and changes["changed"]:
        again = outcome("rescheduled", await visit.call("rescheduleJobs", ids=[job_id]))
        message = Message(f"{message.text} {again.text}", again.tone)
    return visit.redirect(f"/jobs/{job_id}", *message)


def _changes(form: Fields) -> dict[str, str]:
    changes = {name: form.get(name) for name in CHANGEABLE if form.get(name)}
    for line in filter(str.strip, form.get("others").split("\n")):
        name, equals, value = line.partition("=")
        if not equals:
            raise BadInput(f"write NAME = VALUE, not {line.strip()[:100]!r}")
        changes[name.strip()] = value.strip().removesuffix(";")
    return changes
