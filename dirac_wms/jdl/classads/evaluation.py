"""Evaluates Requirements, Rank and policies with HTCondor's ClassAd library. No other module imports it.

Each new ad leaks a few hundred bytes inside the library, so callers keep theirs. Evaluating leaks nothing,
but holds the interpreter's lock and can't be interrupted. So a server evaluates only what `cost` finds small,
and leaves the rest to a `worker`.
"""

import importlib
import math
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from dirac_wms.core.errors import JdlError
from dirac_wms.core.spec import Needs
from dirac_wms.jdl import names
from dirac_wms.jdl.classads.conditions import clauses
from dirac_wms.jdl.classads.expressions import is_volatile
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_expression

_MOST_VALUES = 8
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _library() -> Any:
    """htcondor2 adds the stringList functions and lets unscoped names fall through to the other ad.

    It must not read this host's HTCondor settings, while the programs that we start must still do so.
    """
    before = os.environ.get("CONDOR_CONFIG")
    os.environ["CONDOR_CONFIG"] = "/dev/null"
    try:
        importlib.import_module("htcondor2")
    finally:
        if before is None:
            del os.environ["CONDOR_CONFIG"]
        else:
            os.environ["CONDOR_CONFIG"] = before
    return importlib.import_module("classad2")


_classad = _library()
# These give only scalars, so the library never builds a list or an ad for a result.
_ALWAYS_GIVEN = ("NumberOfProcessors", "GPUs", "Priority", "JobType")
_ACCEPTS = _classad.ExprTree("ifThenElse(my.Requirements, true, false) =?= true")
_RANK = _classad.ExprTree("my.Rank * 1.0")


def _texts(attributes: Mapping[str, tree.Plain]) -> dict[str, str]:
    return {name.lower(): tree.show(tree.literal(value)) for name, value in attributes.items() if name}


def _ad(texts: Mapping[str, str]) -> Any:
    body = "; ".join(f"{tree.show_name(name)} = {text}" for name, text in texts.items())
    try:
        return _classad.ClassAd(f"[{_NOT_TEXT.sub('?', body)}]")
    except _classad.ClassAdException:
        # One job that the library can't read must match nothing, and not stop the matching of others.
        return _classad.ClassAd("[Requirements = error]")


def _is_volatile(text: str) -> bool:
    try:
        return is_volatile(parse_expression(text))
    except JdlError:
        # The parentheses that printing adds can take a deep expression past the reader's limit.
        return True


@lru_cache(maxsize=20_000)
def _is_true(text: str) -> Any:
    return _classad.ExprTree(f"ifThenElse({text}, true, false) =?= true")


@lru_cache(maxsize=20_000)
def _as_text(text: str) -> Any:
    shown = f'ifThenElse(isString({text}), strcat("\\"", {text}, "\\""), string({text}))'
    return _classad.ExprTree(
        f'ifThenElse(isUndefined({text}), "undefined", ifThenElse(isError({text}), "error", {shown}))'
    )


class Ad:
    side = ""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.handle = _ad(texts)
        self.texts = texts
        self.names = set(texts)

    def set(self, **values: int) -> None:
        """For numbers that change between evaluations. The caller keeps other threads off this ad."""
        for name, value in values.items():
            self.handle[name] = value
            self.names.add(name.lower())

    def holds(self, text: str, other: "Ad") -> bool:
        """Whether a checked condition is true as this side sees it. Undefined and error are not."""
        return _is_true(text).eval(self.handle, other.handle) is True

    def lacks_names(self, text: str, other: "Ad") -> bool:
        """Whether the condition reads an attribute that neither side has."""
        reads = (name.lower() for clause in clauses(text) for _, name in clause.reads)
        return any(name not in self.names and name not in other.names for name in reads)

    def failing_clause(self, text: str, other: "Ad", whole: bool = False) -> str:
        """The first part of a condition that isn't true, or all of it if `whole`, and what it read."""
        parts = clauses(text)
        if not whole:
            parts = (next((part for part in parts if not self.holds(part.text, other)), parts[0]),)
        reads = dict.fromkeys(read for part in parts for read in part.reads)
        values = [self._value(written, name, other) for written, name in list(reads)[:_MOST_VALUES]]
        clause = " && ".join(part.text for part in parts)
        return _cut(clause, 300) + (f", where {', '.join(values)}" if values else "")

    def _value(self, written: str, name: str, other: "Ad") -> str:
        value = _cut(str(_as_text(written).eval(self.handle, other.handle)), 100)
        if value == "undefined":
            return f"{name} is undefined"
        is_own = name.lower() in self.names and not written.lower().startswith(("other", "target"))
        return f"the {(self if is_own else other).side}'s {name} is {value}"


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


class ResourceAd(Ad):
    """What a resource advertises. `expressions` are checked, and refer to none of each other."""

    side = "site"

    def __init__(self, attributes: Mapping[str, tree.Plain], expressions: Mapping[str, str]) -> None:
        self.volatile = any(map(_is_volatile, expressions.values()))
        super().__init__({name.lower(): text for name, text in expressions.items()} | _texts(attributes))


class JobAd(Ad):
    """`volatile`: verdicts depend on the clock or on chance, so they can't be cached."""

    side = "job"

    def __init__(self, needs: Needs, extra: Mapping[str, tree.Plain]) -> None:
        expressions = {name.lower(): text for name, text in needs.attributes}
        expressions |= {"requirements": needs.requirements or "true", "rank": needs.rank or "0"}
        self.volatile = any(map(_is_volatile, expressions.values()))
        self._constrains, self._ranks = bool(needs.requirements), bool(needs.rank)
        # Where the job gives none, an unscoped `Memory` or `Site` must reach the resource's.
        given = {
            name: value
            for name, value in names.needs_by_name(needs).items()
            if (value or name in _ALWAYS_GIVEN) and name not in ("Requirements", "Rank")
        }
        # Until a job has run, nothing speaks against it.
        super().__init__({"imagesize": "0"} | expressions | _texts(given) | _texts(extra))

    def accepts(self, resource: ResourceAd) -> bool:
        """Whether Requirements is true. Undefined and error are not."""
        return not self._constrains or _ACCEPTS.eval(self.handle, resource.handle) is True

    def rank(self, resource: ResourceAd) -> float:
        """Rank as a finite number. True is 1, and anything that isn't a number is 0."""
        result = _RANK.eval(self.handle, resource.handle) if self._ranks else 0.0
        return result if isinstance(result, float) and math.isfinite(result) else 0.0


def job_ad(needs: Needs, extra: Mapping[str, tree.Plain]) -> JobAd:
    """`extra`, such as Owner, overrules any attribute of the same name that the JDL gave."""
    return JobAd(needs, extra)


def resource_ad(
    attributes: Mapping[str, tree.Plain], expressions: Mapping[str, str] | None = None
) -> ResourceAd:
    return ResourceAd(attributes, expressions or {})
