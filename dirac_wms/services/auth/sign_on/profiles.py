"""What a token's claims mean under each profile, once its signature is known to be good."""

import re
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import quote

import msgspec

from dirac_wms.core.errors import BadInput, NotAuthenticated
from dirac_wms.core.identity import ALL_RIGHTS, Caller, Right, Role, check_name
from dirac_wms.services.common.settings import IssuerSettings
from dirac_wms.services.jobdb.records import iso_time

_SKEW_SECONDS = 60
_ANY_AUDIENCE = {"wlcg": "https://wlcg.cern.ch/jwt/v1/any", "scitokens": "ANY"}
_REQUIRED = {"oidc": ("sub",), "wlcg": ("sub", "wlcg.ver", "iat", "jti"), "scitokens": ("nbf", "scope")}
# HTCondor long wrote the plural.
_SCITOKEN_VERSION = re.compile(r"scitokens?:[12]\.0")
_WLCG_SCOPES = {right.value: frozenset({right}) for right in Right}
_SCITOKEN_SCOPES = {
    **_WLCG_SCOPES,
    "queue": ALL_RIGHTS,
    "queue:/": ALL_RIGHTS,
    "condor:/READ": frozenset({Right.READ}),
    "condor:/WRITE": ALL_RIGHTS - {Right.READ},
}

_Time = Annotated[float, msgspec.Meta(ge=0, le=2**37)]


class _Claims(msgspec.Struct):
    exp: _Time
    aud: str | list[str]
    nbf: _Time = 0
    iat: _Time = 0


def admit(issuer: IssuerSettings, claims: Mapping[str, Any], now: float) -> tuple[Caller, float]:
    """The caller, and when the token expires. Raises NotAuthenticated, naming the cause."""
    for name in ("exp", "aud", *_REQUIRED[issuer.profile]):
        if claims.get(name) is None:
            raise NotAuthenticated(
                f"the token lacks the claim {name}, which the {issuer.profile} profile needs"
            )
    try:
        known = msgspec.convert(claims, _Claims)
    except msgspec.ValidationError as error:
        raise NotAuthenticated(f"a claim of the token is malformed: {error}") from None
    if now >= known.exp:
        raise NotAuthenticated(f"the token expired at {iso_time(known.exp)}")
    if (start := max(known.nbf, known.iat)) > now + _SKEW_SECONDS:
        raise NotAuthenticated(f"the token is not valid before {iso_time(start)}")
    _check_audience(issuer, _words(known.aud))
    _check_version(issuer, claims)
    rights = _rights(issuer, claims)
    # A WLCG token with no capability is admitted by its groups alone, so it must have one that is listed.
    by_group_alone = issuer.profile == "wlcg" and rights is None
    group = _group(issuer, claims, "" if by_group_alone else issuer.default_group)
    return Caller(Role.USER, _owner(issuer, claims), group, rights=rights or ALL_RIGHTS), known.exp


def _words(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _check_audience(issuer: IssuerSettings, audiences: list[str]) -> None:
    is_for_any = _ANY_AUDIENCE.get(issuer.profile) in audiences
    if not set(issuer.audiences).isdisjoint(audiences) or (is_for_any and issuer.any_audience):
        return
    cause = f"the token's audience is {', '.join(audiences)[:200]!r}: get one for {issuer.audiences[0]!r}"
    if is_for_any:
        cause += (
            ". Every service that is shown a token for any audience could use it here, "
            f"so it needs `any_audience: true` in the server's settings for the issuer {issuer.name}"
        )
    raise NotAuthenticated(cause)


def _check_version(issuer: IssuerSettings, claims: Mapping[str, Any]) -> None:
    if issuer.profile == "wlcg" and not re.fullmatch(r"1\.[0-9]+", version := str(claims["wlcg.ver"])):
        raise NotAuthenticated(f"the token's wlcg.ver is {version[:50]!r}, and only 1.x is understood")
    version = str(claims.get("ver", "scitoken:1.0"))
    if issuer.profile == "scitokens" and not _SCITOKEN_VERSION.fullmatch(version):
        raise NotAuthenticated(f"the token's ver is {version[:50]!r}, not scitoken:2.0 or scitoken:1.0")


def _rights(issuer: IssuerSettings, claims: Mapping[str, Any]) -> frozenset[Right] | None:
    """None if the token's scopes say nothing about what it may do."""
    scopes = " ".join(_words(claims.get("scope"))).split()
    # A capability for storage counts too: a token that was made for a transfer must not submit jobs.
    has_capability = any(scope.startswith(("compute.", "storage.")) for scope in scopes)
    if issuer.profile != "scitokens" and not has_capability:
        return None
    meanings = _SCITOKEN_SCOPES if issuer.profile == "scitokens" else _WLCG_SCOPES
    rights = frozenset(right for scope in scopes for right in meanings.get(scope, ()))
    if not rights:
        raise NotAuthenticated(f"the token has no scope for jobs: it needs some of {', '.join(meanings)}")
    return rights


def _group(issuer: IssuerSettings, claims: Mapping[str, Any], default: str) -> str:
    claim = issuer.groups_claim or ("groups" if issuer.profile == "oidc" else "wlcg.groups")
    asserted = _words(claims.get(claim))
    if group := next((issuer.groups[name] for name in asserted if name in issuer.groups), default):
        return group
    raise NotAuthenticated(
        f"the token's {claim} ({', '.join(asserted)[:200] or 'none'}) has no group that this server admits"
    )


def _owner(issuer: IssuerSettings, claims: Mapping[str, Any]) -> str:
    subject = claims.get(issuer.owner_claim)
    if not isinstance(subject, str) or not subject:
        raise NotAuthenticated(f"the token lacks the claim {issuer.owner_claim}, which names its owner")
    if issuer.owner_claim == "email" and claims.get("email_verified") is not True:
        raise NotAuthenticated("the token names its owner by an e-mail address that isn't verified")
    if subject in issuer.owners:
        return issuer.owners[subject]
    try:
        # Subjects are often URLs, and an owner is one segment of a path. Quoting keeps them all distinct.
        return check_name("the owner", f"{quote(subject, safe='@')}@{issuer.name}")
    except BadInput as error:
        raise NotAuthenticated(f"the token's {issuer.owner_claim} is too long: {error.message}") from None
