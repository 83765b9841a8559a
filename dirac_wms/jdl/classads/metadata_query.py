"""Reads a query over files' metadata: the part of the ClassAd language that the database can answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from dirac_wms.core.errors import BadInput, JdlError
from dirac_wms.core.metadata import Value, check_key
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_expression
from dirac_wms.jdl.syntax.source import Invalid, brief

MOST_CHARACTERS = 20_000
MOST_TESTS = 50
MOST_CONSTANTS = 1000
# Of `&&` and `||` within each other. SQLite's parser has a small stack.
MOST_LEVELS = 6
_PAIRS = (("==", "!="), ("<", ">="), (">", "<="), ("=?=", "=!="), ("member", "!member"), ("&&", "||"))
_OPPOSITE = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<="}
_UNDEFINED = tree.Constant("undefined")
_ALLOWED = "a query compares keys with constants, and has only &&, ||, !, member and isUndefined besides"


class Comparison(NamedTuple):
    key: str  # as written
    operator: str
    constants: tuple[Value, ...]  # one, except for `member`, and none for `undefined`


class Junction(NamedTuple):
    operator: str  # && or ||
    parts: tuple["Comparison | Junction", ...]


Condition = Comparison | Junction


@dataclass(frozen=True)
class Query:
    """Each `!` has been moved into the comparisons, which keeps the meaning of undefined and error too."""

    text: str
    condition: Condition

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return list(_comparisons(self.condition))

    @property
    def keys(self) -> list[str]:
        return list({each.key.lower(): each.key for each in self.comparisons}.values())

    @property
    def brief(self) -> str:
        return self.text if len(self.text) <= 200 else f"{self.text[:197]}..."


@lru_cache(maxsize=256)
def parse_query(text: str) -> Query:
    """Raises BadInput, which names what can't be in a query."""
    try:
        if len(text) > MOST_CHARACTERS:
            raise Invalid(f"it has more than {MOST_CHARACTERS:,} characters")
        return query_of(parse_expression(text))
    except JdlError as error:
        cause = error.message.partition(": ")[2]
        hint = "; to compare, write ==" if "'='" in cause else ""
        raise BadInput(f"the query {brief(text)} is not an expression: {cause}{hint}") from None
    except Invalid as cause:
        raise BadInput(f"the query {brief(text)} can't be used: {cause}") from None


def query_of(node: tree.Node) -> Query:
    """Raises Invalid."""
    query = Query(tree.show(node), _condition(node, negated=False))
    if len(query.text) > MOST_CHARACTERS:
        raise Invalid(f"it has more than {MOST_CHARACTERS:,} characters")
    if len(query.comparisons) > MOST_TESTS:
        raise Invalid(
            f"it has more than {MOST_TESTS} comparisons; one member(Key, {{...}}) can stand for many"
        )
    if sum(len(each.constants) for each in query.comparisons) > MOST_CONSTANTS:
        raise Invalid(f"it has more than {MOST_CONSTANTS:,} constants")
    if _levels(query.condition) > MOST_LEVELS:
        raise Invalid(f"it has && and || within each other more than {MOST_LEVELS} deep")
    return query


def _comparisons(condition: Condition) -> Iterator[Comparison]:
    if isinstance(condition, Comparison):
        yield condition
    else:
        yield from (each for part in condition.parts for each in _comparisons(part))


def _levels(condition: Condition) -> int:
    return 0 if isinstance(condition, Comparison) else 1 + max(map(_levels, condition.parts))


def _condition(node: tree.Node, negated: bool) -> Condition:
    if isinstance(node, tree.Unary) and node.operator == "!":
        return _condition(node.operand, not negated)
    if isinstance(node, tree.Chain) and (operator := node.operators[0]) in ("&&", "||"):
        operator, parts = _OPPOSITE[operator] if negated else operator, list[Condition]()
        for part in (_condition(operand, negated) for operand in node.operands):
            parts += part.parts if isinstance(part, Junction) and part.operator == operator else [part]
        return Junction(operator, tuple(parts))
    found = _comparison(node)
    return found._replace(operator=_OPPOSITE[found.operator]) if negated else found


def _comparison(node: tree.Node) -> Comparison:
    match node:
        case tree.Name():
            return Comparison(_key(node), "!=", (0,))
        case tree.Chain((left, right), (operator,)) if operator in _OPPOSITE:
            if isinstance(right, tree.Name) and not isinstance(left, tree.Name):
                left, right, operator = right, left, _MIRRORED.get(operator, operator)
            is_about_presence = right == _UNDEFINED and operator in ("=?=", "=!=")
            return Comparison(_key(left), operator, () if is_about_presence else (_constant(right),))
        case tree.Call(name, (key,)) if name.lower() == "isundefined":
            return Comparison(_key(key), "=?=", ())
        case tree.Call(name, (key, tree.List(items))) if name.lower() == "member":
            return Comparison(_key(key), "member", tuple(map(_constant, items)))
        case tree.Call(name) if name.lower() in ("member", "isundefined"):
            raise Invalid(f"{brief(tree.show(node))} must be like member(Run, {{1, 2}}) or isUndefined(Run)")
        case tree.Chain(_, (first, _, *_)) if first in _OPPOSITE:
            raise Invalid(f"{brief(tree.show(node))} has several comparisons in a row: join them with &&")
    raise _refused(node, "a comparison")


def _key(node: tree.Node) -> str:
    if not isinstance(node, tree.Name):
        raise _refused(node, "a key")
    try:
        return check_key(node.name)
    except BadInput as error:
        raise Invalid(error.message) from None


def _constant(node: tree.Node) -> Value:
    match node:
        case tree.Text(text):
            return text
        case tree.Constant("true" | "false" as text):
            return text == "true"
        case tree.Constant(text) | tree.Unary("+", tree.Constant(text)) if text[0].isdigit():
            return int(text) if text.isdigit() else float(text)
        case tree.Unary("-", tree.Constant(text)) if text[0].isdigit():
            return -int(text) if text.isdigit() else -float(text)
        case tree.Constant("undefined"):
            raise Invalid("nothing equals undefined: to find files that lack a key, write isUndefined(Key)")
        case tree.Name(name):
            raise Invalid(
                f'a key can be compared only with a constant, and {name} is none: text needs "quotes"'
            )
    raise _refused(node, "a constant")


def _refused(node: tree.Node, wanted: str) -> Invalid:
    match node:
        case tree.Call(name):
            what = f"the function {brief(name)} can't stand for"
        case tree.Unary(operator) | tree.Chain(_, (operator, *_)):
            what = f"the operator {operator} in {brief(tree.show(node))} can't stand for"
        case _:
            what = f"{brief(tree.show(node))} is not"
    return Invalid(f"{what} {wanted}: {_ALLOWED}")
