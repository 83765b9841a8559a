"""The sites that agents have registered."""

from dirac_wms.api.operations.arguments import Name
from dirac_wms.api.operations.table import AGENTS, OPERATORS, USERS, Context, Effect, Table
from dirac_wms.services.jabber.presence import SitePresence
from dirac_wms.services.matching.sites import SiteRecord, SiteState

table = Table()


class ShownSite(SiteRecord):
    Presence: SitePresence


@table.add(USERS | AGENTS, Effect.READS)
def list_sites(c: Context) -> list[ShownSite]:
    """Every site with its state and its CEs."""
    return [{**site, "Presence": c.wms.presence.of(site["Site"])} for site in c.wms.sites.records()]


@table.add(OPERATORS, Effect.CHANGES)
def set_site_state(c: Context, site: Name, state: SiteState, reason: Name = "", evict: bool = False) -> bool:
    """Bans, drains or allows a site."""
    c.wms.sites.set_state(c.caller, site, state, reason, evict)
    c.wms.tokens.note_command("site", site=site, state=state, by=c.caller.owner, reason=reason)
    return True
