"""Answers pilots' staging calls. One about many files is charged to the job's owner."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from dirac_wms.services.transfers import Claim
from dirac_wms.services.wms import Wms
from dirac_wms.wire.staging import InputPage, NewFile, Place

T = TypeVar("T")

MANY_FILES = 100


async def inputs(wms: Wms, claim: Claim, after: int) -> InputPage:
    return await _paced(wms, claim, lambda: wms.stage_in.page(claim, after), lambda page: len(page["items"]))


async def outputs(wms: Wms, claim: Claim, files: Sequence[NewFile]) -> list[list[Place]]:
    return await _paced(wms, claim, lambda: wms.stage_out.places(claim, files), len)


async def _paced(wms: Wms, claim: Claim, work: Callable[[], T], count_files: Callable[[T], int]) -> T:
    """The reply is what waits for the owner's turn, since all pilots share the threads."""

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
