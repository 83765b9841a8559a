"""The operations that add, suspend and remove users."""

from typing import Literal, TypedDict

from dirac_wms.api.operations.arguments import Name, Seconds
from dirac_wms.api.operations.table import OPERATORS, Context, Effect, Table
from dirac_wms.core.identity import Role
from dirac_wms.services.auth.near_names import membership_warnings
from dirac_wms.services.jobdb.access import UserState
from dirac_wms.services.users.handover import Handed
from dirac_wms.services.users.service import UserRecord
from dirac_wms.wire.endpoint import Endpoint

table = Table()


class NewUser(TypedDict):
    Token: str
    Login: str


@table.add(OPERATORS, Effect.READS)
def list_users(c: Context) -> list[UserRecord]:
    """Everyone who has a token, a job or a file, or has signed on."""
    return c.wms.users.records()


@table.add(OPERATORS, Effect.CHANGES)
def add_user(
    c: Context,
    user: Name,
    group: Name = "users",
    role: Literal["user", "operator"] = "user",
    lifetime_seconds: Seconds = 0,
    returning: bool = False,
) -> NewUser:
    """Makes a user with a first token. `returning` gives a removed user their jobs and files back."""
    c.warnings.extend(membership_warnings(c.wms.db, c.caller, user, group))
    token = c.wms.users.add(user, Role(role), group, lifetime_seconds, returning)
    return {"Token": token, "Login": Endpoint(c.address.url, token, c.address.fingerprint).login_string()}


@table.add(OPERATORS, Effect.CHANGES)
def suspend_user(c: Context, user: Name, reason: Name = "") -> bool:
    """Stops a user's access, and has all their jobs wait."""
    c.wms.users.set_state(c.caller, user, UserState.SUSPENDED, reason)
    return True


@table.add(OPERATORS, Effect.CHANGES)
def resume_user(c: Context, user: Name) -> bool:
    """Ends a suspension."""
    c.wms.users.set_state(c.caller, user, UserState.ACTIVE)
    return True


@table.add(OPERATORS, Effect.CHANGES)
def remove_user(c: Context, user: Name, reason: Name = "") -> bool:
    """Kills a user's jobs, and ends their tokens, uploads and credentials. Their files and results stay."""
    c.wms.users.set_state(c.caller, user, UserState.REMOVED, reason)
    return True


@table.add(OPERATORS, Effect.CHANGES)
def set_user_group(c: Context, user: Name, group: Name) -> bool:
    """Moves all of a user's tokens to a group. Their jobs and files stay in the one that they have."""
    c.warnings.extend(membership_warnings(c.wms.db, c.caller, user, group))
    c.wms.users.set_group(user, group)
    return True


@table.add(OPERATORS, Effect.CHANGES)
def hand_over_files(c: Context, user: Name, heir: Name) -> Handed:
    """Gives a user's catalogue files, and their ended jobs with the output, to another user."""
    return c.wms.handover.run(c.caller, user, heir)
