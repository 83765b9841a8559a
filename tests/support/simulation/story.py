"""Users, operators, pilots and the clock act at random, and note what they were told."""

import contextlib
import hashlib
import random
from collections import defaultdict
from dataclasses import dataclass, field

from dirac_wms.core.errors import Conflict, NotFound, StaleAttempt, Unavailable
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.core.states import FINAL
from dirac_wms.db import tables
from dirac_wms.services.control.commands import Resume, Suspend
from dirac_wms.services.control.service import Hold, Kill, Modify, Release, Reschedule
from dirac_wms.services.redo.mending import Wish
from dirac_wms.wire.messages import LEVEL
from tests.support.archive import delete
from tests.support.checkpoints import SAVING, resume, save
from tests.support.services import ANA, BOB, LEASE, OPERATOR, TRUE, ScriptedPilot, inline, open_ce, sized
from tests.support.simulation import open_ended
from tests.support.simulation.servers import Crash, Saboteur, Server

SETTINGS = {
    "archive_after_seconds": 2 * LEASE,
    "sandbox_retention_seconds": 5 * LEASE,
    "quarantine_failures": 2,
    "quarantine_seconds": LEASE,
    "campaign_failure_limit": 2,
}
LEAVES, FAN_IN = 3, 2
JDLS = [
    f"Splittable = true; NbEvents = {LEAVES}; EventsPerJob = 1; MergeFanIn = {FAN_IN};"
    " MinSuccessFraction = 0.5; Speculate = true;",
    'Parameters = 5; MaxRunning = 2; Colour = "red"; Speculate = true;',
    'RetryCount = 1; ShallowRetryCount = 1; Colour = "red"; CheckpointFiles = "s"; CheckpointExitCode = 85;',
    'Type = "DAG"; Nodes = [a = [Parameters = 2]; b = [description = []]]; Dependencies = {{a, b}};',
    "DependsOn = {LAST}; Parameters = 2;",
    'InputData = {"FILE"};',
    "",
]
# Every other round of JDLS has this in place of the first. By position, each merge's inputs.
COMBINED = (
    'Parameters = {2, 1}; Splittable = true; NbEvents = "%s"; EventsPerJob = 1; MinSuccessFraction = 0.5;'
)
COMBINED_INPUTS = {3: [0, 1], 4: [2]}
# The other rounds have this in place of the last, and extend it.
SAMPLE = (
    'Splittable = true; NbEvents = 4; MinSuccessFraction = 0.5; Arguments = "%(FirstEvent)s %(NbEvents)s";'
)
BAN = 'Colour =!= "red"'
ENDINGS = [
    *[{"outcome": "succeeded"}] * 8,
    *({"outcome": outcome} for outcome in ("failed", "lost", "evicted", "returned")),
    {"outcome": "evicted", "message": "The pilot's time ran out"},
    *[{"outcome": "failed", "limit": "memory", "memory_mb": 150}] * 2,
]


def mark(job, attempt):
    """An attempt's output."""
    return f"{job}.{attempt}".encode()


@dataclass
class Witness:
    """What those outside the servers know."""

    acknowledged: dict = field(default_factory=dict)  # job ids, by request
    extensions: dict = field(default_factory=dict)  # likewise, by the request that they extend
    unextended: set = field(default_factory=set)  # requests whose job had failed by then
    reported: dict = field(default_factory=dict)  # by attempt, its final report
    delivered: set = field(default_factory=set)  # attempts whose final report was answered
    merged: dict = field(default_factory=dict)  # by attempt of a merge, what it was given
    answered_at: dict = field(default_factory=lambda: defaultdict(list))  # by pilot
    arguments: dict = field(default_factory=dict)  # by attempt, those that it was given
    versions: dict = field(default_factory=dict)  # by job and version, the arguments of an answered mend
    oldest: dict = field(default_factory=dict)  # by job, the version of its last answered `mend --all`
    outages_ended_at: list = field(default_factory=list)


class Story:
    def __init__(self, world, seed):
        self.world, self.chance, self.witness, self.trace = world, random.Random(seed), Witness(), []
        world.archive.read(lambda tx: None)
        # The second was sized for its jobs, and the last is on a bad node.
        batch = open_ce("ce", pilot_level=LEVEL, **sized(cores=16, memory_mb=16000))
        self.pilots = [world.pilot(2), ScriptedPilot(world, "B", batch, Size(2, 2000)), world.pilot(2)]
        self.saboteur = Saboteur(self.chance, self.trace)
        self.saboteur.overtake = self._overtake
        self.servers = [Server(world, self.saboteur) for _ in range(2)]
        self.requests, self.files, self._sent, self._answered, self._calling = [], [], [], [], None
        self.stream = open_ended.Stream(self)
        self._acts = [
            *(self.stream.arrive, self.stream.close),
            *[self.work] * 8,
            *[self.do_duties] * 7,
            *[self.command, self.pass_time] * 3,
            *[self.submit, self.suspend, self.steer] * 2,
            *(self.mend, self.hurry, self.thaw),
            *(self.deliver_late, self.repeat, self.outgrow, self.start, self.put, self.delete, self.outage),
        ]

    def step(self, wishes=()):
        """Half of the time it does something that may bring one of `wishes` about."""
        ways = {
            "Suspended": [self.suspend],
            "expired": [self.pass_time],
            "closed": [self.stream.arrive, self.stream.close, self.do_duties],
            "mended": [self.mend, self.hurry],
            "returned from the archive": [self.retire, self.mend],
            "merged": [self.hurry],
            "fenced": [self.thaw],
            "overtaken": [self.straggle],
            "checkpoint": [self.straggle],
            "outgrown": [self.run_out_of_memory],
            "preempted": [self.outgrow],
            "why limit": [self.steer],
            "archive/moving": [self.retire],
            "archive/sealing": [self.retire],
            "archived": [self.retire],
            "control/service": [self.command],
            "optimizer/splitter": [self.submit, self.do_duties],
            "optimizer/queue_assignment": [self.outgrow],
            "optimizer/optimizer": [self.submit, self.do_duties],
            "receiver/service": [self.submit],
        }
        acts = [act for wish in sorted(wishes) for act in ways.get(wish, [self.work, self.do_duties])]
        if not acts or self.chance.random() < 0.5:
            acts = self._acts
        self.servers.sort(key=lambda _: self.chance.random())
        self.saboteur.is_on = True
        has_work = sum(job.state not in FINAL for job in self.world.rows(tables.jobs)) > 6
        self._act(self.chance.choice(acts if has_work else [self.submit, self.do_duties]))
        self.saboteur.is_on = False
        self.world.wms = self.servers[0].wms

    def _act(self, act):
        self.trace.append(act.__name__)
        self.world.wms = self.servers[0].wms
        with contextlib.suppress(Crash, Unavailable):
            act()

    def _overtake(self):
        wms, self.saboteur.is_on = self.world.wms, False
        self.servers.reverse()
        self._act(self.chance.choice([self.do_duties, self.do_duties, self.command, self.work]))
        self.servers.reverse()
        self.world.wms, self.saboteur.is_on = wms, True

    # The servers and the clock

    def do_duties(self):
        """Each that fails is left for a later pass, and a server that dies is started again."""
        for number in self.chance.sample(range(len(self.world.wms.duties)), len(self.world.wms.duties)):
            with contextlib.suppress(Crash, Unavailable):
                duty = self.servers[0].wms.duties[number]
                duty.run_once() and duty.run_once()

    def pass_time(self):
        """For long enough that the pilots which don't call lose their leases."""
        calling = [pilot for pilot in self.pilots if self.chance.random() < 0.7]
        self._pass(self.chance.choice([1, 5]), calling)

    def _pass(self, quarters, calling):
        for _ in range(quarters):
            self.world.now += LEASE / 4
            for act in (*(lambda p=p: self.sync(p, free=False) for p in calling), self._keep_leases):
                self.world.wms = self.servers[0].wms
                with contextlib.suppress(Crash, Unavailable):
                    act()

    def _keep_leases(self):
        self.world.wms.lease_keeper.run_once()

    def outage(self):
        self.world.now += 2 * LEASE
        self.witness.outages_ended_at.append(self.world.now)
        self._keep_leases()

    # Users and operators

    def submit(self):
        """A request that got no answer is repeated, and sometimes one that did."""
        known = self.witness.acknowledged
        again = [
            request for request in self.requests if request[0] not in known or self.chance.random() < 0.03
        ]
        if not again:
            name, kind = f"job{len(self.requests)}", JDLS[len(self.requests) % len(JDLS)]
            kind = COMBINED if len(self.requests) % (2 * len(JDLS)) == len(JDLS) else kind
            kind = SAMPLE if len(self.requests) % (2 * len(JDLS)) == len(JDLS) - 1 else kind
            caller = BOB if "LAST" not in kind and self.chance.random() < 0.25 else ANA
            own = [known[name] for name, _, owner in self.requests if owner is ANA]
            if "FILE" in kind:
                self.files.append((f"/users/{caller.owner}/{name}", caller))
                kind = kind.replace("FILE", self.files[-1][0])
            kind = kind.replace("LAST", str(own[-1])) if own else kind.replace("DependsOn = {LAST};", "")
            self.requests.append((name, f'{TRUE} JobName = "{name}"; Memory = 100; {kind}', caller))
        self.send(*(again or self.requests)[-1])

    def send(self, name, jdl, caller):
        job = self.world.submit(jdl, caller, settle=False, request_id=name)
        assert self.witness.acknowledged.setdefault(name, job) == job, "promise 1: a request gave two jobs"
        with contextlib.suppress(Conflict):
            self.world.submit(f"{jdl} Priority = 2;", caller, settle=False, request_id=name)
            raise AssertionError("promise 1: a request id was taken with other content")
        if SAMPLE in jdl and name not in self.witness.unextended:
            try:
                more = self.world.wms.extender.extend(caller, job, 2, f"{name}+")["job"]["JobID"]
            except Conflict:
                assert name not in self.witness.extensions, "promise 1: a repeated request was refused"
                self.witness.unextended.add(name)
            else:
                assert self.witness.extensions.setdefault(name, more) == more, "promise 1: extended twice"

    def command(self):
        kind = self.chance.choice([Kill, Hold, Release, Release, Reschedule, Reschedule, Modify, Resume])
        options = {"changes": {"Priority": str(self.chance.randrange(3))}} if kind is Modify else {}
        if job := self._some_job(kind.applies_to):
            self.trace.append(f"  {kind.__name__} {job}")
            self.world.command(kind, job, caller=OPERATOR, **options)

    def mend(self):
        """Often of an archived job. One that gets no answer is left for the servers to finish."""
        known, live = self.witness.acknowledged, {job.id for job in self.world.rows(tables.jobs)}
        answered = [request for request in self.requests if request[0] in known and SAMPLE not in request[1]]
        archived = [request for request in answered if known[request[0]] not in live]
        if not answered:
            return
        name, jdl, caller = self.chance.choice(self.chance.choice([archived or answered, answered]))
        job, word, is_for_all = known[name], f"mend{len(self.trace)}", self.chance.random() < 0.5
        self.trace.append(f"  {job} {'--all' if is_for_all else '--failed'}")
        with contextlib.suppress(Conflict):
            answer = self.world.wms.mender.mend(
                caller, job, Wish(f'{jdl} Arguments = "{word}";', is_for_all, {}, word)
            )
            self.witness.versions[job, answer["Version"]] = [word]
            if is_for_all and answer["Done"]:
                self.witness.oldest[job] = answer["Version"]

    def suspend(self):
        self.start()
        if job := self._some_job({"Running"}):
            self.world.command(Suspend, job, caller=OPERATOR)

    def delete(self):
        if job := self._some_job({"Outputready", "Failed", "Killed"}):
            delete(self.world, self.world.status(job).get("ParentID", job), caller=OPERATOR)

    def retire(self):
        """Ends a family, and has it archived."""
        roots = [job.id for job in self.world.rows(tables.jobs) if not job.parent_id]
        if roots[2:]:
            self.world.command(Kill, roots[-1], caller=OPERATOR)
            delete(self.world, roots[-1], caller=OPERATOR)
        self.do_duties()

    def put(self):
        for name, caller in self.files[-1:]:
            with contextlib.suppress(Conflict):
                self.world.put(name, caller=caller)

    def steer(self):
        wms, is_set = self.world.wms, self.chance.random() < 0.6
        if self.chance.random() < 0.5:
            wms.shares.set_limit(owner="ana", max_jobs=self.chance.randrange(1, 4) if is_set else 99)
        else:
            wms.policies.change(OPERATOR, {"Start": BAN * is_set}, site="B")

    def _some_job(self, states):
        found = [job.id for job in self.world.rows(tables.jobs) if job.state in states]
        return found and self.chance.choice(found)

    # Pilots

    def sync(self, pilot, **options):
        call, lossy = pilot.call(**options), self.saboteur.is_on
        self._sent.append(call)
        if lossy and self.chance.random() < 0.05:
            return
        self._calling = pilot if lossy else self._calling
        (reply,) = self.world.wms.match_maker.sync([call])
        assert not isinstance(reply, Exception), reply
        self.witness.answered_at[pilot.id].append(self.world.now)
        self.witness.delivered.update(report.id for report in call.reports if report.event == "ended")
        self._answered.append(call)
        if not lossy or self.chance.random() > 0.15:
            pilot.hear(call, reply)

    def deliver_late(self):
        if self._sent:
            self.world.wms.match_maker.sync([self.chance.choice(self._sent[-20:]), self._sent[-1]])

    def repeat(self):
        """Calls that have been answered and overtaken."""
        last = {call.pilot_id: call for call in self._answered}
        calls = [call for call in self._answered if call.reports and call is not last[call.pilot_id]]
        self.saboteur.is_on, before = False, self.world.rows(tables.history)
        for call in calls[-5:]:
            self.world.wms.match_maker.sync([call])
        assert self.world.rows(tables.history) == before, "promise 3: a repeated report changed a job"

    def start(self):
        pilot = self._some_pilot()
        self.sync(pilot)
        for attempt in self.unended(pilot):
            pilot.reports.append(_report(attempt, "started"))
        self.sync(pilot, free=False)
        return pilot

    def outgrow(self):
        """The payloads meet a PREEMPT that reads a new attribute, so waiting jobs are sorted again."""
        preempt = {"Preempt": f"MemoryUsage > 1000 && X{len(self.trace)} =!= 0 && RemoteWallClockTime > 0"}
        self.world.wms.policies.change(OPERATOR, preempt)
        self.do_duties()
        self.world.wms = self.servers[0].wms
        pilot = self.start()
        used = {"memory_mb": 2000, "cpu_seconds": 1, "wall_seconds": 1}
        self.sync(pilot, usage=[{"job": job, "attempt": number, **used} for job, number in pilot.held])

    def work(self, pilot=None, endings=ENDINGS):
        """A pilot pays no heed to `stop`, so many of its results are stale."""
        pilot = pilot or self._some_pilot()
        for attempt in self.unended(pilot):
            is_unfit = pilot is self.pilots[-1] and self.chance.random() < 0.8
            self.end(pilot, attempt, **{"outcome": "unfit"} if is_unfit else self.chance.choice(endings))
        self.sync(pilot)

    def hurry(self):
        """Gets campaigns as far as their merges."""
        for pilot in self.pilots[:2] * 2:
            self._calling = pilot
            self.work(pilot, [{"outcome": "succeeded"}])
        self.do_duties()

    def thaw(self):
        """A pilot loses its lease, and reports success once others may have its jobs."""
        frozen = self.start()
        others = [pilot for pilot in self.pilots if pilot is not frozen]
        self._pass(5, others)
        self.do_duties()
        for pilot in (*others, frozen):
            self._calling, self.world.wms = pilot, self.servers[0].wms
            self.work(pilot, [{"outcome": "succeeded"}])

    def straggle(self):
        """Without faults, a subjob gets a second attempt. Then, with them, one of the two ends."""
        self.saboteur.is_on, pilots, name = False, self.pilots[:2], f"job{len(self.requests)}"
        self.requests.append((name, f'{SAVING} JobName = "{name}"; Parameters = 2; Speculate = true;', BOB))
        self.send(*self.requests[-1])
        self.world.wms.splitter.run_once()
        self.world.wms.optimizer.run_once()
        late = self.witness.acknowledged[name] + 1
        for turn in range(10):
            for pilot in pilots:
                for attempt in self.unended(pilot):
                    if attempt["job"] == late:
                        pilot.reports.append(_report(attempt, "started"))
                        self._go_on_from_a_checkpoint(pilot.claim(late))
                    else:
                        self.end(pilot, attempt, "succeeded")
                self.sync(pilot)
            if turn and not any(pilot.reports or {job for job, _ in pilot.held} - {late} for pilot in pilots):
                break
        self._pass(1, self.pilots)
        self.world.wms.speculator.run_once()
        for pilot in pilots:
            self.sync(pilot)
        self.saboteur.is_on, self._calling = True, self.chance.choice(pilots)
        self.work(self._calling)

    def run_out_of_memory(self):
        self.work(self.start(), ENDINGS[-1:])

    def end(self, pilot, attempt, outcome, **fields):
        job, number = key = attempt["job"], attempt["attempt"]
        claim = pilot.claim(job)._replace(number=number, key=attempt["key"])
        output = inline(mark(*key))
        self.witness.arguments[key] = attempt["arguments"]
        with contextlib.suppress(StaleAttempt, NotFound):
            if "merge" in attempt:
                items = self.world.wms.stage_in.page(claim, 0)["items"]
                self.witness.merged[key] = [(i["source"], i["sha256"]) for i in items if i["role"] == "data"]
            if "checkpoint" in attempt:
                self._go_on_from_a_checkpoint(claim)
            if self.chance.random() < 0.3:
                self.world.upload(
                    mark(*key), lambda u: self.world.wms.transfers.keep_upload(claim, "output", u)
                )
                output = {"sha256": hashlib.sha256(mark(*key)).hexdigest()}
        if outcome not in ("returned", "unfit"):
            fields |= {
                "exit_code": int(outcome != "succeeded"),
                "wall_seconds": 9,
                "cpu_seconds": number + job / 64,
            }
        self.witness.reported[key] = _report(
            attempt, "ended", outcome=outcome, files={"output": output}, **fields
        )
        pilot.reports.append(self.witness.reported[key])

    def _go_on_from_a_checkpoint(self, claim):
        """A checkpoint lists the attempts that led to it."""
        earlier = (resume(self.world, claim) or b"checkpoint").split()
        if claim.number % 3:
            save(self.world, claim, b" ".join([*earlier, mark(claim.job_id, claim.number)]), len(earlier))

    def unended(self, pilot):
        return [attempt for key, attempt in pilot.held.items() if key not in self.witness.reported]

    def _some_pilot(self):
        """What overtakes a pilot's call is never that pilot."""
        if self.saboteur.is_on:
            self._calling = self.chance.choice(self.pilots)
            return self._calling
        return self.chance.choice([pilot for pilot in self.pilots if pilot is not self._calling])


def _report(attempt, event, **fields):
    return {name: attempt[name] for name in ("job", "attempt", "key")} | {"event": event, **fields}
