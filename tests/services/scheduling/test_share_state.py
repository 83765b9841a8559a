"""The Match Maker's copy of the queues stays true, and a match doesn't go through all of them."""

import random
from unittest import mock

import pytest

from dirac_wms.services.control.service import Hold, Kill, Modify, Release
from dirac_wms.services.scheduling.share_state import ShareState
from tests.support.services import ANA, BOB, OPERATOR, TRUE, World
from tests.support.sharing import member, sqlite_only


def picture(share_state, now):
    accounts = share_state.groups | share_state.owners
    return {
        "backlogs": share_state.backlogs,
        "lines": {who: owner.line for who, owner in share_state.owners.items() if owner.line},
        "asking": {name: set(group.members) for name, group in share_state.asking.items()},
        "loads": {limit: load for limit, load in share_state.limits.loads.items() if any(load)},
        "sets": (share_state.limited, share_state.bulky),
        "charged": {
            who: charged
            for who, each in accounts.items()
            if any(
                charged := (
                    round(each.use.by(now, share_state.half_life_seconds) + each.brief_work, 2),
                    each.use.cores,
                    each.leased_cores,
                )
            )
        },
    }


def test_a_copy_that_reads_only_changes_equals_one_read_afresh(world):
    chance, jobs = random.Random(6), []
    pilots = [world.pilot(3, site=site) for site in "AAB"]
    world.wms.shares.set_limit(site="A", max_cores=5)
    world.wms.shares.set_limit(group="users", max_jobs=4)
    kept = ShareState(world.wms.queues, world.settings)

    def submit():
        wish = chance.choice(["", "NumberOfProcessors = 2;", "Priority = 3;", "MaxRunning = 1;"])
        parent = world.submit(TRUE + f"Parameters = 4; {wish}", chance.choice([ANA, BOB, member("cy", "c")]))
        jobs.extend(range(parent + 1, parent + 5))

    def command():
        kind, options = chance.choice(
            [(Kill, {}), (Hold, {}), (Release, {}), (Modify, {"changes": {"Disk": ""}})]
        )
        world.command(
            kind,
            f"{chance.choice(jobs)}-{max(jobs) + 1}" if kind is Release else chance.choice(jobs),
            caller=OPERATOR,
            **options,
        )

    def work():
        pilot = chance.choice(pilots)
        for job, _ in list(pilot.held):
            if chance.random() < 0.5:
                pilot.report(job, "started")
            else:
                pilot.end(job, chance.choice(["succeeded", "returned", "lost"]), send=False)
        pilot.take()

    submit()
    for _ in range(80):
        chance.choice([submit, command, work, work, work])()
        world.now += 1
        fresh = ShareState(world.wms.queues, world.settings)
        for share_state in (kept, fresh):
            world.database.read(share_state.refresh)
        assert picture(kept, world.now) == picture(fresh, world.now)
        for limit, load in fresh.limits.loads.items():
            assert load.jobs <= (limit.max_jobs or 99) and load.cores <= (limit.max_cores or 99)
    leased = [job for job in map(world.status, jobs) if job["Status"] in ("Queued", "Running")]
    (at_a,) = (each for each in world.wms.overview.limits(OPERATOR) if each["Site"])
    assert at_a["Jobs"] == sum(job["Site"] == "A/ce" for job in leased) > 0


@pytest.mark.parametrize("stuck", ["", 'Site = "far";', "Requirements = other.Cpus > 9;", "GPUs = 1;"])
def test_a_match_asks_the_filter_about_few_of_many_queues(tmp_path, stuck):
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path)
    world.submit(TRUE + f'Parameters = 100; ParameterStep = 1; JobType = "T%s"; {stuck}', BOB)
    world.submit(TRUE + "Parameters = 5;")
    pilot, match = world.pilot(), world.wms.filter
    assert len(world.wms.overview.queues(OPERATOR)) == 101
    for _ in range(2):
        pilot.end(pilot.take()[0])
    with (
        mock.patch.object(match, "refusal", wraps=match.refusal) as refusal,
        mock.patch.object(match, "rules_out", wraps=match.rules_out) as rules_out,
    ):
        assert len(pilot.take()) == 1
    assert refusal.call_count + rules_out.call_count == 1


@sqlite_only
def test_a_refusal_is_not_remembered_past_a_change_of_policy(world):
    job, pilot = world.submit(), world.pilot(banned_users=["ana"])
    assert pilot.take() == []
    world.pilot()
    assert pilot.take() == [job]
