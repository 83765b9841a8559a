"""Which sites' agents are in Jabber just now."""

from collections.abc import Mapping
from typing import Literal

from dirac_wms.jabber.settings import ServerAccount

SitePresence = Literal["online", "offline", "unknown", ""]


class Presence:
    def __init__(self, account: ServerAccount | None) -> None:
        self._expected = {site for sites in account.agents.values() for site in sites} if account else set()
        # Each connection's site, or None while the server's own is down. It is replaced and never changed.
        self.agents: Mapping[str, str] | None = None

    def of(self, site: str) -> SitePresence:
        agents = self.agents
        if site not in self._expected:
            return ""
        if agents is None:
            return "unknown"
        return "online" if site in agents.values() else "offline"
