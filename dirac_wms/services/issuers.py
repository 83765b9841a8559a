"""The issuers whose JWTs the server accepts."""

import msgspec


class IssuerSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    url: str
