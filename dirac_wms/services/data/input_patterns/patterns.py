"""Resolves the patterns in InputData, and InputDataQuery, once nothing can add to them any more."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Database, Transaction, chunks
from dirac_wms.db.tables.archive_tables import dependencies
from dirac_wms.jdl.classads.metadata_query import Query, parse_query
from dirac_wms.services.common.steps import CHUNK, Read, Steps, read_chunks, selected
from dirac_wms.services.data.file_search import readable_by, scan_files, unmatched
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.input_patterns.cycles import Cycles
from dirac_wms.services.data.input_patterns.double_counting import require_once
from dirac_wms.services.data.input_patterns.input_query import absent_names, query_problem
from dirac_wms.services.data.input_patterns.pending_inputs import Supplier, Suppliers, scan_suppliers
from dirac_wms.services.data.metadata.search import any_match, named_matches, scan_matches
from dirac_wms.services.data.output_names.deselected import require_none_deselected
from dirac_wms.services.data.output_names.naming import Namer, Producer
from dirac_wms.services.data.output_names.output_listing import OutputLister, namer_of
from dirac_wms.services.data.output_names.producers import load_producers
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.uploads import LOST_UPLOAD, lost_upload, upload_subject, uploads_under_way
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, job_subject
from dirac_wms.services.jobdb.submission import Submission

# How many suppliers one check reads. A subjob may have a million siblings that wait for the same ones.
_WATCHED, _WATCHED_BY_A_SUBJOB = 200, 2
WILL_REPLACE = "will replace"
_SCANS = 4
# How often, beyond once for each file, a job's patterns may match.
_REPEATED_MATCHES = 1_000_000
_IS_NEEDED = sa.select(dependencies.c.job_id).where(dependencies.c.needed_id.in_(KEYS)).limit(1)


class Obstacle(NamedTuple):
    """Ready if the job must wait, or Failed. A change of one of the subjects calls for another check."""

    state: State
    reason: str
    subjects: Sequence[str] = ()
    pattern: str = ""  # if it has no file and no supplier
    wakes: Sequence[str] = ()  # the subjects to signal as the job fails


class Resolution(NamedTuple):
    obstacle: Obstacle | None
    names: Sequence[str] = ()
    version: int = 0  # of the catalogue, for a pin


@dataclass(frozen=True)
class _Reader:
    """The job whose input it is. For a split by files that is the parent."""

    job: Job
    submission: Submission
    written: Sequence[str]
    names: Sequence[str]
    patterns: PatternSet
    outputs: PatternSet  # empty unless it has patterns
    # The patterns that match what each subjob writes. Siblings would otherwise read each other by chance.
    shunning_siblings: set[str]

    @classmethod
    def of(cls, job: Job, submission: Submission, written: Sequence[str]) -> Steps["_Reader"]:
        inputs, description, namer = (
            (yield from PatternSet.of(written)),
            submission.description,
            namer_of(job, submission),
        )
        own: Sequence[str] = ()
        if inputs.ranges:
            is_parent = job.is_parent
            own = (
                namer.outlines
                if is_parent
                else namer.names(job.id, job.position, description.payload(job.position, job.id))
            )
        outputs, patterns, shunning = (
            (yield from PatternSet.of(own)),
            PatternSet((), inputs.ranges),
            set[str](),
        )
        for name in () if submission.part(job).node_names else own:
            shunning.update((yield from patterns.overlapping(name)))
        return cls(job, submission, written, inputs.names, patterns, outputs, shunning)

    @property
    def files(self) -> PatternSet:
        return PatternSet(self.names, self.patterns.ranges)

    @property
    def is_in_a_node(self) -> bool:
        """Of a campaign with split nodes, where the output of other nodes is fair input."""
        description = self.submission.description
        return isinstance(description, jdl.Combined) and description.noun == "node" and not self.job.is_parent

    @property
    def own_namer(self) -> Namer:
        """Of its value or node."""
        job, submission = self.job, self.submission
        return namer_of(job, Submission(submission.stored, submission.part(job)))

    def is_sibling(self, job_id: int) -> bool:
        """For a job of the same submission."""
        layout, job = self.submission.merge_tree, self.job
        position = job_id - job.id + job.position
        return not self.is_in_a_node or (
            position >= 0 and layout.block(position) is layout.block(job.position)
        )

    def query(self) -> Query | None:
        job, description = self.job, self.submission.description
        if (part := self.submission.part(job)).kind == "files":
            text = part.file_split.query
        else:
            text = description.payload(job.position, job.id).input_query
        return parse_query(text) if text else None


class Patterns:
    """Each method gives steps, to take outside any transaction. `written` has clean names and patterns."""

    def __init__(
        self, db: JobDb, archive: Database, descriptions: Descriptions, lister: OutputLister
    ) -> None:
        self._db = db
        self._archive = archive
        self._descriptions = descriptions
        self.lister = lister

    def resolve(
        self, job: Job, submission: Submission, written: Sequence[str], limit: int
    ) -> Steps[Resolution]:
        """The files, each once. Raises BadInput or Conflict if they would give a wrong result.

        No scan sees one moment. So it scans until two scans agree, with no supplier between.
        """
        reader, earlier = (yield from _Reader.of(job, submission, written)), None
        query = reader.query()
        for _ in range(_SCANS):
            if obstacle := (yield from self._obstacle(reader, needs_names=bool(query))):
                return Resolution(obstacle)
            version = self._db.read(input_versions.present_version)
            found, lacking = yield from _scan(self._db.read, reader, query, limit)
            if (found, lacking) == earlier:
                if lacking:
                    return Resolution(_no_match(reader, lacking))
                if query and (
                    problem := (
                        yield from query_problem(self._db.read, job, reader.files, query, any(found.values()))
                    )
                ):
                    return Resolution(Obstacle(State.FAILED, problem))
                if obstacle := (yield from _drop_outdated(self._db.read, reader, found)):
                    return Resolution(obstacle)
                names = yield from self._each_once(reader, found, limit)
                if query and submission.part(job).kind == "files" and submission.description.replaces_output:
                    namer = reader.own_namer
                    yield from require_none_deselected(
                        self._db.read, self._descriptions, namer, reader.files, names
                    )
                return Resolution(None, names, version)
            earlier = found, lacking
        folders = sorted(
            {_fixed_folder(pattern) for each in reader.patterns.ranges for pattern in each.tests}
        )
        subjects = [*folders, *(reader.names[:_WATCHED] if query else ())]
        return Resolution(Obstacle(State.READY, "Waiting for its input files to stop changing", subjects))

    def obstacle(self, job: Job, submission: Submission, written: Sequence[str]) -> Steps[Obstacle | None]:
        """What is still to be added to these, or replaced among them."""
        return (yield from self._obstacle((yield from _Reader.of(job, submission, written))))

    def hopeless(self, job: Job, written: Sequence[str]) -> Steps[list[str]]:
        """Those of the patterns that have no file, and to which no job or upload was to bring one."""
        self.lister.catch_up()
        read, which = self._db.read, readable_by(job.owner, job.owner_group)
        if not (lacking := (yield from unmatched(read, written, which))):
            return []
        patterns, left = (yield from PatternSet.of(lacking)), set(lacking)
        for upload in (yield from uploads_under_way(read, job, patterns)):
            left.difference_update((yield from patterns.overlapping(upload.target)))

        def note(supplier: Supplier, bearing: list[str]) -> bool:
            left.difference_update(bearing)
            return not left

        if left:
            yield from scan_suppliers(read, job, patterns, note)
        # A supplier that has ended meanwhile has left its files.
        return (yield from unmatched(read, [pattern for pattern in lacking if pattern in left], which))

    def hopeless_query(self, job: Job, submission: Submission, written: Sequence[str]) -> Steps[str]:
        """What is wrong with its InputDataQuery, if no job or upload is to add to these files."""
        reader = yield from _Reader.of(job, submission, written)
        if not (query := reader.query()) or (yield from self._obstacle(reader, needs_names=True)):
            return ""
        which = readable_by(job.owner, job.owner_group)
        has_match = yield from any_match(self._db.read, reader.files, which, query)
        return (yield from query_problem(self._db.read, job, reader.files, query, has_match))

    def _each_once(self, reader: _Reader, found: dict[str, list[Any]], limit: int) -> Steps[list[str]]:
        names: dict[str, None] = {}
        for item in dict.fromkeys(reader.written):
            if item in found:
                yield from require_once(self._db.read, self._archive.read, item, found[item])
                for rows in chunks(found[item], CHUNK):
                    names |= dict.fromkeys(row.name for row in rows)
                    yield len(rows) // 4
            else:
                names[item] = None
            yield 1
        if len(names) > limit:
            raise _too_many(limit)
        return list(names)

    def _obstacle(self, reader: _Reader, needs_names: bool = False) -> Steps[Obstacle | None]:
        """With `needs_names` the named files must be there too, as they must for a query to judge them."""
        self.lister.catch_up()
        job, cycles = reader.job, Cycles(self._db, self._descriptions, reader.job)
        if obstacle := (yield from _upload_obstacle(self._db.read, reader)):
            return obstacle
        if blocked := (yield from cycles.blocked_input(reader.names)):
            reason = (
                f"Its input {blocked.name} can never come: job {blocked.job_id}, which is to write it, "
                "waits for this job. Break the cycle in the JDL, or put the file and reschedule"
            )
            return Obstacle(State.FAILED, reason, wakes=cycles.missing_names)
        passed: set[int] = set()
        most = _WATCHED_BY_A_SUBJOB if job.parent_id else _WATCHED
        while True:
            found = yield from _suppliers(self._db.read, reader, passed, most)
            is_awaited = bool(found) and self._db.read(lambda tx: _may_be_awaited(tx, job))
            for _, each in found if is_awaited else ():
                if (yield from cycles.waits_for_this_job(each)):
                    passed.add(each.job_id)
            awaited = [(pattern, each) for pattern, each in found if each.job_id not in passed]
            if awaited:
                return _supplier_obstacle(awaited)
            if len(found) < most:
                return (yield from _name_obstacle(self._db.read, reader)) if needs_names else None


def _name_obstacle(read: Read, reader: _Reader) -> Steps[Obstacle | None]:
    absent = yield from absent_names(read, reader.job, reader.names)
    for name in (name for name, may_come in absent if not may_come):
        return Obstacle(State.FAILED, f"The input file {name} is for another group")
    for name, _ in absent:
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        return Obstacle(State.READY, f"Waiting for the input file {name}{more}", [name])
    return None


def _upload_obstacle(read: Read, reader: _Reader) -> Steps[Obstacle | None]:
    job, patterns = reader.job, reader.patterns
    if not patterns.ranges:
        return None
    # In this order, an upload that is lost between the two queries is seen by the first.
    under_way = yield from uploads_under_way(read, job, patterns)
    needs_all = not reader.submission.description.allows_partial_input
    if needs_all and (lost := (yield from lost_upload(read, job, patterns))):
        return Obstacle(
            State.FAILED,
            f"Its input is incomplete: {lost.owner}'s upload to {lost.target} {LOST_UPLOAD}. "
            "Put the files again and reschedule it, or just reschedule it to go on with what is there",
        )
    for upload in under_way:
        reason = f"Waiting for {upload.owner}'s upload to {upload.target}"
        return Obstacle(State.READY, reason, [upload_subject(each.id) for each in under_way])
    return None


def _may_be_awaited(tx: Transaction, job: Job) -> bool:
    return bool(load_producers(tx, [job.root_id]) or tx.rows_in(_IS_NEEDED, [job.id, job.root_id]))


def _suppliers(read: Read, reader: _Reader, passed: set[int], most: int) -> Steps[list[tuple[str, Supplier]]]:
    """Each with a pattern or the name that it bears on."""
    job, description = reader.job, reader.submission.description
    # Who depends on a campaign takes it with the gaps that its MinSuccessFraction allows,
    # but not with older results in them.
    accepted = set(description.depends_on)

    def counts(each: Supplier) -> bool:
        is_excused = description.allows_partial_input or (
            each.root_id in accepted
            and not (each.replaces and read(lambda tx: Suppliers(tx, job).has_left_old_result(each)))
        )
        is_own = each.job_id in (job.id, job.root_id)
        return not (is_own or each.job_id in passed or (each.has_ended and is_excused))

    replacing = yield from read_chunks(
        read, lambda tx, some: Suppliers(tx, job).replacing(some), reader.names
    )
    found = [(each.name, each) for each in replacing if counts(each)][:most]
    # A file that is asked for by name can't be left out, as a pattern's match can.
    old = yield from read_chunks(read, lambda tx, some: Suppliers(tx, job).unreplaced(some), reader.names)
    found = [*((each.name, each) for each in old if each.root_id < job.root_id), *found][:most]

    def note(each: Supplier, bearing: list[str]) -> bool:
        if each.root_id == job.root_id and reader.is_sibling(each.job_id):
            bearing = [] if job.is_parent else [p for p in bearing if p not in reader.shunning_siblings]
        if bearing and counts(each):
            found.append((min(bearing), each))
        return len(found) >= most

    if len(found) < most:
        yield from scan_suppliers(read, job, reader.patterns, note)
    return found


def _supplier_obstacle(awaited: Sequence[tuple[str, Supplier]]) -> Obstacle:
    # Of several jobs that left the same gap, the latest is the one to reschedule.
    for pattern, each in sorted(awaited, key=lambda pair: -pair[1].root_id):
        if each.has_ended:
            how = "was killed" if each.state is State.KILLED else "failed"
            ways = ["Reschedule that job", "submit its part anew", "give the file up with `data rm`"]
            ways += ["keep the old result with `data rm --gaps`"] * each.replaces
            ways += ["set AllowPartialInput = true"] * logical_names.is_pattern(pattern)
            reason = (
                f"Its input {pattern} is incomplete: job {each.job_id} {how} without writing {each.name}. "
                f"{', '.join(ways[:-1])}, or {ways[-1]}"
            )
            return Obstacle(State.FAILED, reason, [job_subject(each.job_id)])
    pattern, first = awaited[0]
    ids = sorted({job_id for _, each in awaited for job_id in each[:2]})
    does = "may still add to" if logical_names.is_pattern(pattern) else WILL_REPLACE
    return Obstacle(
        State.READY, f"Waiting for job {first.root_id}, which {does} {pattern}", [*map(job_subject, ids)]
    )


def _drop_outdated(read: Read, reader: _Reader, found: dict[str, list[Any]]) -> Steps[Obstacle | None]:
    """An old result that a job failed to replace is a gap, and never a part of the input."""
    matches = list(chain.from_iterable(found.values()))
    ended = yield from read_chunks(
        read, lambda tx, some: Suppliers(tx, reader.job).unreplaced([row.name for row in some]), matches
    )
    old = {each.name: each for each in ended if each.root_id != reader.job.root_id}
    for pattern, rows in found.items() if old else ():
        found[pattern] = yield from selected(lambda row: row.name not in old, rows)
        may_go_on = found[pattern] and reader.submission.description.allows_partial_input
        if len(found[pattern]) < len(rows) and not may_go_on:
            first = next(row.name for row in rows if row.name in old)
            return _supplier_obstacle([(pattern if found[pattern] else first, old[first])])
    return None


def _fixed_folder(pattern: str) -> str:
    return logical_names.folder(logical_names.fixed_start(pattern))


def _no_match(reader: _Reader, pattern: str) -> Obstacle:
    if reader.submission.stored.edition == 1:
        # It was accepted as a job that waits.
        reason = f"Waiting for an input file that matches {pattern}"
        return Obstacle(State.READY, reason, [_fixed_folder(pattern)], pattern)
    return Obstacle(
        State.FAILED, f"No file matches its input {pattern}, and no job or upload will add one", (), pattern
    )


def _scan(
    read: Read, reader: _Reader, query: Query | None, limit: int
) -> Steps[tuple[dict[str, list[Any]], str]]:
    """The rows of each pattern, and the first pattern with no match.

    With a query each name has its rows too, and a pattern needs only a file, whether or not that matches.
    """
    job, found, files, matches = reader.job, defaultdict(list), 0, 0

    def note(row: Any, patterns: list[str]) -> None:
        nonlocal files, matches
        files, matches = files + 1, matches + len(patterns)
        if files > limit:
            raise _too_many(limit)
        if matches > files + _REPEATED_MATCHES:
            raise TooLarge(f"InputData's patterns match the same files over {_REPEATED_MATCHES:,} times")
        for pattern in patterns:
            found[pattern].append(row)

    which = readable_by(job.owner, job.owner_group)
    if query:
        yield from scan_matches(read, reader.patterns, which, query, note)
    else:
        yield from scan_files(read, reader.patterns, which, note)
    own = read(lambda tx: load_producers(tx, [job.root_id])).get(job.root_id) if found else None
    doubtful = yield from _doubtful_outputs(reader)
    for pattern in dict.fromkeys((yield from selected(logical_names.is_pattern, reader.written))):
        found[pattern] = yield from _without_own_output(reader, own, doubtful, pattern, found[pattern])
        if not (found[pattern] or query):
            return {}, pattern
    if query:
        for pattern in (yield from unmatched(read, [each for each in found if not found[each]], which)):
            return {}, pattern
        named = {row.name: [row] for row in (yield from named_matches(read, reader.names, which, query))}
        found.update((name, named.get(name, [])) for name in reader.names)
    return dict(found), ""


def _too_many(limit: int) -> TooLarge:
    return TooLarge(f"InputData stands for more than {limit:,} files")


def _doubtful_outputs(reader: _Reader) -> Steps[PatternSet]:
    """In a campaign, or with a glob, it can't be told here which results ReplaceOutput will remove."""
    namer = reader.own_namer if reader.is_in_a_node else namer_of(reader.job, reader.submission)
    description = namer.description
    if description.replaces_output and description.kind != "job" and not description.node_names:
        return (yield from PatternSet.of(namer.outlines))
    return PatternSet((), reader.outputs.ranges)


def _without_own_output(
    reader: _Reader, own: Producer | None, doubtful: PatternSet, pattern: str, rows: list[Any]
) -> Steps[list[Any]]:
    """Nor the earlier result that the job is to replace, which would count twice."""
    job, siblings = reader.job, own if pattern in reader.shunning_siblings else None

    def is_own(job_id: int) -> bool:
        return job_id == job.id or bool(siblings and siblings.has(job_id) and reader.is_sibling(job_id))

    rows = yield from selected(lambda row: not is_own(row.job_id), rows)
    if not reader.submission.description.replaces_output:
        return rows
    kept = []
    for row in rows:
        if row.job_id and (yield from doubtful.overlapping(row.name)):
            raise BadInput(
                f"the input {pattern} matches {row.name}, which ReplaceOutput may replace: "
                "narrow the pattern, or write to another folder"
            )
        if not (row.job_id and (yield from reader.outputs.overlapping(row.name))):
            kept.append(row)
    return kept
