"""Writes Globus's Resource Specification Language, of which ARC's xRSL is a dialect."""

import re
from collections.abc import Collection, Mapping

from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

_QUOTED = re.compile(r'"[^"]*"')
# Outside quotes this leaves out RSL's other ways to quote, its comments and its boolean operators.
_RELATION = re.compile(r"\(\s*([A-Za-z]\w*)\s*(?:[<>!]?=|[<>])([\w\s.,:/@%$#()-]+)\)", re.ASCII)


def quote(text: str) -> str:
    """One literal, whatever it holds."""
    return '"' + text.replace('"', '""') + '"'


def read_directives(settings: CeSettings, reserved: Collection[str]) -> list[tuple[str, str]]:
    """Each with its attribute. Raises BadInput unless it is one relation, and not for a reserved one."""
    found = []
    for directive in map(str.strip, settings.directives):
        match = _RELATION.fullmatch(_QUOTED.sub("x", directive))
        if not match or not _is_balanced(match[2]):
            raise BadInput(
                f'CE {settings.name}: a directive is one relation such as (name = "value"), '
                f"unlike {directive[:200]!r}"
            )
        if _canonical(match[1]) in map(_canonical, reserved):
            raise BadInput(f"CE {settings.name}: a directive can't set {match[1]}, which the agent needs")
        found.append((_canonical(match[1]), directive))
    return found


def number(directives: list[tuple[str, str]], name: str) -> int | None:
    """What a directive sets it to, or 0 if that is no plain number. None if none sets it."""
    if not (directive := dict(directives).get(_canonical(name))):
        return None
    found = re.search(r'= *"?(\d+)"?\s*\)$', directive)
    return int(found[1]) if found else 0


def describe(attributes: Mapping[str, str], directives: list[tuple[str, str]]) -> str:
    """Values are RSL already. An empty one is left out, and so is one that a directive replaces."""
    replaced = {name for name, _ in directives}
    ours = [f"({n} = {value})" for n, value in attributes.items() if value and _canonical(n) not in replaced]
    return "\n ".join(["&", *ours, *(directive for _, directive in directives)]) + "\n"


def _canonical(name: str) -> str:
    return name.replace("_", "").lower()


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth < 0:
            return False
    return depth == 0
