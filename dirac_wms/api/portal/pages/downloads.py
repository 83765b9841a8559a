"""A job's files. Each is an attachment, since a page must never be what a job wrote."""

import posixpath
from typing import cast

import msgspec

from dirac_wms.api.http.job_files import counted, job_file
from dirac_wms.api.http.request import Response
from dirac_wms.api.http.threads import on_storage
from dirac_wms.api.portal.logs import STREAMS, log_tail
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.errors import NotFound
from dirac_wms.core.states import FINAL
from dirac_wms.services.sandboxes.fetches import Fetch

pages = Pages()


@pages.get("/jobs/{id}/output.tar.gz", needs="getJobOutputs")
async def output(visit: Visit, job_id: int) -> Response:
    subjobs = bool(visit.query.get("subjobs"))
    # A refusal has to come before the first byte.
    first = await visit.call("getJobOutputs", ids=[job_id], subjobs=subjobs)
    if not first.next and not any(record["Files"] for record in first.items):
        raise NotFound(f"job {job_id} has no output yet")
    bundle = visit.context.wms.output_archive(visit.context.caller)
    stream = counted(
        visit.context.wms,
        visit.context.caller,
        bundle.output(job_id, subjobs),
        lambda: cast(list[Fetch], bundle.sent),
    )
    return visit.download(f"job-{job_id}{'-subjobs' * subjobs}.tar.gz", stream)


@pages.get("/jobs/{id}/output", needs="getJobOutputs")
async def output_file(visit: Visit, job_id: int) -> Response:
    name, bundle = (
        "".join(visit.query.all("name")[-1:]),
        visit.context.wms.output_archive(visit.context.caller),
    )
    records = (await visit.call("getJobOutputs", ids=[job_id])).items
    for record in (record for record in records if record["JobID"] == job_id):
        listing = await on_storage(bundle.listing, record)
        if name in listing.sizes:
            is_all = listing.is_whole and len(listing.sizes) == 1
            fetched = [Fetch(JobID=job_id, Attempt=record["Attempt"], Kinds=["output"])] * is_all
            stream = counted(
                visit.context.wms, visit.context.caller, bundle.member(record, name), fetched.copy
            )
            return visit.download(posixpath.basename(name), stream, listing.sizes[name])
    raise NotFound(f"job {job_id} lists no output called {name[:200]!r}")


@pages.get("/jobs/{id}/receipt.json", needs="getJobReceipt")
async def receipt(visit: Visit, job_id: int) -> Response:
    await visit.call("getJobReceipt", id=job_id)
    return visit.download(
        f"job-{job_id}-receipt.json", visit.context.wms.output_archive(visit.context.caller).receipt(job_id)
    )


@pages.get("/jobs/{id}/job.jdl", needs="getJobJDL")
async def jdl(visit: Visit, job_id: int) -> Response:
    return visit.download(f"job-{job_id}.jdl", (await visit.call("getJobJDL", id=job_id)).encode())


@pages.get("/jobs/{id}/logs/{stream}", needs="getJobFile")
async def log(visit: Visit, job_id: int, stream: str) -> Response:
    if stream not in STREAMS:
        raise NotFound(f"a job's logs are {' and '.join(STREAMS)}")
    name = f"job-{job_id}-{stream}.txt"
    attempt = visit.query.number("attempt")
    if attempt or (await visit.call("getJobStatus", id=job_id))["Status"] not in FINAL:
        end = await visit.call("getJobLog", id=job_id, stream=stream, attempt=attempt)
        return visit.download(name, end["data"])
    whole = await job_file(visit.context.wms, visit.context.caller, job_id, stream)
    return visit.download(name, whole.stream or b"", whole.size)


@pages.get("/jobs/{id}/logs/{stream}/next", needs="getJobLogPiece")
async def log_piece(visit: Visit, job_id: int, stream: str) -> Response:
    """For the page's script."""
    place = {name: visit.query.number(name) for name in ("attempt", "offset")}
    return Response(
        msgspec.json.encode(await visit.call("getJobLogPiece", id=job_id, stream=stream, **place))
    )


@pages.get("/jobs/{id}/logs/{stream}/tail", needs="getJobLog")
async def log_end(visit: Visit, job_id: int, stream: str) -> Response:
    """Likewise, for a log that is too long to be followed from its start."""
    ended = (await visit.call("getJobStatus", id=job_id))["Status"] in FINAL
    return Response(
        msgspec.json.encode({"text": (await log_tail(visit, job_id, stream)).text, "ended": ended})
    )


@pages.get("/data", needs="getData")
async def data(visit: Visit) -> Response:
    name = visit.query.get("name")
    stream = await on_storage(visit.context.wms.catalogue.read, visit.context.caller, name)
    return visit.download(posixpath.basename(name), stream)
