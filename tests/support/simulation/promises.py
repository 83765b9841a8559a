"""The first ten promises of docs/developers/promises.md, as checks that hold after every step of a story."""

import hashlib
from collections import Counter

import pytest

from dirac_wms.core.campaigns.merging import MergeTree
from dirac_wms.core.errors import NotFound, NotPermitted, StaleAttempt
from dirac_wms.core.states import FINAL, LEASED
from dirac_wms.db import tables
from dirac_wms.db.tables import archive_tables, policy_tables
from dirac_wms.db.tables.share_tables import reservations
from dirac_wms.services.control.service import Kill
from dirac_wms.services.jobdb.jobs import Job
from tests.support.archive import archived_rows
from tests.support.services import ANA, BOB, LEASE, OPERATOR, last_attempt, select
from tests.support.simulation.story import BAN, COMBINED, COMBINED_INPUTS, FAN_IN, LEAVES, SAMPLE, mark

_WHY = {"Held": {"hold"}, "Rescheduled": {"retry"}, "Ready": {"preparing", "dependency", "missing_data"}}


class Books:
    """Both databases at one moment. While a job is in both, the Job DB has the say."""

    def __init__(self, world):
        def rows(table, *key):
            live = world.rows(table)
            found = {
                tuple(getattr(row, name) for name in key): row for row in archived_rows(world, table) + live
            }
            return {key if key[1:] else key[0]: row for key, row in found.items()}, live

        self.jobs, self.live = rows(tables.jobs, "id")
        self.attempts, _ = rows(tables.attempts, "job_id", "number")
        self.results, _ = rows(tables.results, "job_id", "number")
        self.history, _ = rows(tables.history, "id")
        self.limit = next((each["MaxJobs"] for each in world.wms.overview.limits(OPERATOR)), None)
        self.has_ban = any(each["Value"] == BAN for each in world.wms.policies.records(OPERATOR))
        self.leased = [job for job in self.live if job.state in LEASED and job.kind != "parent"]
        self.leased += [job for job in self.leased if job.second_attempt]  # once for each open attempt


class Auditor:
    def __init__(self, story):
        self._world, self._witness, self._story = story.world, story.witness, story
        self._now = self._before = Books(story.world)
        self.seen = set()  # what has happened at all

    def check(self):
        self._world.now += 1 / 64  # a report ends just before now
        self._before, self._now = self._now, Books(self._world)
        self.p1_submissions_are_kept()
        now = self._now
        changed = [job for job in now.jobs.values() if job != self._before.jobs.get(job.id)]
        gone = {job.id for job in self._before.live} - {job.id for job in now.live}
        sample = self._story.chance.sample(sorted(now.jobs), min(len(now.jobs), 1))
        watched = [now.jobs[job] for job in sorted({*(job.id for job in changed), *gone, *sample})]
        self.p2_one_result_stands()
        self.p3_only_an_attempts_own_word_counts()
        self.p4_only_accepted_output_is_published(watched)
        self.p5_changes_commit_whole()
        self.p6_no_lease_ends_early()
        self.p7_reasons_are_true(watched)
        self.p8_merges_hold_each_input_once()
        self._story.stream.check(now.jobs)
        self.seen.update(["closed"] * self._story.stream.has_closed)
        self.p9_attempts_are_counted_once()
        self.p10_others_are_refused(sample)
        self.limits_and_policies_bind()
        self.final_states_stand()
        self.versions_are_true()
        self.only_open_attempts_save_checkpoints()
        self.seen.update(job.state for job in changed)
        self.seen.update(attempt.outcome for attempt in now.attempts.values())
        self.seen.update("preempted" for a in now.attempts.values() if "Evicted by" in (a.message or ""))
        self.seen.update("archived" for _ in gone)
        self.seen.update("quarantined" for _ in self._world.rows(policy_tables.quarantines))

    def versions_are_true(self):
        now, witness = self._now, self._witness
        for key, arguments in witness.arguments.items():
            job, version = now.jobs[key[0]], now.attempts[key].version
            if job.kind == "job" and SAMPLE not in self._jdl(job):
                assert bool(arguments) == (version > 1)
                assert arguments == witness.versions.get((job.parent_id or job.id, version), arguments)
        for job in (job for job in now.jobs.values() if job.kind == "job"):
            if job.state == "Outputready" or job.state in LEASED:
                assert job.version == now.attempts[job.id, job.attempts].version
                assert job.version >= witness.oldest.get(job.parent_id or job.id, 1), "an old result stands"
                self.seen.update(["mended"] * (job.version > 1 and job.state == "Outputready"))
        for parent in (row for row in self._world.rows(tables.progress) if row.versions):
            own = (job for job in now.jobs.values() if job.parent_id == parent.job_id)
            counted = Counter(dict(enumerate(map(int, parent.versions.split(",")), 1)))
            assert counted == Counter(job.version for job in own if job.state == "Outputready")
        if {job.id for job in now.live} & self._before.jobs.keys() - {job.id for job in self._before.live}:
            self.seen.add("returned from the archive")

    def final_states_stand(self):
        """Only `reschedule` revives a job, by itself or through the Dependency Checker."""
        last = {}
        for _, row in sorted(self._now.history.items()):
            if last.get(row.job_id) in FINAL and row.state == "Rescheduled":
                assert row.source in ("User", "Operator", "DependencyCheck"), row
            last[row.job_id] = row.state

    def only_open_attempts_save_checkpoints(self):
        """And each job holds its last one, until it succeeds or is archived."""
        savings = ((row, Job.from_row(row).learning.saving) for row in self._now.live)
        # One of an older version is held until the next attempt asks for it.
        standing = {row.id: s.last for row, s in savings if s and s.last and s.last.attempt > row.booked}
        for job, last in standing.items():
            assert self._now.jobs[job].state != "Outputready"
            assert last.saved_at <= (self._now.attempts[job, last.attempt].closed_at or last.saved_at)
            self.seen.add("checkpoint")
        held = {}
        for hold in self._world.rows(archive_tables.holds):
            with self._world.wms.store.open(hold.sha256) as file:
                if (words := file.read().split())[0] == b"checkpoint":
                    assert held.setdefault(hold.job_id, words[1:]) == words[1:]
        assert {job: (len(marks), marks[-1]) for job, marks in held.items()} == {
            job: (last.serial, mark(job, last.attempt)) for job, last in standing.items()
        }

    def p1_submissions_are_kept(self):
        first = {job.name: job.id for _, job in sorted(self._now.jobs.items())[::-1] if not job.parent_id}
        assert self._witness.acknowledged.items() <= first.items()
        for job in self._before.jobs.values():
            assert job.id in self._now.jobs
            same = self._now.jobs[job.id]
            assert (same.name, same.parent_id, same.position) == (job.name, job.parent_id, job.position)

    def p2_one_result_stands(self):
        accepted = {key for key, attempt in self._now.attempts.items() if attempt.outcome == "succeeded"}
        jobs = {job.id: job for job in self._now.jobs.values() if job.kind != "parent"}
        share_state = {(job.id, job.attempts) for job in jobs.values() if job.state == "Outputready"}
        assert share_state <= accepted
        # Only a merge or a mended job is redone after a success, and its old result then stands no longer.
        for job in (jobs[job] for job, _ in accepted - share_state):
            assert job.kind == "merge" or self._now.jobs[job.parent_id or job.id].version > 1

    def p3_only_an_attempts_own_word_counts(self):
        now, reported = self._now, self._witness.reported
        for key, attempt in now.attempts.items():
            if attempt.outcome in ("succeeded", "failed", "returned"):
                assert reported.get(key, {}).get("outcome") == attempt.outcome
            if (before := self._before.attempts.get(key)) and before.closed_at:
                assert attempt.closed_at == before.closed_at
        for key, result in now.results.items():
            assert result.cpu_seconds == reported[key].get("cpu_seconds", 0)
            successor = now.attempts.get((key[0], key[1] + 1))
            is_late = key not in self._before.results and successor and not successor.closed_at
            if is_late and now.attempts[key].outcome == "lost" and reported[key]["outcome"] == "succeeded":
                self.seen.update(["fenced"] * ("lease ran out" in now.attempts[key].message))
        # Archiving waits for a late report, but not for ever.
        live = {job.id for job in now.live} - {job.id for job in archived_rows(self._world, tables.jobs)}
        for key in self._witness.delivered:
            assert key in now.results or reported[key]["outcome"] == "returned" or key[0] not in live

    def p4_only_accepted_output_is_published(self, jobs):
        for job in (job for job in jobs if job.kind != "parent"):
            last = self._now.attempts.get((job.id, job.attempts))
            try:
                file, _ = self._world.wms.outputs.open(OPERATOR, job.id, "output")
            except NotFound as error:
                # Nobody fetches it, so it never expires.
                assert job.state != "Outputready", error
                continue
            with file:
                assert file.read() == mark(job.id, job.attempts)
            assert job.state in ("Outputready", "Failed") and last.outcome in ("succeeded", "failed")

    def p5_changes_commit_whole(self):
        self._world.check_books()
        assert sorted(self._now.history) == list(range(1, self._world.wms.counters()["history"] + 1))

    def p6_no_lease_ends_early(self):
        for key, attempt in self._now.attempts.items():
            before = self._before.attempts.get(key)
            if "lease ran out" in (attempt.message or "") and not (before and before.closed_at):
                # A call of the same instant may have come just too late.
                calls = [
                    time for time in self._witness.answered_at[attempt.pilot_id] if time != attempt.closed_at
                ]
                times = calls + self._witness.outages_ended_at
                assert not [time for time in times if 0 <= attempt.closed_at - time < LEASE]
                self.seen.add("expired")

    def p7_reasons_are_true(self, jobs):
        for job in (job for job in jobs if job.state not in FINAL):
            answer = self._world.wms.why.job(OPERATOR, job.id)
            assert answer["Status"] == job.state
            if job.kind == "parent":
                assert answer["Causes"]
                continue
            cause = answer["Causes"][0]
            kind = cause["Kind"]
            self.seen.add(f"why {kind}")
            if job.state == "Waiting":
                assert kind not in {"leased", "ended"}.union(*_WHY.values())
            else:
                assert kind in _WHY.get(job.state, {"leased"})
            if kind == "limit":
                # Its room may be kept for a job ahead of it, which a pilot then waits for.
                is_promised = "promised" in cause["Reason"] and self._world.rows(reservations)
                assert is_promised or not all(self._has_room(job, 1))
            if kind == "dependency" and answer["Settled"]:
                done = {other.id for other in self._now.jobs.values() if other.state == "Outputready"}
                assert set(cause["WaitsForJobs"]) - done
            if kind == "missing_data" and answer["Settled"]:
                assert set(cause["WaitsForFiles"]) - {
                    file.name for file in self._world.rows(tables.catalogue)
                }
            if job.state == "Waiting" and any(site["Eligible"] for site in cause["Sites"]):
                assert all(self._has_room(job, 1))

    def p8_merges_hold_each_input_once(self):
        jobs = self._now.jobs
        for merge in (job for job in jobs.values() if job.kind == "merge" and job.state == "Outputready"):
            family = {job.position: job for job in jobs.values() if job.parent_id == merge.parent_id}
            is_of_value = COMBINED in self._jdl(merge)
            under = COMBINED_INPUTS.get if is_of_value else MergeTree(LEAVES, FAN_IN).inputs
            is_of_sample = SAMPLE in self._jdl(merge)
            inputs = self._sample_under(merge) if is_of_sample else [family[n] for n in under(merge.position)]
            assert all(job.state in FINAL for job in inputs)
            assert self._witness.merged[merge.id, merge.attempts] == [
                (f"job:{job.id}", hashlib.sha256(mark(job.id, job.attempts)).hexdigest())
                for job in inputs
                if job.state == "Outputready"
            ]
            self.seen.add("merged")

    def _sample_under(self, merge):
        """The subjobs of its part and of those before, which have each event once."""
        jobs = self._now.jobs
        name = jobs[merge.parent_id].name
        parts = {job.id for job in jobs.values() if job.name == name and job.kind == "parent"}
        subjobs = [job for n, job in sorted(jobs.items()) if n < merge.id and job.parent_id in parts]
        subjobs = [job for job in subjobs if job.kind != "merge"]
        words = (self._world.wms.outputs.task(OPERATOR, job.id).command.split() for job in subjobs)
        events = [n for _, first, count in words for n in range(int(first), int(first) + int(count))]
        assert events == list(range(4 if merge.parent_id == min(parts) else 6))
        return subjobs

    def p9_attempts_are_counted_once(self):
        now, before = self._now, self._before
        assert before.history.items() <= now.history.items() and before.results.items() <= now.results.items()
        assert Counter(job for job, _ in now.attempts) == +Counter(
            {j.id: last_attempt(j) for j in now.jobs.values()}
        )
        assert now.attempts.keys() >= {key for pilot in self._story.pilots for key in pilot.held}
        total = self._world.wms.accounting.report(OPERATOR)["Total"]
        assert total["Attempts"] == sum(bool(attempt.closed_at) for attempt in now.attempts.values())
        assert total["CPUSeconds"] == pytest.approx(
            sum(r.cpu_seconds for r in now.results.values()), abs=0.001
        )

    def p10_others_are_refused(self, ids):
        world, wms = self._world, self._world.wms
        for job in ids:
            other = BOB if self._now.jobs[job].owner == "ana" else ANA
            for intrude in (
                lambda: world.command(Kill, job, caller=other),  # noqa: B023
                lambda: wms.outputs.records(select(job, caller=other)),  # noqa: B023
                lambda: wms.why.job(other, job),  # noqa: B023
            ):
                with pytest.raises(NotPermitted):
                    intrude()
        # One attempt's key opens no other attempt.
        held = [pilot.claim(job) for pilot in self._story.pilots for job, _ in pilot.held]
        if len(set(held[:2])) == 2:
            with pytest.raises((NotPermitted, StaleAttempt)):
                wms.transfers.check_upload(held[0]._replace(key=held[1].key), "stdout")

    def limits_and_policies_bind(self):
        now, before = self._now, self._before
        for job in now.leased:
            if (
                job.id,
                number := job.numbered if job.second_attempt else job.attempts,
            ) not in before.attempts:
                assert all(self._has_room(job, 0))
                is_red = "red" in self._jdl(job)
                is_at_b = now.attempts[job.id, number].pilot_id == self._story.pilots[1].id
                assert not (is_red and now.has_ban and before.has_ban and is_at_b)

    def _has_room(self, job, more):
        """Under the owner's limit, and under its parent's MaxRunning."""
        leased, limit = self._now.leased, self._now.limit
        if job.owner == "ana" and limit is not None and (more or limit == self._before.limit):
            yield sum(other.owner == "ana" for other in leased) + more <= limit
        if "MaxRunning" in self._jdl(job):
            yield sum(other.parent_id == job.parent_id for other in leased) + more <= 2

    def _jdl(self, job):
        name = self._now.jobs[job.parent_id or job.id].name
        return next(jdl for request, jdl, _ in self._story.requests if request == name)
