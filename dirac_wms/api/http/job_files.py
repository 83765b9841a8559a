"""Sends a job's files, and notes them as fetched once the last byte has left."""

from collections.abc import Callable, Generator, Sequence

from dirac_wms.api.http.request import Response
from dirac_wms.api.http.threads import on_storage
from dirac_wms.core.identity import Caller
from dirac_wms.services.sandboxes.fetches import Fetch
from dirac_wms.services.wms import Wms


async def job_file(
    wms: Wms, caller: Caller, job_id: int, kind: str, attempt: int = 0, counts: bool = True
) -> Response:
    file, size, number = await on_storage(wms.outputs.open_attempt, caller, job_id, kind, attempt)
    response = Response.of_file(file, size)
    if counts and response.stream:
        fetch = Fetch(JobID=job_id, Attempt=number, Kinds=[kind])
        response.stream = counted(wms, caller, response.stream, lambda: [fetch])
    return response


def counted(
    wms: Wms, caller: Caller, stream: Generator[bytes, None, None], sent: Callable[[], Sequence[Fetch]]
) -> Generator[bytes, None, None]:
    """A download that breaks off never asks for what follows its last chunk."""
    yield from stream
    wms.job_monitor.fetches.note_sent(caller, sent())
