"""Jabber addresses."""

import re

from dirac_wms.core.limits import NAME_CHARACTERS

_DOMAIN = r"[^\W_][\w-]*(?:\.[^\W_][\w-]*)*"
_ADDRESS = re.compile(rf"""[^\s"&'/:<>@]+@{_DOMAIN}""")


def jabber_address(text: str) -> str:
    """In lower case, as Jabber compares them. Raises ValueError."""
    address = text.strip().lower().removeprefix("xmpp:")
    if len(address) > NAME_CHARACTERS or not address.isprintable() or not _ADDRESS.fullmatch(address):
        raise ValueError(f"{text[:100]!r} is not a Jabber address such as ana@chat.example.org")
    return address
