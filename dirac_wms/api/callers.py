"""Finds out who calls, and keeps a record of what operators and agents change."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from dirac_wms.api.threads import on_tokens
from dirac_wms.core.identity import Caller, Role
from dirac_wms.services.audit import Audit
from dirac_wms.services.tokens import Tokens

T = TypeVar("T")

_ISSUER_SECONDS = 11
# The loop holds its tasks only weakly.
_ACTIONS: set[asyncio.Task[Any]] = set()


async def identify(tokens: Tokens, token: str) -> Caller:
    if caller := tokens.remembered(token):
        return caller
    if fetch := tokens.prepare(token):
        # Here, and not in a thread, so that an issuer that hangs holds up only its own users.
        await asyncio.wait([asyncio.wrap_future(fetch)], timeout=_ISSUER_SECONDS)
    return await on_tokens(tokens.authenticate, token)


async def audited(
    audit: Audit, caller: Caller, action: str, arguments: object, act: Callable[[], Awaitable[T]]
) -> T:
    """An operator's or an agent's `act` starts only once its entry is on disk."""
    if caller.role not in (Role.OPERATOR, Role.AGENT):
        return await act()

    async def record() -> T:
        entry_id = await asyncio.to_thread(audit.begin, caller, action, arguments)
        try:
            result = await act()
        except Exception as error:
            await asyncio.to_thread(audit.end, entry_id, error)
            raise
        await asyncio.to_thread(audit.end, entry_id, result)
        return result

    # A client that hangs up doesn't stop the action's thread, so it mustn't stop the record either.
    task = asyncio.create_task(record())
    _ACTIONS.add(task)
    task.add_done_callback(_ACTIONS.discard)
    return await asyncio.shield(task)
