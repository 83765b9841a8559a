"""Answers pilots' staging calls. The job's owner is charged for long ones, and for each transfer."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from dirac_wms.services.common.cache import Cache
from dirac_wms.services.staging.transfers import Claim
from dirac_wms.services.wms import Wms
from dirac_wms.wire.staging import InputPage, NewFile, Place

T = TypeVar("T")

MANY_FILES = 100
# About what the request for one file costs. It is spread over several threads, and so isn't measured.
_TRANSFER_SECONDS = 0.002


class TransferTurns:
    def __init__(self, wms: Wms) -> None:
        self._wms = wms
        self._owners: Cache[Claim, str] = Cache(20_000)

    async def wait(self, claim: Claim) -> None:
        """Before a file passes through the server for this attempt."""
        if not (owner := self._owners.get(claim)):
            owner = self._owners.put(claim, (await asyncio.to_thread(self._wms.db.read, claim.verify)).owner)
        self._wms.pacer.charge(owner, _TRANSFER_SECONDS)
        if delay := self._wms.pacer.delay(owner):
            await asyncio.sleep(delay)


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
