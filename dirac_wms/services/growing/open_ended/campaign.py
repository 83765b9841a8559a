"""One pass over an open-ended campaign: notes new files, groups them, and closes it if asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.grouping import InputFile, filled_groups
from dirac_wms.core.campaigns.progress import Closing, Intent, Progress
from dirac_wms.core.errors import BadInput, Conflict, NotPermitted
from dirac_wms.core.limits import CAMPAIGN_FILES, JOB_FILES
from dirac_wms.core.states import State
from dirac_wms.core.text import plural
from dirac_wms.db.counters import counter
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.db.tables import waits
from dirac_wms.db.tables.intake_tables import file_changes, intakes
from dirac_wms.services.common.steps import CHUNK, QUERY_COST, Read, Steps, read_chunks
from dirac_wms.services.data.file_search import readable_by
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.input_patterns.patterns import Patterns
from dirac_wms.services.data.metadata.search import unknown_key
from dirac_wms.services.data.output_names.producers import merged_by
from dirac_wms.services.data.replicas import DataFile, files_named
from dirac_wms.services.growing.growth import APPENDED_AT_ONCE, Growth
from dirac_wms.services.growing.open_ended.final_check import Flaw, find_flaw, stale_reads
from dirac_wms.services.growing.open_ended.matches import Matches
from dirac_wms.services.growing.open_ended.rows import REFUSED, WAITING, IntakeRows, Overtaken, Stage
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, job_subject
from dirac_wms.services.jobdb.open_files import close_subject, file_count_section
from dirac_wms.services.jobdb.sections import Sections, pack_merge_sequence, save_sections
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.optimizer.readiness import Finding

# The files that one transaction gives to subjobs, unless one group has more.
_FILES_AT_ONCE = 1000
_WATCHES = waits.c.job_id == sa.bindparam("parent")
_ANY_WATCH = sa.select(waits.c.due).where(_WATCHES).limit(1)
_NOTED = waits.update().where(_WATCHES, waits.c.due == sa.true()).values(due=False)
_CHANGES = (
    sa.select(file_changes)
    .where(file_changes.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(file_changes.c.id)
    .limit(CHUNK)
)


@dataclass(slots=True)
class CampaignPass:
    """Its steps raise Overtaken. One that is cut off leaves the campaign busy, so that another follows."""

    db: JobDb
    read_archive: Read
    descriptions: Descriptions
    patterns: Patterns
    growth: Growth
    submission: Submission
    matches: Matches
    rows: IntakeRows

    def steps(self) -> Steps[None]:
        intake, last_change, seen = self.db.change(self._begin)
        self.rows.revision, is_settled = intake.revision, intake.stage == Stage.SETTLED
        if intake.stage == Stage.SCAN:
            yield from self._list_subjobs(intake.listed, seen)
            yield from self._scan()
            self.rows.change(stage=Stage.LISTEN.value)
        if not is_settled:
            yield from self._read_changes(intake.last_change, last_change)
        if seen.intent is Intent.HOLD:
            return self._end(last_change, 0)
        finding = None
        if seen.closing and not is_settled:
            matches = self.matches
            if obstacle := (
                yield from self.patterns.obstacle(matches.parent, self.submission, matches.written)
            ):
                finding = Finding.of(obstacle)
            else:
                # What nothing has announced comes to light too, such as a file that was handed over.
                yield from self._scan()
                self.rows.change(stage=Stage.SETTLED.value)
                is_settled = True
        has_failed = finding is not None and finding.state is State.FAILED
        due_at = yield from self._make_groups(takes_all=is_settled)
        seen = self.db.read(self.rows.progress)
        if (is_settled or has_failed) and seen.created < seen.total:
            return self._end(last_change, 0)
        if finding and has_failed:
            return self._fail(seen, finding)
        if is_settled:
            return (yield from self._close(seen))
        return self._end(last_change, due_at, finding)

    @property
    def _subjects(self) -> list[str]:
        return [*self.matches.folders, close_subject(self.rows.job_id)]

    def _begin(self, ledger: Ledger) -> tuple[Any, int, Progress]:
        """Any change after this is both logged and signalled, so it brings another pass."""
        tx, rows = ledger.tx, self.rows
        ledger.exclude_others()
        seen, last_change = rows.progress(tx), counter(tx, "file_changes")
        if not rows.load(tx):
            start = {"stage": Stage.SCAN.value, "last_change": 0, "is_busy": False}
            tx.insert_row(intakes, job_id=rows.job_id, revision=0, listed=0, **start)
        intake = rows.load(tx)
        rows.revision = intake.revision
        if not (intake.revision and tx.row(_ANY_WATCH, parent=rows.job_id)):
            rows.advance(ledger, stage=Stage.SCAN.value, last_change=last_change, is_busy=True)
            rows.recount(ledger)
            ledger.watch(self.matches.parent, self._subjects)
        elif tx.execute(_NOTED, parent=rows.job_id).rowcount or not intake.is_busy:
            rows.advance(ledger, is_busy=True)
        return rows.load(tx), last_change, seen

    def _end(self, last_change: int, due_at: float | None, finding: Finding | None = None) -> None:
        def end(ledger: Ledger) -> None:
            if not ledger.tx.row(_ANY_WATCH, parent=self.rows.job_id):
                raise Overtaken  # it was stopped for a while, and must scan again
            status = self._status(ledger.tx, finding)
            ledger.edit_parent(self.rows.job_id, lambda progress: setattr(progress, "blocker", status))
            if finding:
                subjects = [*self._subjects, *finding.subjects]
                Finding(State.READY, "", subjects, scanned=True).watch(ledger, self.matches.parent)

        self.rows.change(end, last_change=last_change, due_at=due_at, is_busy=False)

    def _status(self, tx: Transaction, finding: Finding | None) -> str:
        seen = self.rows.progress(tx)
        if seen.closing:
            return f"Closing. {finding.reason}" if finding else "Closing"
        if limit := self._limit_reached(seen):
            return f"Open, but it has reached {limit}, and takes no more files"
        for row in self.rows.page(tx, REFUSED, 1) if seen.files_refused else ():
            return f"Open, but it can't take {row.name}: {row.problem}"
        return "Open: it takes files as they arrive"

    def _limit_reached(self, seen: Progress) -> str:
        if seen.leaves >= (room := self.submission.description.room):
            return f"its MaxSubjobs of {room:,}"
        return f"the limit of {CAMPAIGN_FILES:,} files" if (seen.files_taken or 0) >= CAMPAIGN_FILES else ""

    def _list_subjobs(self, listed: int, seen: Progress) -> Steps[None]:
        """For a campaign that has come back from the archive, the files that it had taken."""
        rows = self.rows
        for position in range(listed, seen.leaves):
            names = self.descriptions.group(rows.job_id, position)

            def enter(ledger: Ledger) -> None:
                known, there = rows.named(ledger.tx, names), files_named(ledger.tx, names)  # noqa: B023
                makers = {n: there[n].job_id if n in there else 0 for n in names if n not in known}  # noqa: B023
                rows.add(ledger, makers, seen.first_id + position)  # noqa: B023

            rows.change(enter, listed=position + 1)
            yield 4 * QUERY_COST + len(names)

    def _scan(self) -> Steps[None]:
        """Files that it couldn't take are tried again."""
        for holder in (WAITING, REFUSED):
            after = ""
            while page := self.db.read(lambda tx: self.rows.page(tx, holder, CHUNK, after)):  # noqa: B023
                yield from self._note([row.name for row in page])
                after = page[-1].name
        for names in chunks((yield from self.matches.scan()), CHUNK):
            yield from self._note(names)

    def _read_changes(self, after: int, last: int) -> Steps[None]:
        while after < last and (
            page := self.db.read(lambda tx: tx.rows(_CHANGES, first=after + 1, last=last))  # noqa: B023
        ):
            after = page[-1].id
            yield QUERY_COST
            names = yield from self.matches.matching(dict.fromkeys(row.name for row in page))
            yield from self._note(names, last_change=after)

    def _note(self, names: Sequence[str], **values: object) -> Steps[None]:
        """Makes each of these wait if it can be taken, and forgets it if not. A subjob keeps its files."""
        known = self.db.read(lambda tx: self.rows.named(tx, names))
        yield QUERY_COST + len(names)
        files = yield from self.matches.among([n for n in names if n not in known or known[n].subjob_id <= 0])
        gone = {
            name: row
            for name, row in known.items()
            if row.subjob_id == REFUSED or (row.subjob_id == WAITING and name not in files)
        }
        new = {name: file.job_id for name, file in files.items() if name not in known or name in gone}

        def note(ledger: Ledger) -> None:
            self.rows.drop(ledger, list(gone.values()))
            self.rows.add(ledger, new)

        if gone or new:
            self.rows.change(note, **values)

    def _make_groups(self, takes_all: bool) -> Steps[float | None]:
        """Returns when the next group is due, if files are left."""
        split, limit = self.submission.description.file_split, _FILES_AT_ONCE
        most_files = min(split.files_per_job or JOB_FILES, JOB_FILES)
        while True:
            seen, now = self.db.read(lambda tx: (self.rows.progress(tx), tx.now))
            if not seen.files_waiting or self._limit_reached(seen):
                return None
            if seen.intent is Intent.HOLD:
                return 0
            if seen.files_waiting < most_files and not (takes_all or split.bytes_per_job):
                since = self.db.read(self.rows.waiting_since)
                if since is not None and now < since + split.wait_seconds:
                    return since + split.wait_seconds
            page = self.db.read(lambda tx: self.rows.page(tx, WAITING, limit))  # noqa: B023
            since_by_name = {row.name: row.seen_at for row in page}
            files = yield from self.matches.among(list(since_by_name))
            if lost := [row for row in page if row.name not in files]:
                self.rows.change(lambda ledger: self.rows.drop(ledger, lost))
                continue
            if not page:
                return None
            if (yield from self._refuse_merged(files)):
                continue
            inputs = [InputFile(name, files[name].size, files[name].elements) for name in since_by_name]
            is_all = len(page) < limit
            ready = [
                group
                for group, is_full in filled_groups(inputs, most_files, split.bytes_per_job)
                if is_full
                or (
                    is_all and (takes_all or now >= min(since_by_name[n] for n in group) + split.wait_seconds)
                )
            ]
            if ready:
                yield from self._append(seen, ready, files)
            elif is_all:
                return float(min(since_by_name.values())) + split.wait_seconds
            else:
                limit *= 4

    def _refuse_merged(self, files: dict[str, DataFile]) -> Steps[bool]:
        """A merged file comes after its parts. Left out now, it spoils nothing of what they have given."""
        names = {file.job_id: name for name, file in files.items() if file.job_id}

        def with_parts(tx: Transaction, some: Sequence[int]) -> list[tuple[int, str]]:
            merges = merged_by(tx, some).items()
            parts = ((n, self.rows.any_made_by(tx, merged.job_ids)) for n, merged in merges)
            return [(merge_id, part.name) for merge_id, part in parts if part]

        for merge_id, part in (yield from read_chunks(self.db.read, with_parts, list(names))):
            problem = (
                f"it is merged from {part} and others, which would count twice. Remove it with `data rm`"
            )
            merged = [name for name, file in files.items() if file.job_id == merge_id]
            self.rows.change(lambda ledger: self.rows.refuse(ledger, merged, problem))  # noqa: B023
            return True
        return False

    def _append(self, seen: Progress, ready: list[list[str]], files: dict[str, DataFile]) -> Steps[None]:
        """The first few of these groups become subjobs, or else the first is refused."""
        room = min(self.submission.description.room - seen.leaves, APPENDED_AT_ONCE)
        sizes = accumulate(map(len, ready[1:room]), initial=len(ready[0]))
        groups, rows = ready[: max(sum(size <= _FILES_AT_ONCE for size in sizes), 1)], self.rows

        def take(ledger: Ledger, count: int) -> bool:
            tx, first_id = ledger.tx, seen.first_id + seen.leaves
            subjobs = dict(enumerate(groups[:count], first_id))
            holders = {name: job_id for job_id, group in subjobs.items() for name in group}
            if {file.id for file in files_named(tx, holders).values()} != {files[n].id for n in holders}:
                return False
            rows.advance(ledger, listed=seen.leaves + count)
            rows.assign(ledger, holders, {name: files[name].job_id for name in holders})
            save_sections(tx, {job_id: file_count_section(len(group)) for job_id, group in subjobs.items()})
            # Each reads its files as they are now, whatever happened to them since the campaign began.
            input_versions.pin(tx, subjobs, input_versions.present_version(tx))
            return True

        while True:
            try:
                added = yield from self.growth.append(self.matches.parent, seen, len(groups), groups, take)
            except (BadInput, Conflict, NotPermitted) as error:
                if len(groups) == 1:
                    problem = error.message
                    return rows.change(lambda ledger: rows.refuse(ledger, groups[0], problem))  # noqa: B023
                del groups[len(groups) // 2 :]
            else:
                rows.revision += bool(added)
                return None

    def _close(self, seen: Progress) -> Steps[None]:
        parent = self.matches.parent
        if flaw := (yield from self._flaw(seen)):
            return self._fail(seen, Finding(State.FAILED, flaw.reason), flaw.subjob_id)
        sections = yield from self._merge_sequence(seen)

        def end(ledger: Ledger) -> bool:
            self.rows.advance(ledger)
            save_sections(ledger.tx, {parent.id: sections})
            ledger.watch(parent, ())
            return True

        try:
            if not (yield from self.growth.close(parent, seen, end)):
                raise Overtaken
        except (BadInput, Conflict, NotPermitted) as error:
            self._fail(seen, Finding(State.FAILED, f"Its merge can't be made: {error.message}"))
        return None

    def _merge_sequence(self, seen: Progress) -> Steps[Sections]:
        """By name, so that it doesn't depend on when files came. A tree's merges take consecutive subjobs."""
        if not (rule := self.submission.description.merge) or rule.fan_in:
            return {}
        subjobs = range(seen.first_id, seen.first_id + seen.leaves)
        size = max(_FILES_AT_ONCE * seen.leaves // max(seen.files_taken or 0, 1), 1)
        firsts = yield from read_chunks(self.db.read, self.rows.first_names, subjobs, size)
        return pack_merge_sequence([job_id - seen.first_id for _, job_id in sorted(firsts)])

    def _flaw(self, seen: Progress) -> Steps[Flaw | None]:
        way = f"go on without them by `dirac-wms close --partial {seen.job_id}`"
        if seen.closing != Closing.PARTLY or not seen.leaves:
            for row in self.db.read(lambda tx: self.rows.page(tx, REFUSED, 1)):
                what = f"It couldn't take {plural(seen.files_refused or 0, 'file')}, such as {row.name}"
                return Flaw(f"{what}: {row.problem}. Then reschedule this job, or {way}")
            for row in self.db.read(lambda tx: self.rows.page(tx, WAITING, 1)):
                left = f"{plural(seen.files_waiting or 0, 'file')} left out, such as {row.name}"
                return Flaw(f"It reached {self._limit_reached(seen)} with {left}. You can {way}")
        if not seen.leaves:
            return Flaw(f"It was closed with no file{(yield from self._hint())}")
        return (yield from find_flaw(self.matches, self.rows, seen, self.read_archive))

    def _hint(self) -> Steps[str]:
        matches, parent = self.matches, self.matches.parent
        if not matches.query:
            return f", since none matches {matches.written[0]}"
        which = readable_by(parent.owner, parent.owner_group)
        if key := (yield from unknown_key(self.db.read, matches.patterns, which, matches.query.keys)):
            return f", and no file of InputData has {key}"
        return f", since none matches InputDataQuery, {matches.query.brief}"

    def _fail(self, seen: Progress, finding: Finding, stale_id: int = 0) -> None:
        """It comes back by itself if the job that is at fault runs again."""
        parent = self.matches.parent

        def fail(ledger: Ledger) -> bool:
            tx = ledger.tx
            if finding.is_outdated(tx) or (stale_id and not any(stale_reads(tx, self.matches, [stale_id]))):
                return False
            self.rows.advance(ledger, is_busy=False, due_at=None)
            ledger.signal(finding.wakes)
            ledger.watch(parent, [job_subject(stale_id)] if stale_id else finding.subjects)
            return True

        if not self.growth.refuse(seen, finding.reason, fail):
            raise Overtaken
