"""Evaluates a job and a resource against each other, in steps, so that it is known which one was stopped."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from dirac_wms.core.spec import Needs
from dirac_wms.jdl.syntax import tree

if TYPE_CHECKING:
    from dirac_wms.jdl.classads.evaluation import Ad, JobAd, ResourceAd

# In place of a rule's position: the job's own Requirements and Rank.
OWN = -1


class Terms(NamedTuple):
    """What is to be evaluated, apart from the two ads."""

    rules: tuple[tuple[str, bool], ...]  # each of the resource's conditions, and the value that lets a job in
    clock: Mapping[str, int]
    usage: Mapping[str, int] | None = None  # of a running job, whose own expressions no longer matter
    in_detail: bool = False
    unseen: bool = False  # the resource may have attributes that nobody has seen yet


class Question(NamedTuple):
    """All that a process needs to make the ads as well."""

    needs: Needs
    owner: str
    group: str
    attributes: Mapping[str, tree.Plain]
    expressions: Mapping[str, str]
    terms: Terms


class Failure(NamedTuple):
    rule: int
    lacks_names: bool = False
    detail: str = ""  # the clause that fails, and the values that it read


class Outcome(NamedTuple):
    failures: tuple[Failure, ...] = ()
    rank: float = 0
    volatile: bool = False
    stopped_at: int | None = None  # the rule whose evaluation never ended


def outcomes(job: "JobAd", machine: "ResourceAd", requirements: str, terms: Terms) -> Iterator[Outcome]:
    """Before each step, what stands if that step is stopped. The last is the whole outcome."""

    def parties(rule: int) -> tuple["Ad", str, "Ad"]:
        return (job, requirements, machine) if rule == OWN else (machine, terms.rules[rule][0], job)

    def failure(rule: int) -> Failure:
        own, text, other = parties(rule)
        return Failure(rule, terms.unseen and own.lacks_names(text, other))

    machine.set(**terms.clock)
    failures: tuple[Failure, ...] = ()
    rank, volatile = 0.0, job.volatile or machine.volatile
    if terms.usage is None:
        yield Outcome(stopped_at=OWN)
        failures, rank = () if job.accepts(machine) else (failure(OWN),), job.rank(machine)
    else:
        job.set(**terms.usage)
    for rule, (text, wanted) in enumerate(terms.rules):
        yield Outcome(failures, rank, volatile, stopped_at=rule)
        if machine.holds(text, job) != wanted:
            failures += (failure(rule),)
    yield Outcome(failures, rank, volatile)
    if terms.in_detail and failures:
        detailed = []
        for each in failures:
            own, text, other = parties(each.rule)
            whole = each.rule != OWN and not terms.rules[each.rule][1]
            detailed.append(each._replace(detail=own.failing_clause(text, other, whole)))
        yield Outcome(tuple(detailed), rank, volatile)
