"""Who may call."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from dirac_wms import __version__
from dirac_wms.api.operations.arguments import Id, Name, Seconds
from dirac_wms.api.table import AGENTS, OPERATORS, USERS, Context, Table
from dirac_wms.core.identity import Role
from dirac_wms.services.tokens import TokenRecord

table = Table()


class Identity(TypedDict):
    owner: str
    group: str
    role: str
    sites: list[str]
    scopes: list[str]
    url: str
    fingerprint: str
    maxSandboxBytes: int
    version: str


@table.add(USERS | AGENTS)
async def who_am_i(c: Context) -> Identity:
    """What the token stands for, and how to reach this server."""
    return {
        "owner": c.caller.owner,
        "group": c.caller.group,
        "role": c.caller.role.value,
        "sites": list(c.caller.sites),
        "scopes": sorted(right.value for right in c.caller.rights),
        "url": c.address.url,
        "fingerprint": c.address.fingerprint,
        "maxSandboxBytes": c.wms.settings.max_sandbox_bytes,
        "version": __version__,
    }


@table.add(USERS | AGENTS)
def create_portal_link(
    c: Context, lifetime_seconds: Annotated[float, Meta(ge=1, le=7 * 24 * 3600)] = 600
) -> str:
    """A link that signs one browser in to the portal, with this token's rights."""
    # A browser sends no fragment, so the code reaches no proxy's log.
    return f"{c.address.url}/sign-in#{c.wms.sessions.make_link(c.caller, lifetime_seconds)}"


@table.add(OPERATORS)
def create_token(
    c: Context,
    owner: Name,
    role: Literal["user", "agent", "operator"] = "user",
    group: Name = "users",
    sites: tuple[Name, ...] = (),
    lifetime_seconds: Seconds = 0,
) -> str:
    """Makes a token. It can't be read again."""
    return c.wms.tokens.create(owner, Role(role), group, sites, lifetime_seconds)


@table.add(OPERATORS)
def list_tokens(c: Context) -> list[TokenRecord]:
    """Every token's owner, role and dates."""
    return c.wms.tokens.records()


@table.add(OPERATORS)
def revoke_token(c: Context, id: Id) -> bool:
    """Ends a token, and the access of the pilots that were made with it."""
    c.wms.tokens.revoke(id)
    return True
