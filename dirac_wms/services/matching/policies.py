"""Sets and shows the policies of the collaboration, its groups and its sites."""

import json
from collections.abc import Mapping
from typing import TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller, Role, check_name
from dirac_wms.core.settings import unknown_name
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.db.tables.policy_tables import policies
from dirac_wms.jdl.classads.conditions import condition
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.matching.resources import CeShape, PilotState
from dirac_wms.services.matching.rules import (
    MOST_NAMES,
    POLICY_NAMES,
    Isolation,
    Scope,
    announce,
    checked_policy,
    list_names,
    names_read,
)

_MOST_LISTED = 10_000
# The settings that are lists, and what each entry is.
_LISTS = {"BannedUsers": "a banned user", "CredentialSites": "a site"}
_ANYWHERE = {"Start": "Start", "Preempt": "Preempt", "BannedUsers": "BannedUsers"}
_TRUST = {"Isolation": "Isolation", "GLIDEIN_Glexec_Use": "Isolation", "CredentialSites": "CredentialSites"}
_NAMES = {
    Scope.COLLABORATION: {**_ANYWHERE, **_TRUST, "GLIDECLIENT_Start": "Start"},
    Scope.GROUP: {**_ANYWHERE, **_TRUST, "GLIDECLIENT_Group_Start": "Start"},
    Scope.SITE: {**_ANYWHERE, "GLIDEIN_Start": "Start"},
}
_THESE = sa.and_(
    policies.c.scope == sa.bindparam("of"),
    policies.c.subject == sa.bindparam("who"),
    policies.c.ce == sa.bindparam("at"),
)
_RUNNING = sa.select(pilots.c.id).where(pilots.c.state == PilotState.RUNNING.value)


class PolicyRecord(TypedDict):
    Scope: str
    Subject: str
    CE: str
    Name: str
    Value: str


class Policies:
    def __init__(self, db: JobDb) -> None:
        self._db = db

    def records(self, caller: Caller) -> list[PolicyRecord]:
        """A user isn't shown who else is banned, nor an agent another site's bans."""
        records: list[PolicyRecord] = []
        for row in self._db.read(lambda tx: tx.rows(sa.select(policies).order_by(*policies.primary_key))):
            value = row.value
            if row.name == "BannedUsers":
                sees_all = caller.is_operator or (row.scope == Scope.SITE and row.subject in caller.sites)
                is_user = caller.role is Role.USER
                value = ",".join(o for o in json.loads(value) if sees_all or (is_user and o == caller.owner))
            elif row.name in _LISTS:
                value = ",".join(json.loads(value))
            if value:
                records.append(
                    {
                        "Scope": row.scope,
                        "Subject": row.subject,
                        "CE": row.ce,
                        "Name": row.name,
                        "Value": value,
                    }
                )
        return records

    def change(self, caller: Caller, changes: Mapping[str, str], site: str = "", group: str = "") -> None:
        """An empty value takes the setting away. Nothing changes unless all of them are right."""
        if site and group:
            raise BadInput("a policy is a site's or a group's, not both")
        scope = Scope.SITE if site else Scope.GROUP if group else Scope.COLLABORATION
        if site:
            caller.require_site(check_name("the site", site))
        elif not caller.is_operator:
            raise NotPermitted(f"only an operator can change the {scope}'s policy")
        if not changes:
            raise BadInput("no change is given")
        subject = site or (group and check_name("the group", group))
        checked = dict(_checked(scope, name, value) for name, value in changes.items())

        def save(ledger: Ledger) -> None:
            _save(ledger.tx, scope, subject, "", checked)
            ledger.notification.waiting = ledger.notification.capacity = True
            if "Preempt" in checked:
                ledger.notification.pilots.update(row.id for row in ledger.tx.rows(_RUNNING))

        self._db.change(save)


def register_policy(tx: Transaction, site: str, shape: CeShape) -> None:
    """Takes the policy in a CE's settings, which then binds that CE's running pilots too."""
    given: dict[str, str | list[str]] = {
        "Start": shape.start,
        "Preempt": shape.preempt,
        "BannedUsers": shape.banned_users,
    }
    try:
        checked = dict(_checked(Scope.SITE, name, value) for name, value in given.items())
        for name, value in shape.attributes.items():
            if name.lower() in POLICY_NAMES and isinstance(value, str):
                checked_policy(name, value)
    except BadInput as error:
        raise BadInput(f"CE {shape.name}: {error.message}") from None
    rows = tx.rows(sa.select(policies).where(_THESE), of=Scope.SITE.value, who=site, at=shape.name)
    if {row.name: row.value for row in rows} != {name: value for name, value in checked.items() if value}:
        _save(tx, Scope.SITE, site, shape.name, checked)


def _checked(scope: Scope, written: str, value: str | list[str]) -> tuple[str, str]:
    name = {known.lower(): name for known, name in _NAMES[scope].items()}.get(written.strip().lower())
    if not name:
        raise BadInput(f"in the {scope}'s policy: {unknown_name('setting', written[:100], _NAMES[scope])}")
    if name in _LISTS or isinstance(value, list):
        entries = (
            value if isinstance(value, list) else [part.strip() for part in value.split(",") if part.strip()]
        )
        if len(entries) > _MOST_LISTED:
            raise TooLarge(f"{name} may list at most {_MOST_LISTED:,} names")
        return name, json.dumps(sorted({check_name(_LISTS[name], e) for e in entries})) if entries else ""
    if not (value := value.strip()):
        return name, ""
    if name != "Isolation":
        checked_policy(written.strip(), value)
        return name, value
    if value.upper() not in Isolation.__members__:
        raise BadInput(f"{written.strip()} must be NEVER, OPTIONAL or REQUIRED, not {value[:100]!r}")
    return name, value.upper()


def _save(tx: Transaction, scope: Scope, subject: str, ce: str, values: Mapping[str, str]) -> None:
    announce(tx)
    conditions = (condition(name, values[name]) for name in ("Start", "Preempt") if values.get(name))
    if not list_names(tx, names_read(conditions)):
        raise TooLarge(f"policies may read at most {MOST_NAMES:,} different attributes of jobs")
    drop = policies.delete().where(_THESE, policies.c.name.in_(list(values)))
    tx.execute(drop, of=scope.value, who=subject, at=ce)
    rows = [{"name": name, "value": value} for name, value in values.items() if value]
    tx.insert(policies, rows, scope=scope.value, subject=subject, ce=ce)
