"""The part of a Client that is about sites, users and tokens."""

import os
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

    def renew_token(self, token_id: int, lifetime_seconds: int) -> str | None:
        """Returns when it now expires: that long from now or, with 0, never."""
        renewal = self._session.call("renewToken", id=token_id, lifetimeSeconds=lifetime_seconds)
        return cast(str | None, renewal["Expires"])

    def rotate_token(self, token_id: int = 0, *, overlap_seconds: float = 600) -> str:
        """Returns the new secret. If the token is this client's own, the client goes on with that."""
        # Made here, so that a lost reply loses no secret.
        secret, own_id = f"wms_{os.urandom(24).hex()}", self.whoami()["tokenId"]
        self._session.call("rotateToken", tokenId=token_id, overlapSeconds=overlap_seconds, secret=secret)
        if token_id in (0, own_id):
            self._session.use_token(secret)
        return secret

    def users(self) -> list[dict[str, Any]]:
        return list(self._session.call("listUsers"))

    def add_user(
        self,
        user: str,
        *,
        group: str = "users",
        role: str = "user",
        lifetime_seconds: int = 0,
        returning: bool = False,
    ) -> dict[str, str]:
        """Their `Token` and their `Login` string, which can't be read again."""
        made = self._session.call_once(
            "addUser",
            user=user,
            group=group,
            role=role,
            lifetimeSeconds=lifetime_seconds,
            returning=returning,
        )
        return dict(made)

    def suspend_user(self, user: str, *, reason: str = "") -> None:
        self._session.call("suspendUser", user=user, reason=reason)

    def resume_user(self, user: str) -> None:
        self._session.call("resumeUser", user=user)

    def remove_user(self, user: str, *, reason: str = "") -> None:
        self._session.call("removeUser", user=user, reason=reason)

    def set_user_group(self, user: str, group: str) -> None:
        self._session.call("setUserGroup", user=user, group=group)

    def hand_over_files(self, user: str, heir: str) -> dict[str, Any]:
        """How many `files` and `jobs` went to the heir, and the jobs that are `left`."""
        return dict(self._session.call("handOverFiles", user=user, heir=heir))
