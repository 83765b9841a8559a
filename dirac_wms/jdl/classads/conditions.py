"""Reads the expressions of policies, and takes any condition apart so that a refusal can be explained."""

from functools import lru_cache
from typing import NamedTuple

from dirac_wms.core.errors import BadInput, JdlError
from dirac_wms.jdl.classads.expressions import Closure, is_volatile, reference_of
from dirac_wms.jdl.fields import Field
from dirac_wms.jdl.placeholders import FIRST, Placeholders
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_expression
from dirac_wms.jdl.syntax.source import Place, Source, brief

MOST_CHARACTERS = 10_000


class Condition(NamedTuple):
    text: str  # printed from the tree, so the library reads what we checked
    volatile: bool
    foreign_names: frozenset[str]  # in lower case: those that may be the other side's
    own_names: frozenset[str]  # and those after `my.`


@lru_cache(maxsize=4096)
def condition(name: str, text: str) -> Condition:
    """Raises BadInput, which names `name`, unless the text is safe to evaluate."""
    if len(text) > MOST_CHARACTERS:
        raise BadInput(f"{name} may have at most {MOST_CHARACTERS:,} characters")
    try:
        node = parse_expression(text)
        if word := next((part for part in tree.walk(node) if isinstance(part, tree.Word)), None):
            raise BadInput(f"{name}: {brief(word.value)} means nothing in an expression")
        # As the value of an attribute that nothing else has, it gets the checks of a job's Requirements.
        field = Field(tree.Entry("", node, Place(Source(name, text), 0)), Placeholders())
        Closure({"": field}, FIRST, alien=False).require("")
    except JdlError as error:
        cause = error.message.partition(": ")[2].removeprefix(": ")
        raise BadInput(f"{name}: {brief(text)} is not an expression: {cause}") from None
    foreign, own = set[str](), set[str]()
    for part in references(node):
        scope, read = reference_of(part) or ("", "")
        (own if scope in ("my", "self") and not isinstance(part, tree.Name) else foreign).add(read.lower())
    return Condition(tree.show(node), is_volatile(node), frozenset(foreign), frozenset(own))


def references(node: tree.Node) -> list[tree.Node]:
    """Each place that reads an attribute, once and in the order written."""
    if reference_of(node):
        return [node]
    return list(dict.fromkeys(found for child in tree.children(node) for found in references(child)))


class Clause(NamedTuple):
    text: str
    reads: tuple[tuple[str, str], ...]  # each reference as written, and the bare name


@lru_cache(maxsize=4096)
def clauses(text: str) -> tuple[Clause, ...]:
    """The parts of a condition that must all be true."""
    try:
        parts = _conjuncts(parse_expression(text))
    except JdlError:
        # The parentheses that printing adds can take a deep expression past the reader's limit.
        return (Clause(text, ()),)
    return tuple(
        Clause(
            tree.show(part),
            tuple((tree.show(read), found[1]) for read in references(part) if (found := reference_of(read))),
        )
        for part in parts
    )


def _conjuncts(node: tree.Node) -> list[tree.Node]:
    if isinstance(node, tree.Chain) and node.operators[0] == "&&":
        return [part for operand in node.operands for part in _conjuncts(operand)]
    return [node]
