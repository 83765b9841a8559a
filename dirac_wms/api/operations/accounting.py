"""Accounting and provenance."""

from typing import Annotated

from msgspec import Meta

from dirac_wms.api.operations.arguments import Id, Name, Sentence
from dirac_wms.api.operations.table import AGENTS, USERS, Context, Effect, Table
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.services.accounting.report import Report
from dirac_wms.services.provenance.remake import Remake
from dirac_wms.services.provenance.replay import Replay
from dirac_wms.services.provenance.trace import Trace

table = Table()


class ReplayPlan(Replay):
    PrivatePaths: list[str]  # the server's, which an operator's replay hides from another owner's job


@table.add(USERS | AGENTS, Effect.READS)
def get_accounting(
    c: Context,
    by: Annotated[tuple[Name, ...], Meta(max_length=20)] = (),
    since: Name = "",
    until: Name = "",
    owner: Name = "",
    group: Name = "",
    site: Name = "",
    job_type: Name = "",
    parent: Id = 0,
    quick: bool = False,
) -> Report:
    """What live and archived jobs used in a period."""
    c.check_spelling(group, [owner], [site])
    return c.wms.accounting.report(c.caller, by, since, until, owner, group, site, job_type, parent, quick)


@table.add(USERS, Effect.READS)
def get_provenance(c: Context, name: Sentence, depth: Id = 0) -> Trace:
    """The attempts and files that a file was made from."""
    return c.wms.provenance.trace(c.caller, name, depth)


@table.add(USERS, Effect.READS, storage=True)
def get_replay(c: Context, id: Id, attempt: Id = 0, allow_changed: bool = False) -> ReplayPlan:
    """What an attempt ran, how to fetch its inputs, and the checksums of what it gave."""
    private = c.wms.tokens.private_paths() if c.caller.is_operator else []
    return {**c.wms.provenance.replay(c.caller, id, attempt, allow_changed), "PrivatePaths": private}


@table.add(USERS, Effect.READS, storage=True)
def get_job_bytes(c: Context, id: Id, sha256: Name = "", offset: Id = 0) -> bytes:
    """Up to 8 MB of one of a job's input archives, logs or output archives."""
    return c.wms.provenance.job_bytes(c.caller, id, sha256, offset)


@table.add(USERS, Effect.CHANGES, storage=True)
def remake_data(
    c: Context,
    names: Annotated[list[Sentence], Meta(max_length=PAGE_ROWS)],
    allow_changed: bool = False,
    dry_run: bool = False,
) -> Remake:
    """Submits the jobs that make lost files again, with their lost inputs first."""
    return c.wms.provenance.remake(c.caller, names, allow_changed, dry_run)
