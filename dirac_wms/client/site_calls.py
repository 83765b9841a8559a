"""The part of a Client that is about sites and tokens."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from dirac_wms.client.session import Session


class SiteCalls:
    _session: Session

    def storage_elements(self) -> list[dict[str, Any]]:
        """Each with the sites that it is close to, by the server's settings or by one of their CEs'."""
        elements, sites = list(self._session.call("listStorageElements")), self.sites()
        for element in elements:
            close = (s["Site"] for s in sites for ce in s["CEs"] if element["Name"] in ce["StorageElements"])
            element["Sites"] = sorted({*element["Sites"], *close})
        return elements

    def sites(self) -> list[dict[str, Any]]:
        return list(self._session.call("listSites"))

    def pilots(self, *, site: str = "", state: str = "", limit: int = 1000) -> list[dict[str, Any]]:
        """Newest first. It takes an operator's token or an agent's."""
        return list(self._session.call("listPilots", site=site, state=state, limit=limit))

    def set_site_state(
        self,
        site: str,
        state: Literal["Active", "Banned", "Draining"],
        *,
        reason: str = "",
        evict: bool = False,
    ) -> None:
        """`evict` reschedules the jobs that run there, at no cost to their retries."""
        self._session.call("setSiteState", site=site, state=state, reason=reason, evict=evict)

    def whoami(self) -> dict[str, Any]:
        return dict(self._session.call("whoAmI"))

    def create_token(
        self,
        owner: str,
        *,
        role: str = "user",
        group: str = "users",
        sites: Sequence[str] = (),
        lifetime_seconds: int = 0,
    ) -> str:
        """The token can't be read again. With no lifetime it never expires."""
        token = self._session.call_once(
            "createToken",
            owner=owner,
            role=role,
            group=group,
            sites=list(sites),
            lifetimeSeconds=lifetime_seconds,
        )
        return cast(str, token)

    def tokens(self) -> list[dict[str, Any]]:
        return list(self._session.call("listTokens"))

    def revoke_token(self, token_id: int) -> None:
        self._session.call("revokeToken", id=token_id)
