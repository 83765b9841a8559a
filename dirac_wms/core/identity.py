"""Who is calling, and what they may reach."""

from dataclasses import dataclass, field
from enum import StrEnum

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.core.limits import NAME_CHARACTERS


class Role(StrEnum):
    USER = "user"
    AGENT = "agent"
    OPERATOR = "operator"
    PILOT = "pilot"


class Right(StrEnum):
    """What an issuer's token can be narrowed to. The values are the WLCG profile's scopes."""

    READ = "compute.read"
    CREATE = "compute.create"
    MODIFY = "compute.modify"
    CANCEL = "compute.cancel"


ALL_RIGHTS = frozenset(Right)


@dataclass(frozen=True, slots=True)
class Caller:
    role: Role
    owner: str
    group: str = ""
    sites: tuple[str, ...] = ()
    token_id: int = 0
    pilot_id: int = 0
    rights: frozenset[Right] = ALL_RIGHTS
    # Of the token, for what is made from it and must not outlive it.
    expires_at: float | None = field(default=None, compare=False)
    # An agent's token that came from an operator's, and has that one's owner.
    is_derived: bool = False
    # A secret that has been rotated away, and is in its overlap.
    is_former: bool = field(default=False, compare=False)
    warning: str = field(default="", compare=False)  # that the token ends soon

    @property
    def person(self) -> str:
        """Whose own login this is or came from. Empty for a pilot, and for a site's own token."""
        return self.owner if self.is_derived or self.role in (Role.USER, Role.OPERATOR) else ""

    @property
    def is_operator(self) -> bool:
        return self.role is Role.OPERATOR

    def require_role(self, roles: frozenset[Role], action: str) -> None:
        if self.role not in roles:
            wanted = " or ".join(sorted(roles))
            raise NotPermitted(f"{action} needs a token with the role {wanted}, and this one has {self.role}")

    def require_right(self, right: Right, action: str) -> None:
        if right not in self.rights:
            held = ", ".join(sorted(self.rights))
            raise NotPermitted(f"{action} needs the scope {right}, and this token gives only {held}")

    def require_owner(self, owner: str, job_id: int) -> None:
        if owner != self.owner and not self.is_operator:
            raise NotPermitted(f"job {job_id} belongs to another user")

    def require_site(self, site: str) -> None:
        if site not in self.sites and not self.is_operator:
            raise NotPermitted(f"this token is for {', '.join(self.sites)}, not for the site {site}")


def check_name(what: str, name: str) -> str:
    """Owners, groups, sites and CEs become parts of paths, so they are single printable segments."""
    if not 0 < len(name) <= NAME_CHARACTERS:
        raise BadInput(f"{what} must have 1 to {NAME_CHARACTERS} characters")
    if not name.isprintable() or name != name.strip() or "/" in name or name in (".", ".."):
        raise BadInput(f"{what} {name!r} must be printable, with no `/` and no blanks at its ends")
    return name
