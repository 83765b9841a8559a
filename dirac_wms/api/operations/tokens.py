"""The operations that create, list and revoke tokens."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from dirac_wms import __version__
from dirac_wms.api.operations.arguments import Id, Name, Seconds
from dirac_wms.api.operations.table import AGENTS, OPERATORS, USERS, Context, Effect, Table
from dirac_wms.core.identity import Role
from dirac_wms.services.auth.near_names import membership_warnings
from dirac_wms.services.auth.tokens import TokenRecord
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.pilots.agent_tokens import AgentStart, start_agent_with

table = Table()


class Identity(TypedDict):
    owner: str
    group: str
    role: str
    sites: list[str]
    scopes: list[str]
    person: str
    tokenId: int | None
    expires: str | None
    url: str
    fingerprint: str
    maxSandboxBytes: int
    version: str


class Renewal(TypedDict):
    TokenID: int
    Expires: str | None


@table.add(USERS | AGENTS, Effect.GREETS)
async def who_am_i(c: Context) -> Identity:
    """What the token stands for, and how to reach this server."""
    return {
        "owner": c.caller.owner,
        "group": c.caller.group,
        "role": c.caller.role.value,
        "sites": list(c.caller.sites),
        "scopes": sorted(right.value for right in c.caller.rights),
        "person": c.caller.person,
        "tokenId": c.caller.token_id or None,
        "expires": iso_time(c.caller.expires_at) if c.caller.expires_at else None,
        "url": c.address.url,
        "fingerprint": c.address.fingerprint,
        "maxSandboxBytes": c.wms.settings.max_sandbox_bytes,
        "version": __version__,
    }


@table.add(USERS | AGENTS, Effect.GREETS)
def create_portal_link(
    c: Context, lifetime_seconds: Annotated[float, Meta(ge=1, le=7 * 24 * 3600)] = 600
) -> str:
    """A link that signs one browser in to the portal, with this token's rights."""
    # A browser sends no fragment, so the code reaches no proxy's log.
    return f"{c.address.url}/sign-in#{c.wms.sessions.make_link(c.caller, lifetime_seconds)}"


@table.add(OPERATORS, Effect.CHANGES)
def create_token(
    c: Context,
    owner: Name,
    role: Literal["user", "agent", "operator"] = "user",
    group: Name = "users",
    sites: tuple[Name, ...] = (),
    lifetime_seconds: Seconds = 0,
) -> str:
    """Makes a token. It can't be read again."""
    if role == "agent":
        c.check_spelling(sites=sites)
    else:
        c.warnings.extend(membership_warnings(c.wms.db, c.caller, owner, group))
    return c.wms.tokens.create(owner, Role(role), group, sites, lifetime_seconds)


@table.add(OPERATORS, Effect.READS)
def list_tokens(c: Context) -> list[TokenRecord]:
    """Every token's owner, role and dates."""
    return c.wms.tokens.records()


@table.add(OPERATORS, Effect.CHANGES)
def revoke_token(c: Context, id: Id) -> bool:
    """Ends a token, with its pilots, its sessions, what it delegated and the tokens that came from it."""
    c.wms.tokens.revoke(id)
    return True


@table.add(OPERATORS, Effect.CHANGES)
def renew_token(c: Context, id: Id, lifetime_seconds: Seconds) -> Renewal:
    """Has a token expire that long from now or, with 0, never. Its secret stays."""
    return {"TokenID": id, "Expires": c.wms.tokens.renew(id, lifetime_seconds)}


@table.add(USERS | AGENTS, Effect.CHANGES)
def rotate_token(
    c: Context,
    token_id: Id = 0,
    overlap_seconds: Annotated[float, Meta(ge=0, le=7 * 24 * 3600)] = 600,
    secret: Name = "",
) -> str:
    """Gives a token, by default the caller's, a new secret. The old one works until the overlap ends."""
    return c.wms.tokens.rotate(c.caller, token_id, overlap_seconds, secret)


@table.add(AGENTS, Effect.SERVES)
def start_agent(
    c: Context,
    site: Name,
    key: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$", max_length=32)],
    secret: Name,
    pilots: tuple[Id, ...] = (),
    pilot_tokens: tuple[Name, ...] = (),
) -> AgentStart:
    """Gives an operator's agent a token for just its site, and puts the agent's pilots under its token."""
    return start_agent_with(c.wms.tokens, c.caller, site, key, secret, pilots, pilot_tokens)
