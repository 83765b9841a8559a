"""The token that an agent works with, and that its pilots depend on."""

import json
from collections.abc import Sequence
from typing import TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import Conflict
from dirac_wms.core.identity import Caller, Role, check_name
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import pilots, tokens
from dirac_wms.services.auth import audit
from dirac_wms.services.auth.tokens import Tokens, check_secret, insert_token, token_hash
from dirac_wms.services.jobdb import access
from dirac_wms.services.jobdb.ledger import Ledger
from dirac_wms.services.matching.resources import PilotState
from dirac_wms.services.pilots.service import LOCK_PILOTS, UPDATE_PILOTS

_PILOT_IDS = sa.select(pilots.c.id).where(pilots.c.sha256.in_(KEYS))
_UNREVOKED = sa.select(tokens).where(tokens.c.revoked_at.is_(None))
_OF_AGENT = _UNREVOKED.where(tokens.c.agent_key == sa.bindparam("key"))
_AMONG = _UNREVOKED.where(tokens.c.id.in_(KEYS))
_WITH_HASH = sa.select(tokens.c.id).where(tokens.c.sha256 == sa.bindparam("hash"))


class AgentStart(TypedDict):
    exchanged: bool  # the agent is to use its `secret` from now on
    person: str  # whose own login started it, or empty
    privatePaths: list[str]  # the server's own files, which no confined payload may see


def start_agent_with(
    service: Tokens,
    caller: Caller,
    site: str,
    key: str,
    secret: str,
    pilot_ids: Sequence[int],
    pilot_tokens: Sequence[str],
) -> AgentStart:
    """`key` names one agent through all its starts, and it has at most one derived token. Safe to repeat.

    Only the pilots that it names change tokens, so those that a thief has made end with the stolen one.
    """
    caller.require_site(check_name("the site", site))
    check_secret(secret)

    def start(ledger: Ledger) -> list[str]:
        tx = ledger.tx
        by_token = tx.rows_in(_PILOT_IDS, [token_hash(token) for token in pilot_tokens])
        named = tx.rows_in(LOCK_PILOTS, sorted({*pilot_ids, *(row.id for row in by_token)}))
        ledger.exclude_others()
        access.require_access(tx, caller)
        earlier = [row.id for row in tx.rows(_OF_AGENT, key=key) if json.loads(row.sites) == [site]]
        token_id = (
            _derive(ledger, caller, site, key, secret, earlier) if caller.is_operator else caller.token_id
        )
        # A pilot that has been cut off stays so, as its own token may have been stolen too.
        others = {row.id for row in tx.rows_in(_AMONG, list({row.token_id for row in named}))} - {token_id}
        taken = [
            r.id for r in named if r.site == site and r.token_id in others and r.state != PilotState.ENDED
        ]
        if tx.change_in(UPDATE_PILOTS, taken, token_id=token_id):
            audit.enter(tx, caller, "takeOverPilots", {"site": site, "pilots": len(taken)}, "done")
        return [row.sha256 for row in access.revoke(tx, [n for n in earlier if n != token_id], tx.now)]

    service.change_access(start)
    return {"exchanged": caller.is_operator, "person": caller.person, "privatePaths": service.private_paths()}


def _derive(ledger: Ledger, caller: Caller, site: str, key: str, secret: str, earlier: list[int]) -> int:
    tx, sha256 = ledger.tx, token_hash(secret)
    if (known := tx.scalar(_WITH_HASH, hash=sha256)) and known not in earlier:
        raise Conflict("that secret has been used before")
    token_id = (
        earlier[0] if earlier else insert_token(tx, secret, caller.owner, Role.AGENT, caller.group, [site])
    )
    before, parent = (tx.row(access.TOKEN_BY_ID, token=each) for each in (token_id, caller.token_id))
    if (before.parent_id, before.sha256) != (parent.id, sha256):
        inherited = {name: getattr(parent, name) for name in ("owner", "owner_group", "expires_at")}
        update = tokens.update().where(tokens.c.id == token_id)
        tx.execute(update, sha256=sha256, parent_id=parent.id, agent_key=key, **inherited)
        audit.enter(tx, caller, "exchangeToken", {"site": site, "id": token_id}, "done")
        ledger.notification.tokens = bool(earlier)
    return token_id
