"""The policies and quarantines that are in force, as the filter reads them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import users
from dirac_wms.db.tables.policy_tables import policies, policy_names, quarantines
from dirac_wms.jdl.classads.conditions import Condition, condition
from dirac_wms.jdl.classads.expressions import CLOCK_NAMES
from dirac_wms.jdl.names import NEEDS
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_expression
from dirac_wms.services.jobdb.access import IS_BARRED, describe
from dirac_wms.services.matching.resources import Resource
from dirac_wms.wire.startup import ISOLATION, POLICIES, PREEMPTS, STARTS

MOST_NAMES = 1000
_MOST_EXPRESSIONS = 100
# A queue's key always covers these, or no job has them.
_MEASURED = ("remoteusercpu", "remotewallclocktime", "jobcurrentstartdate")
_ALWAYS_KNOWN = CLOCK_NAMES | {"owner", "ownergroup", *_MEASURED, *map(str.lower, NEEDS)}
POLICY_NAMES = frozenset(map(str.lower, POLICIES))


class Scope(StrEnum):
    COLLABORATION = "collaboration"
    GROUP = "group"
    SITE = "site"


class Isolation(StrEnum):
    NEVER = "NEVER"
    OPTIONAL = "OPTIONAL"
    REQUIRED = "REQUIRED"


class Rule(NamedTuple):
    label: str  # as in "the site's START"
    condition: Condition


class Policy(NamedTuple):
    """All that applies to one group's jobs on one resource."""

    starts: tuple[Rule, ...]
    preempts: tuple[Rule, ...]
    banned: frozenset[str]
    isolation: Isolation
    credential_sites: frozenset[str]
    names: frozenset[str]  # the attributes of jobs that it may read


def names_read(conditions: Iterable[Condition]) -> frozenset[str]:
    names = {name for each in conditions for name in each.foreign_names} - _ALWAYS_KNOWN
    pilots_own = ("glidein_", "glideclient_")
    return frozenset(n for n in names if not n.startswith(pilots_own) and len(n) <= NAME_CHARACTERS)


def checked_policy(name: str, text: str) -> Condition:
    checked = condition(name, text)
    if isinstance(parse_expression(text), tree.Text):
        raise BadInput(f"{name} is a string, which is never true: leave out the quotes around it")
    return checked


def checked_expressions(expressions: Mapping[str, str]) -> dict[str, Condition]:
    """A node's. One that referred to another could make the work of an evaluation grow without bound."""
    if len(expressions) > _MOST_EXPRESSIONS:
        raise TooLarge(f"a node may advertise at most {_MOST_EXPRESSIONS} expressions")
    checked = {
        name.lower(): (checked_policy if name.lower() in POLICY_NAMES else condition)(name[:100], text)
        for name, text in expressions.items()
    }
    for name, each in checked.items():
        others = (each.foreign_names | each.own_names) & checked.keys()
        if (others and name not in POLICY_NAMES) or others & POLICY_NAMES:
            raise BadInput(f"the expression {name[:100]} may not refer to the expression {min(others)[:100]}")
    return checked


@dataclass(frozen=True, eq=False)
class Rules:
    version: int = -1
    # By scope, subject and CE, the values by name.
    values: dict[tuple[str, str, str], dict[str, str]] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    quarantined: dict[str, Any] = field(default_factory=dict)
    # By owner, why none of their jobs may start.
    barred: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, tx: Transaction, version: int) -> "Rules":
        values: dict[tuple[str, str, str], dict[str, str]] = {}
        for row in tx.rows(sa.select(policies)):
            values.setdefault((row.scope, row.subject, row.ce), {})[row.name] = row.value
        names = tuple(row.name for row in tx.rows(sa.select(policy_names).order_by(policy_names.c.position)))
        quarantined = {row.node: row for row in tx.rows(sa.select(quarantines))}
        barred = {row.name: describe(row) for row in tx.rows(sa.select(users).where(IS_BARRED))}
        return cls(version, values, names, quarantined, barred)

    def preempts_on(self, resource: Resource) -> bool:
        """For the jobs of any group."""
        return self._groups_preempt or bool(self.policy(resource, "").preempts)

    @cached_property
    def _groups_preempt(self) -> bool:
        return any(key[0] == Scope.GROUP and "Preempt" in values for key, values in self.values.items())

    def policy(self, resource: Resource, group: str) -> Policy:
        return _policy(self, resource, group)

    def names_needed(self, policy: Policy) -> int:
        """How many of `names` a queue's key must cover. One more than there are, if one isn't listed yet."""
        if len(self.names) < MOST_NAMES and not policy.names.issubset(self.names):
            return len(self.names) + 1
        return max((n for n, name in enumerate(self.names, 1) if name in policy.names), default=0)


@lru_cache(maxsize=20_000)
def _policy(rules: Rules, resource: Resource, group: str) -> Policy:
    layers = [
        (whose, rules.values.get(key, {}))
        for whose, key in (
            ("the CE's", (Scope.SITE.value, resource.site, resource.shape.name)),
            ("the site's", (Scope.SITE.value, resource.site, "")),
            ("the collaboration's", (Scope.COLLABORATION.value, "", "")),
            ("the group's", (Scope.GROUP.value, group, "")),
        )
    ]
    advertised = {name.lower(): value for name, value in resource.attributes.items()}
    scripted = checked_expressions(resource.expressions)

    def gather(name: str, on_nodes: tuple[str, ...]) -> tuple[Rule, ...]:
        found = [
            Rule(f"{whose} {name.upper()}", condition(name, values[name]))
            for whose, values in layers
            if name in values
        ]
        for each in map(str.lower, on_nodes):
            if each in scripted or each in advertised:
                given = scripted.get(each) or _as_condition(each, advertised[each])
                found.append(Rule(f"the pilot's {each.upper()}", given))
        return tuple(found)

    def listed(name: str) -> frozenset[str]:
        return frozenset(each for _, values in layers for each in json.loads(values.get(name, "[]")))

    starts, preempts = gather("Start", STARTS), gather("Preempt", PREEMPTS)
    wishes = [values["Isolation"] for _, values in layers if "Isolation" in values]
    # A node can only ask for more, and a script's misspelling must not leave jobs together.
    if str(advertised.get(ISOLATION.lower(), "")).upper() not in ("", Isolation.NEVER, Isolation.OPTIONAL):
        wishes.append(Isolation.REQUIRED)
    return Policy(
        starts,
        preempts,
        listed("BannedUsers"),
        Isolation(wishes[-1]) if wishes else Isolation.OPTIONAL,
        listed("CredentialSites"),
        names_read([*(rule.condition for rule in starts + preempts), *scripted.values()]),
    )


def _as_condition(name: str, value: tree.Plain) -> Condition:
    """A policy that was advertised as a plain value, which is most likely its text."""
    try:
        return condition(name, value if isinstance(value, str) else tree.show(tree.literal(value)))
    except BadInput:
        return condition(name, "error")


def announce(tx: Transaction) -> None:
    """Makes every server read the rules again, and keeps other changes to them out until the commit."""
    set_counter(tx, "policy", counter(tx, "policy", lock=True) + 1)


def list_names(tx: Transaction, names: Iterable[str]) -> bool:
    """Call `announce` first. False if there is no room for them all."""
    known = {row.name for row in tx.rows(sa.select(policy_names))}
    new = sorted(set(names) - known)
    fitting = enumerate(new[: MOST_NAMES - len(known)], len(known))
    tx.insert(policy_names, [{"position": position, "name": name} for position, name in fitting])
    return len(known) + len(new) <= MOST_NAMES
