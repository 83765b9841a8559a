"""Finds out who calls, and keeps a record of what operators and agents change."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from dirac_wms.api.http.admission import Admission, Overloaded
from dirac_wms.api.http.request import Exchange
from dirac_wms.core.errors import NotAuthenticated
from dirac_wms.core.identity import Caller, Role
from dirac_wms.services.auth.audit import Audit
from dirac_wms.services.auth.tokens import PILOT_PREFIX, Tokens
from dirac_wms.wire.transport import WARNING_HEADER

T = TypeVar("T")

_ISSUER_SECONDS = 11
# The loop holds its tasks only weakly.
_ACTIONS: set[asyncio.Task[Any]] = set()


async def admit(tokens: Tokens, admission: Admission, exchange: Exchange) -> Caller:
    """Raises Overloaded if there is no room for this caller's request."""
    token = token_of(exchange)
    caller = tokens.remembered(token)
    if not caller:
        ticket = admission.admit_stranger(exchange.address, exchange.early_bytes)
        if is_pilot := token.startswith(PILOT_PREFIX):
            tokens.delays.begin(ticket)
        try:
            caller = await look_up(tokens, token)
        finally:
            ticket.give_back()
            if is_pilot:
                tokens.delays.end(ticket)
    try:
        exchange.let_in(admission.admit(caller))
    except Overloaded:
        if caller.pilot_id:
            tokens.delays.miss(caller.pilot_id)
        raise
    if not caller.pilot_id:
        exchange.check_access = partial(_check_again, tokens, token, caller.owner)
    if caller.warning:
        exchange.setHeader(WARNING_HEADER, caller.warning)
    return caller


async def _check_again(tokens: Tokens, token: str, owner: str) -> None:
    if not tokens.remembered(token):
        await asyncio.to_thread(tokens.confirm, token, owner)


async def look_up(tokens: Tokens, token: str) -> Caller:
    if fetch := tokens.prepare(token):
        # Here, and not in a thread, so that an issuer that hangs holds up only its own users.
        await asyncio.wait([asyncio.wrap_future(fetch)], timeout=_ISSUER_SECONDS)
    return await asyncio.to_thread(tokens.authenticate, token)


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


def token_of(exchange: Exchange) -> str:
    scheme, _, value = exchange.header("Authorization").partition(" ")
    if scheme.lower() == "bearer" and value.strip():
        return value.strip()
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except ValueError:
            pass
    raise NotAuthenticated("a token is needed: send it as `Authorization: Bearer TOKEN`")
