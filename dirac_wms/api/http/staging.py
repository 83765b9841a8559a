"""Answers pilots' staging calls. The job's owner is charged for long ones, and for each transfer."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from dirac_wms.api.http.threads import on_storage
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.staging.transfers import Claim
from dirac_wms.services.wms import Wms
from dirac_wms.wire.staging import Check, FileToken, InputPage, NewFile, Place, Upload

T = TypeVar("T")

MANY_FILES = 100
# About what the request for one file costs. It is spread over several threads, and so isn't measured.
_TRANSFER_SECONDS = 0.002
# Well within the silence that a pilot, or a proxy, puts up with.
_CHECK_WAIT_SECONDS = 20.0
_UNCLAIMED_SECONDS = 300.0


class TransferTurns:
    def __init__(self, wms: Wms) -> None:
        self._wms = wms
        self._owners: Cache[Claim, str] = Cache(20_000)

    async def wait(self, claim: Claim, cost_seconds: float = _TRANSFER_SECONDS) -> None:
        """Before a file passes through the server for this attempt."""
        if not (owner := self._owners.get(claim)):
            owner = self._owners.put(claim, (await asyncio.to_thread(self._wms.db.read, claim.verify)).owner)
        self._wms.pacer.charge(owner, cost_seconds)
        if delay := self._wms.pacer.delay(owner):
            await asyncio.sleep(delay)


class UploadChecks:
    """Reading a large file back outlasts a request, so a check goes on while the pilot asks again."""

    def __init__(self, wms: Wms) -> None:
        self._wms = wms
        self._begun: dict[tuple[str, str], asyncio.Future[Check]] = {}

    async def answer(self, claim: Claim, text: str, upload: Upload) -> Check:
        stage_out, key = self._wms.stage_out, (text, upload["id"])
        ticket = await asyncio.to_thread(stage_out.redeem, claim, text)
        if not (check := self._begun.get(key)):
            check = self._begun[key] = on_storage(stage_out.check, ticket, upload["adler32"], upload["md5"])
            later = asyncio.get_running_loop().call_later
            check.add_done_callback(lambda _: later(_UNCLAIMED_SECONDS, self._begun.pop, key, None))
        await asyncio.wait([check], timeout=_CHECK_WAIT_SECONDS)
        if not check.done():
            return {"pending": True}
        self._begun.pop(key, None)
        return check.result()


async def file_token(wms: Wms, claim: Claim, text: str, known_authorities: str) -> FileToken:
    given = await on_storage(wms.stage_in.file_token, claim, text)
    if given and hashlib.sha256(given["authorities"].encode()).hexdigest() == known_authorities:
        del given["authorities"]
    return given


async def inputs(wms: Wms, claim: Claim, after: int) -> InputPage:
    return await _paced(wms, claim, lambda: wms.stage_in.page(claim, after), lambda page: len(page["items"]))


async def outputs(wms: Wms, claim: Claim, files: Sequence[NewFile]) -> list[list[Place]]:
    return await _paced(wms, claim, lambda: wms.stage_out.places(claim, files), len)


async def _paced(wms: Wms, claim: Claim, work: Callable[[], T], count_files: Callable[[T], int]) -> T:
    """Delays the reply to an owner who is over their share, and not the thread, which all pilots share."""

    def charged() -> tuple[T, float]:
        started, answer = time.thread_time(), work()
        if count_files(answer) < MANY_FILES:
            return answer, 0
        owner = wms.db.read(claim.verify).owner
        wms.pacer.charge(owner, time.thread_time() - started)
        return answer, wms.pacer.delay(owner)

    answer, delay = await asyncio.to_thread(charged)
    if delay:
        await asyncio.sleep(delay)
    return answer
