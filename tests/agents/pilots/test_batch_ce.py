"""A batch CE's rules, with a scripted batch system and a clock that the test moves."""

import contextlib
import json
import tracemalloc
from collections import Counter

import pytest

from dirac_wms.agents.batch.base import BatchSystem, NoOptions, State, Status, new_name
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.stuck import STUCK_SECONDS
from dirac_wms.agents.outbox import Outbox
from dirac_wms.agents.pilots.batch_ce import BatchCe
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import AgentState, PilotEntry, Record
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Unreachable

ENDPOINT = Endpoint("http://127.0.0.1:1", "token")


class Scripted(BatchSystem[NoOptions]):
    options_type = NoOptions

    def __init__(self, settings):
        super().__init__(settings)
        self.states, self.jobs, self.faults, self.asked = {}, {}, {}, Counter()
        self.others_queued, self.log, self.reason = 0, None, ""
        self.stuck, self.longest, self.name = False, 0, ""

    def _do(self, what):
        self.asked[what] += 1
        if what in self.faults:
            raise self.faults[what]

    def submit(self, job):
        self._do("submit")
        self.jobs[job.name], self.states[job.name] = job, State.QUEUED
        self._do("reply")
        return f"id-{job.name}"

    def status(self, jobs):
        self._do("status")
        return [
            Status(self.states[job.name], f"id-{job.name}", self.name, self.reason, stuck=self.stuck)
            if job.name in self.states
            else Status(State.MISSING)
            for job in jobs
        ]

    def cancel(self, jobs):
        self._do("cancel")
        self.states |= {job.name: State.ENDED for job in jobs}

    def count_queued(self):
        self._do("load")
        return self.others_queued + list(self.states.values()).count(State.QUEUED)

    def count_cpus(self):
        return 1000

    def longest_seconds(self):
        self._do("longest")
        return self.longest

    def events(self):
        events, self.log = self.log, None if self.log is None else []
        return events

    def fetch_log(self, job):
        self._do("fetch_log")
        return "loading\nno such module\n"

    def clean(self, jobs):
        self._do("clean")

    preview = check_access = None


class Rig:
    """It plays the agent and the server."""

    def __init__(self, ledger, **settings):
        self.ledger, self.now, self.made = ledger, 0.0, 0
        self.system = Scripted(CeSettings(**{"type": "slurm", "submissions_per_minute": 6000} | settings))
        self.called, self.ended, self.told = set(), {}, {}
        self.restart()

    def restart(self):
        """As after a reboot, when the monotonic clock starts anew."""
        booted = self.now
        clocks = (lambda: self.now - booted), (lambda: 1e9 + self.now)
        self.fleet = BatchCe(self.system, self.ledger.folder / "pilot.pyz", lambda: None, *clocks)
        for pilot in self.ledger.entries():
            if pilot.record.name in self.system.jobs and not pilot.record.ended:
                self.fleet.adopt(pilot, unwanted=False)

    def cycle(self, count=1, seconds=30):
        for _ in range(count):
            self.now += seconds
            # The answer about a missing pilot wakes the fleet's thread for another pass.
            if self._pass():
                self._pass()

    def _pass(self):
        self.fleet.work()
        told = self.fleet.take_news()
        for news in told:
            self.told[news.pilot.record.name] = news
            if news.ended:
                self.ended[news.pilot.record.name] = news
            news.on_answer(news.pilot.record.name in self.called)
            if news.on_running:
                news.on_running(False)
        return any(news.on_running for news in told)

    def submit(self, wanted=1000, size=None):
        pilots = []
        for _ in range(min(wanted, self.fleet.room(size))):
            self.made += 1
            pilots.append(self.ledger.add(self.made, "slurm", "slurm", ENDPOINT, new_name(), size=size))
            self.fleet.submit(pilots[-1], "site", ENDPOINT)
        self.cycle(seconds=0)
        return [pilot.record.name for pilot in pilots]

    def set(self, names, state):
        self.system.states |= dict.fromkeys(names, state)

    @property
    def reason(self):
        return self.fleet.advertisement()["reason"]


@pytest.fixture
def rig_with(tmp_path):
    def make(**settings):
        rig = Rig(ledger, **settings)
        assert not rig.fleet.advertisement()["available"]
        rig.cycle()
        return rig

    with contextlib.closing(AgentState(tmp_path)) as ledger:
        yield make


@pytest.mark.parametrize(
    ("cpus", "queued", "ratio", "room"),
    [
        (10, 0, 0.3, 3),
        (10, 2, 0.3, 1),
        (10, 3, 0.3, 0),
        (2, 0, 0.3, 1),
        (2, 1, 0.3, 0),
        (10, 0, 0, 1),
        (10, 9, 1, 1),
    ],
)
def test_it_is_available_with_an_empty_or_short_queue(rig_with, cpus, queued, ratio, room):
    rig = rig_with(total_cpus=cpus, max_queued_ratio=ratio)
    rig.system.others_queued = queued
    rig.cycle(10)
    assert rig.fleet.advertisement()["available"] == bool(room)
    assert len(rig.submit()) == room
    assert rig.reason == f"Its queue has {queued + room} waiting for {cpus} CPUs"


def test_the_caps_on_queued_pilots_and_on_all(rig_with):
    rig = rig_with(max_queued_pilots=3, max_pilots=5)
    first = rig.submit()
    assert (len(first), "max_queued_pilots" in rig.reason) == (3, True)
    rig.set(first, State.RUNNING)
    rig.cycle()
    assert (len(rig.submit()), "max_pilots" in rig.reason) == (2, True)


def test_the_rate_allows_a_short_burst(rig_with):
    rig = rig_with(submissions_per_minute=30)
    assert (len(rig.submit()), rig.fleet.pause_seconds) == (5, 2)
    rig.cycle(seconds=4)
    assert len(rig.submit()) == 2


def test_the_pilot_knows_a_lifetime_within_its_wall_time(rig_with):
    rig = rig_with(lifetime_seconds=3600, slots=4, memory_mb=900)
    job = rig.system.jobs[rig.submit(1)[0]]
    told = json.loads(job.files[1].read_text())
    assert (job.cores, job.memory_mb, told["cores"], told["memory_mb"]) == (4, 900, 4, 900)
    assert 3000 < rig.fleet.advertisement()["seconds"] < told["lifetime_seconds"] < job.seconds == 3600


@pytest.mark.parametrize("trouble", ["unknown state", "time-out"])
def test_pilots_in_doubt_stay_alive_and_count(rig_with, trouble):
    rig = rig_with(max_pilots=2)
    pilots = rig.submit()
    if trouble == "time-out":
        rig.system.faults["status"] = Uncertain("squeue gave no answer")
    rig.set(pilots, State.UNKNOWN)
    rig.cycle(20)
    assert (rig.ended, rig.fleet.room()) == ({}, 0)


def test_only_two_clean_misses_in_a_row_end_a_pilot(rig_with):
    rig = rig_with()
    (pilot,) = rig.submit(1)
    for _ in range(3):
        rig.set([pilot], State.RUNNING)
        rig.cycle()
        del rig.system.states[pilot]
        rig.cycle()
    rig.system.faults["status"] = BatchError("down")
    rig.cycle(3)
    assert (rig.ended, rig.reason) == ({}, "down")
    rig.system.faults.clear()
    rig.cycle()
    assert (rig.ended[pilot].sure, rig.ended[pilot].final) == (False, True)


class Calls:
    """A connection to a server at which every pilot has called."""

    def __init__(self):
        self.running, self.down = True, False

    def call(self, operation, params):
        if operation == "updatePilots":
            assert not any(update["ended"] and update["sure"] for update in params["updates"])
            return [True] * len(params["updates"])
        if operation == "putPilotLog":
            return True
        assert operation == "listPilots"
        if self.down:
            raise Unreachable("down")
        seen = {"State": "running" if self.running else "ended", "WorkerNode": "node", "Reason": ""}
        return [{"PilotID": each, **seen} for each in params["ids"]]


def test_a_missing_pilot_keeps_its_place_and_files_while_the_server_has_it_running(rig_with):
    rig = rig_with(max_pilots=1)
    rig.submit()
    rig.system.states.clear()
    outbox, calls = Outbox(ENDPOINT, rig.ledger), Calls()

    def cycle(count):
        for _ in range(count):
            rig.now += 30
            rig.fleet.work()
            for news in rig.fleet.take_news():
                outbox.add(news)
            with contextlib.suppress(Unreachable):
                outbox.send(calls)

    for calls.running, calls.down in ((True, False), (False, True)):
        cycle(5)
        assert (rig.fleet.room(), rig.system.asked["clean"]) == (0, 0)
        # With no end on record, the next agent would adopt it.
        assert [entry.record.ended for entry in rig.ledger.entries()] == [""]
    calls.down = False
    cycle(2)
    assert (rig.fleet.room(), rig.system.asked["clean"], rig.ledger.entries()) == (1, 1, [])


@pytest.mark.parametrize(
    ("state", "reason"), [(State.QUEUED, "PENDING (JobHeldAdmin)"), (State.UNKNOWN, "state Z")]
)
def test_a_stuck_trial_pilot_is_replaced_after_a_time(rig_with, caplog, state, reason):
    rig = rig_with()
    rig.set(rig.submit(1), State.ENDED)
    rig.cycle(2)
    (pilot,) = rig.submit()
    rig.set([pilot], state)
    rig.system.reason = reason
    rig.cycle(2, STUCK_SECONDS - 1)
    rig.system.faults["status"] = BatchError("down")
    rig.cycle(3)
    assert (rig.system.asked["cancel"], rig.fleet.room()) == (0, 0)
    rig.system.faults.clear()
    rig.cycle(2)
    assert reason in rig.ended[pilot].ended and reason in caplog.text
    assert len(rig.submit()) == 1


def block(rig, reason):
    rig.system.reason, rig.system.stuck = reason, bool(reason)
    rig.cycle()


def test_stuck_pilots_are_explained_at_once_and_replaced_one_at_a_time(rig_with):
    rig = rig_with()
    pilots = rig.submit(2)
    block(rig, "QOSMinGRES")
    assert rig.reason == "Pilot 2 can't start, nor can 1 more: it is blocked (QOSMinGRES)"
    assert rig.fleet.advertisement()["available"]
    assert (rig.told[pilots[0]].waits, rig.told[pilots[0]].stuck) == ("it is blocked (QOSMinGRES)", True)
    pilots += rig.submit(1)
    rig.cycle()
    assert (rig.fleet.room(), rig.ended) == (0, {})
    for ceiling in (1, 2, 4):
        rig.cycle(seconds=STUCK_SECONDS)
        assert 0.7 * ceiling < rig.fleet.pause_seconds <= ceiling
        rig.cycle(2)
        assert all("QOSMinGRES" in rig.ended[each].ended and not rig.ended[each].unneeded for each in pilots)
        pilots = rig.submit()
        assert len(pilots) == 1
        rig.cycle()
    block(rig, "")
    rig.called.update(pilots)
    rig.cycle()
    assert (rig.reason, len(rig.submit(8))) == ("", 8)


def test_a_pilot_that_waits_its_turn_tells_why(rig_with):
    rig = rig_with()
    (pilot,) = rig.submit(1)
    rig.system.reason = "Priority"
    rig.cycle()
    assert (rig.told[pilot].waits, rig.told[pilot].stuck, rig.reason) == ("Priority", False, "")


@pytest.mark.parametrize("given", [0, 7200])
def test_a_pilot_over_a_new_time_limit_is_replaced_at_once_by_a_shorter_one(rig_with, given):
    rig = rig_with(lifetime_seconds=given)
    (pilot,) = rig.submit(1)
    rig.system.longest = 3600
    block(rig, "QOSMaxWallDurationPerJobLimit")
    rig.cycle()
    assert "where 3600 s are allowed" in rig.ended[pilot].ended
    job = rig.system.jobs[rig.submit(1)[0]]
    told = json.loads(job.files[1].read_text())
    assert 3000 < rig.fleet.advertisement()["seconds"] < told["lifetime_seconds"] < job.seconds == 3600


def test_a_given_lifetime_stands_until_the_system_objects_to_the_time(rig_with):
    rig = rig_with(lifetime_seconds=7200)
    rig.system.longest, asked = 3600, []
    for refusal in ("Invalid account", "Requested time limit is invalid"):
        rig.system.faults["submit"] = Rejected(refusal)
        rig.submit(1)
        rig.system.faults.clear()
        rig.cycle()
        (pilot,) = rig.submit(1)
        asked.append(rig.system.jobs[pilot].seconds)
        rig.called.add(pilot)
        rig.cycle()
    assert asked == [7200, 3600]


def test_the_time_limit_is_read_again_and_kept_while_it_cannot_be(rig_with):
    rig, asked = rig_with(), []
    for rig.system.longest, faults in ((3600, {}), (600, {"longest": BatchError("down")}), (7200, {})):
        rig.system.faults = faults
        rig.cycle(21)
        asked.append(rig.system.jobs[rig.submit(1)[0]].seconds)
    assert asked == [3600, 3600, 7200]


def test_an_event_log_does_not_hide_why_a_new_pilot_waits(rig_with):
    rig = rig_with()
    rig.system.log = []
    rig.submit(1)
    block(rig, "BadConstraints")
    rig.cycle(2)
    assert "BadConstraints" in rig.reason


def test_an_id_that_is_now_a_strangers_is_not_followed(rig_with):
    rig = rig_with()
    pilots = rig.submit(1)
    rig.system.name = "strangers"
    rig.cycle(3)
    assert (list(rig.ended), rig.system.asked["cancel"]) == (pilots, 0)


def test_a_pilot_that_outlives_its_cancellation_is_cancelled_again(rig_with):
    rig = rig_with()
    pilots = rig.submit(1)
    rig.system.cancel = lambda jobs: None
    for _ in range(3):
        rig.fleet.note_surplus({None: 1})
        rig.cycle()
    assert not rig.ended[pilots[0]].final
    del rig.system.cancel
    rig.cycle(11)
    assert (rig.system.asked["cancel"], rig.ended[pilots[0]].final) == (1, True)


@pytest.mark.parametrize(("state", "called"), [(State.QUEUED, False), (State.UNKNOWN, True)])
def test_a_pilot_that_waits_its_turn_or_has_called_has_no_time_limit(rig_with, state, called):
    rig = rig_with()
    pilots = rig.submit(1)
    rig.set(pilots, state)
    rig.system.reason = "load threshold reached"
    rig.called.update(pilots if called else ())
    rig.cycle(5, STUCK_SECONDS)
    assert (rig.system.asked["cancel"], rig.ended) == (0, {})


def test_a_surplus_pilot_in_an_unknown_state_is_cancelled_unless_it_has_called(rig_with):
    rig = rig_with()
    pilots = rig.submit(2)
    rig.set(pilots, State.UNKNOWN)
    rig.called.add(pilots[1])
    for _ in range(4):
        rig.fleet.note_surplus({None: 2})
        rig.cycle()
    assert list(rig.ended) == pilots[:1]


@pytest.mark.parametrize("step", ["clean", "fetch_log"])
@pytest.mark.parametrize("error", [OSError("disk"), KeyError("bug")])
def test_an_unexpected_error_at_a_pilots_end_frees_its_slot(rig_with, step, error):
    rig = rig_with(max_pilots=1)
    pilots = rig.submit()
    rig.called.update(pilots)
    rig.set(pilots, State.ENDED)
    rig.system.faults[step] = error
    rig.cycle()
    assert (list(rig.ended), rig.fleet.room()) == (pilots, 1)


def test_a_pilot_whose_log_a_stop_cuts_short_is_left_for_the_next_agent(rig_with):
    def fetch_log(_):
        rig.fleet.close()
        raise Uncertain("it was ended by signal 9")

    rig = rig_with()
    pilots = rig.submit(1)
    rig.set(pilots, State.ENDED)
    rig.system.fetch_log = fetch_log
    rig.cycle()
    assert [entry.record.ended for entry in rig.ledger.entries()] == [""]
    assert (rig.ended, rig.system.asked["clean"]) == ({}, 0)


@pytest.mark.parametrize(("cycles", "is_removed"), [(3, True), (120, False)])
def test_a_removal_that_fails_is_tried_again_but_not_for_ever(rig_with, cycles, is_removed):
    rig, removed = rig_with(), []
    pilots = rig.submit(1)
    rig.called.update(pilots)
    rig.set(pilots, State.ENDED)
    rig.system.faults["clean"] = Uncertain("no answer")
    rig.cycle(cycles)
    rig.system.clean = removed.extend
    rig.cycle(2)
    assert [job.name for job in removed] == pilots * is_removed


def test_an_unexpected_error_in_a_poll_loses_no_event(rig_with):
    rig = rig_with()
    pilots = rig.submit(2)
    rig.system.log = [Status(State.ENDED, f"id-{pilots[0]}")]
    rig.system.faults["status"] = OSError("disk")
    rig.cycle(seconds=300)
    assert (list(rig.ended), "disk" in rig.reason) == (pilots[:1], True)


@pytest.mark.parametrize(("queued", "sent"), [(0, 3), (2, 1), (50, 0), (None, 0)])
def test_an_old_reading_is_renewed_before_submitting(rig_with, queued, sent):
    rig = rig_with(total_cpus=10)
    if queued is None:
        rig.system.faults["load"] = BatchError("down")
    else:
        rig.system.others_queued = queued
    rig.cycle(2)
    assert len(rig.submit()) == 3
    assert (rig.system.asked["submit"], len(rig.ended)) == (sent, 3 - sent)
    assert (rig.fleet.room(), rig.fleet.pause_seconds) == (0, 0)


def test_deaths_at_start_pause_it_until_a_pilot_calls(rig_with):
    rig = rig_with()
    pilots = rig.submit(8)
    for ceiling in (1, 2, 4, 8):
        rig.set(pilots, State.ENDED)
        rig.cycle()
        assert 0.7 * ceiling < rig.fleet.pause_seconds <= ceiling
        assert (rig.fleet.room(), rig.reason.endswith("no such module")) == (0, True)
        rig.cycle()
        pilots = rig.submit()
        assert len(pilots) == 1
    rig.called.update(pilots)
    rig.cycle()
    assert len(rig.submit(8)) == 8


def test_a_pilot_that_has_called_is_no_death_at_start(rig_with):
    rig = rig_with()
    pilots = rig.submit(1)
    rig.set(pilots, State.ENDED)
    rig.called.update(pilots)
    rig.cycle()
    assert (list(rig.ended), rig.fleet.pause_seconds, rig.system.asked["clean"]) == (pilots, 0, 1)


def test_a_refusal_stops_the_round_and_is_shown(rig_with):
    rig = rig_with(max_commands=1)
    rig.system.faults["submit"] = Rejected("sbatch: over quota")
    pilots = rig.submit(5)
    assert (set(rig.ended), rig.system.asked["submit"]) == (set(pilots), 1)
    assert rig.reason.endswith("sbatch: over quota")


@pytest.mark.parametrize("lost", ["submit", "reply"])
def test_an_uncertain_submission_is_sought_and_never_repeated(rig_with, lost):
    rig = rig_with()
    rig.system.faults[lost] = Uncertain("sbatch gave no answer")
    (pilot,) = rig.submit(1)
    assert rig.fleet.room() == 0
    rig.cycle(3)
    assert rig.system.asked["submit"] == 1 and rig.fleet.room()
    assert (pilot in rig.ended) == (lost == "submit")
    assert rig.ledger.entries()[0].record.batch_id == ("" if lost == "submit" else f"id-{pilot}")


def test_a_lasting_surplus_is_cancelled_newest_first_with_no_pause(rig_with):
    rig = rig_with()
    pilots = rig.submit(5)
    rig.set(pilots[4:], State.RUNNING)
    for surplus in (2, 0, 2):
        rig.fleet.note_surplus({None: surplus})
        rig.cycle()
    assert rig.ended == {}
    rig.system.faults["cancel"] = BatchError("down")
    for _ in range(4):
        rig.fleet.note_surplus({None: 2})
        rig.cycle()
    rig.system.faults.clear()
    rig.cycle(2)
    assert (set(rig.ended), rig.fleet.pause_seconds) == (set(pilots[2:4]), 0)


def test_an_event_log_saves_most_commands(rig_with):
    rig = rig_with()
    rig.system.log = []
    pilots = rig.submit(2)
    rig.set(pilots, State.RUNNING)
    rig.called.update(pilots)
    rig.cycle()
    rig.system.asked.clear()
    rig.system.log += [
        Status(State.ENDED, f"id-{pilots[0]}"),
        Status(State.ENDED, f"id-{pilots[1]}", "other"),
    ]
    rig.cycle()
    assert (list(rig.ended), rig.system.asked["status"]) == (pilots[:1], 0)
    rig.cycle(30)
    assert (rig.system.asked["status"], rig.system.asked["load"]) == (3, 3)


def test_ten_thousand_adopted_pilots_take_one_command_a_cycle_and_little_memory(tmp_path):
    with contextlib.closing(AgentState(tmp_path)) as ledger:
        rig = Rig(ledger)
        tracemalloc.start()
        try:
            for number in range(10_000):
                name = new_name()
                record = Record(number, "slurm", "slurm", ENDPOINT.url, "", f"id-{name}", name=name)
                rig.fleet.adopt(PilotEntry(tmp_path / name, record), unwanted=False)
                rig.set([name], State.QUEUED)
            rig.cycle(3)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (rig.system.asked["status"], rig.ended, rig.fleet.room()) == (3, {}, 0)
    assert peak < 40e6


def test_one_bad_node_pauses_nothing_and_a_whole_bad_cluster_does(rig_with):
    rig = rig_with()

    def start_on(node, reason="Validation failed: no CVMFS"):
        rig.set(rig.submit(1), State.RUNNING)
        rig.now += 30
        rig.fleet.work()
        for news in rig.fleet.take_news():
            if reason:
                news.on_fault(node, reason)
            news.on_answer(True)
        return rig.reason

    assert [start_on(node) for node in "aaaab"] + [start_on("good", ""), start_on("c"), start_on("d")] == [
        ""
    ] * 8
    assert start_on("e") == "It is paused because a pilot failed: Validation failed: no CVMFS"
    rig.now += 300
    assert (rig.fleet.room(), start_on("good", ""), rig.fleet.room() > 1) == (1, "", True)


def test_every_pilot_that_dies_at_its_start_gets_its_log_home(rig_with):
    rig, logs = rig_with(), {}

    class Recorder:
        def call(self, operation, params):
            if operation == "putPilotLog":
                logs[params["id"]] = params["text"]
                return True
            return [False] * len(params["updates"])

    rig.set(rig.submit(15) + rig.submit(15), State.ENDED)
    rig.now += 30
    rig.fleet.work()
    outbox = Outbox(ENDPOINT, rig.ledger)
    for news in rig.fleet.take_news():
        outbox.add(news)
    outbox.send(Recorder())
    assert logs == dict.fromkeys(range(1, 31), "loading\nno such module\n")
