"""Policies and quarantined nodes."""

from dirac_wms.api.operations.arguments import Name
from dirac_wms.api.operations.table import AGENTS, USERS, Context, Effect, Table
from dirac_wms.services.matching.policies import PolicyRecord
from dirac_wms.services.matchmaker.quarantine import NodeRecord

table = Table()


@table.add(USERS | AGENTS, Effect.READS)
def list_policies(c: Context) -> list[PolicyRecord]:
    """What the collaboration, its groups and its sites have set."""
    return c.wms.policies.records(c.caller)


@table.add(AGENTS, Effect.CHANGES)
def set_policy(c: Context, changes: dict[str, str], site: Name = "", group: Name = "") -> bool:
    """Changes a site's policy, a group's, or with neither the collaboration's."""
    lists = {
        name.strip().lower(): [each.strip() for each in text.split(",")] for name, text in changes.items()
    }
    c.check_spelling(group, lists.get("bannedusers", ()), [site, *lists.get("credentialsites", ())])
    c.wms.policies.change(c.caller, changes, site, group)
    c.wms.tokens.note_command("policy", changes=changes, site=site, group=group)
    return True


@table.add(AGENTS, Effect.READS)
def list_nodes(c: Context) -> list[NodeRecord]:
    """The worker nodes of the caller's sites that are quarantined, or whose last job failed."""
    return c.wms.quarantine.records(c.caller)


@table.add(AGENTS, Effect.CHANGES)
def release_node(c: Context, node: Name) -> bool:
    """Ends a quarantine now."""
    c.wms.quarantine.release(c.caller, node)
    return True
