"""Ends the held calls of a token that has lost its access."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import TypeVar

from dirac_wms.core.errors import NotAuthenticated, Unavailable
from dirac_wms.services.auth.tokens import Tokens
from dirac_wms.services.common.notifications import Notification

log = logging.getLogger(__name__)

T = TypeVar("T")


class Revocations:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._held: dict[asyncio.Timeout, str] = {}
        self._reasons: dict[asyncio.Timeout, NotAuthenticated] = {}
        self._checks: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def guard(self, token: str, call: Awaitable[T]) -> T:
        """For a call that is safe to break off."""
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._held[limit] = token
                return await call
        except TimeoutError:
            if limit.expired():
                raise self._reasons[limit] from None
            raise
        finally:
            self._held.pop(limit, None)
            self._reasons.pop(limit, None)

    def hear(self, notification: Notification) -> None:
        if notification.tokens and self._held:
            task = asyncio.get_running_loop().create_task(self._check())
            self._checks.add(task)
            task.add_done_callback(self._checks.discard)

    async def _check(self) -> None:
        try:
            refused = await asyncio.to_thread(self._tokens.refusals, set(self._held.values()))
        except Unavailable as error:
            log.warning("held calls with a revoked token may run to their end: %s", error)
            return
        for limit, token in self._held.items():
            if token in refused and not limit.expired():
                self._reasons[limit] = refused[token]
                limit.reschedule(0)
