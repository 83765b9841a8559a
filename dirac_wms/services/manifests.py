"""Checks what is published for pilots, so that a mistake is refused here and not on every worker."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import QUANTITY
from dirac_wms.services.rules import POLICY_NAMES, Isolation, checked_expressions
from dirac_wms.wire import startup
from dirac_wms.wire.messages import Attribute

_ATTRIBUTES_BYTES = 256 * 1024
_LIFETIMES = {name.lower() for name in startup.LIFETIMES}
TOKEN_PATTERN = r"wms(?:pilot)?_[0-9a-f]{48}|wms1\.[A-Za-z0-9_-]{40,}"
# Two searches that each begin with a literal are many times faster than one of both.
_SECRETS = {
    "a dirac-wms token": re.compile(TOKEN_PATTERN.encode()),
    "a private key": re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s+[A-Za-z0-9+/]{40}"),
}


class Listing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    kind: startup.Kind = "regular"
    attribute: str = ""


def refuse_secrets(data: bytes) -> None:
    for what, pattern in _SECRETS.items():
        if pattern.search(data):
            raise BadInput(f"it holds {what}, and anyone can fetch a pilot's files")


def check_files(files: Sequence[Listing]) -> None:
    if len(files) > startup.FILES_IN_A_SET:
        raise TooLarge(f"a set may have at most {startup.FILES_IN_A_SET} files")
    for file in files:
        name = file.name
        if not name.isprintable() or "/" in name or not name.strip(".") or len(name.encode()) > 200:
            raise BadInput(f"a file can't be called {name[:100]!r}: give it a short name with no `/`")
        if file.attribute:
            _check_name(file.attribute)
    taken = Counter(startup.unpacked_name(file.name) if file.kind == "untar" else file.name for file in files)
    if repeated := [name for name, count in taken.items() if count > 1]:
        raise BadInput(f"two of the files would be called {repeated[0]}")


def checked_values(
    attributes: Mapping[str, Attribute], expressions: Mapping[str, str]
) -> tuple[dict[str, Attribute], dict[str, str]]:
    """The same, with a policy that was given as an attribute among the expressions."""
    if len(msgspec.json.encode([attributes, expressions])) > _ATTRIBUTES_BYTES:
        raise TooLarge(f"a set's attributes may have at most {_ATTRIBUTES_BYTES // 1024} kB")
    seen = set()
    for name in (*attributes, *expressions):
        _check_name(name)
        if name.lower() in seen:
            raise BadInput(f"{name} is set twice")
        seen.add(name.lower())
        value = attributes.get(name)
        if name.lower() in _LIFETIMES and not (type(value) is int and 0 <= value <= QUANTITY):
            raise BadInput(f"{name} must be an attribute with a whole number of seconds")
        is_wish = str(value).upper() in (Isolation.OPTIONAL, Isolation.REQUIRED)
        if name.lower() == startup.ISOLATION.lower() and not is_wish:
            raise BadInput(f"in a set, {name} must be OPTIONAL or REQUIRED: for NEVER, use `policy set`")
    policies = {name: str(value) for name, value in attributes.items() if name.lower() in POLICY_NAMES}
    plain = {name: value for name, value in attributes.items() if name not in policies}
    for name, value in plain.items():
        if isinstance(value, str) and not value.isprintable():
            raise BadInput(f"{name} must be one line of text")
    # Scripts see each on one line.
    texts = {name: " ".join(text.splitlines()).strip() for name, text in {**expressions, **policies}.items()}
    checked_expressions(texts)
    return plain, texts


def _check_name(name: str) -> None:
    if not re.fullmatch(startup.NAME_PATTERN, name):
        raise BadInput(f"{name[:100]!r} can't name an attribute: use letters, digits and `_`")
