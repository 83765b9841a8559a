"""People come and go."""

import contextlib

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotAuthenticated, NotFound, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.db.provenance.usage_tables import usage_facts
from dirac_wms.db.tables.archive_tables import holds
from dirac_wms.db.tables.live_tables import credentials
from dirac_wms.services.auth import revocations
from dirac_wms.services.control.service import Reschedule
from dirac_wms.services.jobdb.access import UserState
from dirac_wms.services.users import service as users
from tests.services.auth.test_sign_on import parse
from tests.services.auth.test_tokens import Holder, new_pilot, refusal
from tests.support.archive import Commits, Crash, delete, fetch, jump, live_ids
from tests.support.catalogue import store
from tests.support.issuer import Issuer
from tests.support.services import ANA, BOB, OPERATOR, TRUE, World, inline, select

ACTIVE, SUSPENDED, REMOVED = UserState
HOME = "/users/user/ana"


@pytest.fixture(autouse=True)
def root(world):
    return Holder(world, "root", Role.OPERATOR)


def become(world, name, state, reason=""):
    world.wms.users.set_state(OPERATOR, name, state, reason)


def add(world, name, returning=False):
    return world.wms.users.add(name, Role.USER, "users", 0, returning)


def listed(world):
    return {user["Name"]: user for user in world.wms.users.records()}


def finished(world, text=b"result", jdl=TRUE, **options):
    job, pilot = world.submit(jdl, **options), world.pilot(cores=8)
    for each in pilot.take():
        pilot.end(each, files={"stdout": inline(text)})
    return job


def test_a_suspension_stops_access_and_every_job_until_it_ends(world):
    ana, pilot = Holder(world, "ana"), world.pilot(cores=2)
    session = world.wms.sessions.begin(ana.caller)
    running, queued = world.submit(), world.submit()
    pilot.take()
    pilot.start(running)
    claim, campaign, bobs = (
        pilot.claim(running),
        world.submit(TRUE + "Parameters = 2;"),
        world.submit(caller=BOB),
    )
    become(world, "ana", SUSPENDED, "laptop stolen")
    assert refusal(world, ana.token).endswith("by root: laptop stolen")
    with pytest.raises(NotAuthenticated):
        world.wms.sessions.caller(session)
    with pytest.raises(Conflict):
        world.database.read(claim.verify_open)
    with pytest.raises(Conflict, match="users resume"):
        Holder(world, "ana")
    world.settle()
    assert [world.state(job) for job in (running, queued, campaign)] == ["Waiting"] * 3
    assert sorted(job for job, _ in pilot.sync(free=False)["stop"]) == [running, queued]
    second = world.pilot(cores=8)
    assert second.take() == [bobs]
    assert not any(count > 0 for count in world.wms.pilots.demand("A", [second.shape]).values())
    for job in (running, campaign):
        (cause,) = world.wms.why.job(OPERATOR, job)["Causes"]
        assert (cause["Kind"], cause["Command"]) == ("owner", "dirac-wms users resume ana")
        assert "ana was suspended" in cause["Reason"]
    become(world, "ana", ACTIVE)
    assert not refusal(world, ana.token)
    assert len(second.take()) == 4
    assert {(job.failures, job.losses) for job in world.rows(tables.jobs)} == {(0, 0)}


def test_a_removal_stops_everything_and_keeps_files_and_results(world):
    ana, done = Holder(world, "ana"), finished(world)
    world.put(f"{HOME}/kept")
    world.wms.live.delegation.delegate(ana.caller, "secret")
    world.wms.catalogue.begin_upload(ANA, "u" * 16, f"{HOME}/", False)
    running, pilot = world.submit(), world.pilot()
    pilot.take()
    others = [world.submit(hold=True), world.submit(TRUE + "Parameters = 3;", settle=False)]
    bobs = world.submit(caller=BOB, settle=False)
    become(world, "ana", REMOVED)
    straggler = world.submit()
    assert {world.state(job) for job in (running, *others, straggler)} == {"Killed"}
    assert "Killed, because ana was removed" in world.status(running)["MinorStatus"]
    assert (world.state(bobs), world.rows(credentials)) == ("Waiting", [])
    with pytest.raises(NotFound, match="cancelled"):
        world.wms.catalogue.renew_upload(ANA, "u" * 16)
    assert world.files(done)["stdout"] == b"result"
    shown = listed(world)["ana"]
    assert (shown["State"], shown["Tokens"], shown["Jobs"], shown["Files"]) == ("removed", 0, 0, 1)
    for again in (
        lambda: add(world, "ana"),
        lambda: Holder(world, "ana"),
        lambda: become(world, "ana", ACTIVE),
    ):
        with pytest.raises(Conflict, match="ana was removed"):
            again()
    assert not refusal(world, add(world, "ana", returning=True))
    assert refusal(world, ana.token) == "the token has been revoked"


@pytest.mark.parametrize("commits", [1, 2, 4])
def test_a_removal_goes_in_steps_and_through_a_crash(world, monkeypatch, commits):
    monkeypatch.setattr(users, "_UNFINISHED", users._UNFINISHED.limit(2))
    for jdl in (TRUE, TRUE + "Parameters = 3;", TRUE, TRUE, TRUE):
        world.submit(jdl)
    left = iter(range(commits - 1))

    def crash():
        if next(left, None) is None:
            raise Crash

    watch = Commits(world, crash)
    with pytest.raises(Crash):
        become(world, "ana", REMOVED)
    watch.hook = None
    world.restart()
    assert "Waiting" in {job.state for job in world.rows(tables.jobs)}
    assert world.pilot(cores=8).take() == []
    world.settle()
    assert {job.state for job in world.rows(tables.jobs)} == {"Killed"}


def test_somebody_who_only_signs_on_is_a_user_too(tmp_path):
    with Issuer() as issuer:
        (tmp_path / "own").mkdir()
        world = World(f"sqlite:///{tmp_path}/own/jobs.db", tmp_path / "own", issuers=parse(issuer.settings()))
        with contextlib.closing(world.database):
            token = issuer.token({"groups": ["/atlas"]})
            world.wms.tokens.prepare(token).result()
            session = world.wms.sessions.begin(world.wms.tokens.authenticate(token))
            assert listed(world)["ana@iam"]["Groups"] == ["atlas"]
            with pytest.raises(BadInput, match="the issuer gives the group"):
                world.wms.users.set_group("ana@iam", "lhcb")
            for state in (SUSPENDED, ACTIVE, REMOVED):
                become(world, "ana@iam", state)
                assert not world.wms.tokens.remembered(token)
                assert (f"was {state}" in refusal(world, token)) == (state is not ACTIVE)
            with pytest.raises(NotAuthenticated):
                world.wms.sessions.caller(session)


def test_names_are_checked_and_archived_jobs_make_a_user(world):
    delete(world, finished(world))
    assert (live_ids(world), list(listed(world))) == ([], ["ana", "root"])
    with pytest.raises(NotFound, match="the nearest is 'ana'"):
        become(world, "anna", SUSPENDED)
    with pytest.raises(Conflict, match="already"):
        add(world, "ana")
    with pytest.raises(BadInput):
        add(world, "a/b")


def test_the_last_operator_stays(world, root):
    gone = Holder(world, "expired", Role.OPERATOR, seconds=1)
    world.now += 2
    for act in (
        lambda: become(world, "root", SUSPENDED),
        lambda: become(world, "root", REMOVED),
        lambda: world.wms.tokens.revoke(root.id),
    ):
        with pytest.raises(Conflict, match="no operator"):
            act()
        assert not refusal(world, root.token)
    world.wms.tokens.renew(gone.id, 0)
    pilot = new_pilot(world, root.caller)
    become(world, "root", SUSPENDED)
    assert refusal(world, pilot["token"])
    with pytest.raises(Conflict, match="no operator"):
        become(world, "expired", REMOVED)


def test_a_new_group_holds_for_tokens_at_once_and_leaves_jobs_and_files(world):
    ana = Holder(world, "ana", group="atlas")
    session, failed = world.wms.sessions.begin(ana.caller), world.submit(caller=ana.caller)
    world.pilot().run_all(lambda _: "failed")
    waiting = world.submit(caller=ana.caller)
    world.put("/atlas/user/ana/own", caller=ana.caller)
    world.put("/atlas/user/carl/theirs", caller=Caller(Role.USER, "carl", "atlas"))
    world.wms.users.set_group("ana", "lhcb")
    moved = world.wms.tokens.authenticate(ana.token)
    assert moved.group == world.wms.sessions.caller(session).group == "lhcb"
    assert [file["Name"] for file in world.wms.catalogue.records(moved, "/atlas/")["items"]] == [
        "/atlas/user/ana/own"
    ]
    assert {job.owner_group for job in world.rows(tables.jobs)} == {"atlas"}
    assert world.pilot().take() == [waiting]
    with pytest.raises(Conflict, match="moved to the group lhcb"):
        world.put("/atlas/user/ana/late", caller=ana.caller)
    for _ in ("live", "archived"):
        (refused,) = world.command(Reschedule, failed, caller=moved)["refused"]
        assert "group atlas" in refused["Reason"]
        delete(world, failed)


def test_a_handover_moves_files_results_and_quota_but_not_the_accounts(world):
    Holder(world, "bob")
    inputs = {"in": world.sandbox(b"input" * 1000)}
    lone = finished(world, jdl=TRUE + 'InputSandbox = "in";', inputs=inputs)
    campaign = finished(world, b"part", TRUE + "Parameters = 3;")
    fetch(world, lone)
    world.put(f"{HOME}/kept")
    waiting = world.submit()
    handed = world.wms.handover.run(OPERATOR, "ana", "bob")
    assert (handed["files"], handed["jobs"], [job["JobID"] for job in handed["left"]]) == (1, 2, [waiting])
    become(world, "ana", REMOVED)
    assert world.wms.handover.run(OPERATOR, "ana", "bob") == {"files": 0, "jobs": 1, "left": []}
    jump(world, 2 * 24 * 3600)
    (quota,) = (each for each in world.wms.sandboxes.quotas(OPERATOR) if each["Bytes"])
    assert (quota["Owner"], quota["Bytes"]) == ("bob", 5000 + len(b"result") + 3 * len(b"part"))
    assert {hold.owner for hold in world.rows(holds)} == {"bob"}
    assert world.wms.catalogue.find(BOB, f"{HOME}/kept").owner == "bob"
    assert world.command(Reschedule, waiting, caller=BOB)["changed"] == 1
    jump(world, world.settings.sandbox_retention_seconds)
    records = world.wms.outputs.records(select(lone, campaign, caller=BOB), True).items
    texts = [file["data"] for each in records for file in each["Files"] if file["kind"] == "stdout"]
    assert texts == [b"result", *[b"part"] * 3]
    assert {fact.owner for fact in world.archive.read(lambda tx: tx.rows(usage_facts.select()))} == {"ana"}
    newcomer = world.wms.tokens.authenticate(add(world, "ana"))
    with pytest.raises(NotPermitted):
        world.wms.monitoring.status(newcomer, lone)
    with pytest.raises(NotPermitted):
        world.wms.catalogue.remove(newcomer, [f"{HOME}/kept"])


@pytest.mark.parametrize("group", ["users", "lhcb"])
def test_an_heir_replaces_files_in_the_old_home_and_adds_none(world, group):
    def write(caller, entry, files, more=""):
        job = world.submit(f'{TRUE} OutputData = "{entry}"; OutputPath = "{HOME}/out"; {more}', caller)
        pilot = world.pilot()
        assert pilot.take() == [job]
        pilot.end(job, stored=store(pilot, job, files))
        return world.state(job)

    world.wms.tokens.create("ana", Role.USER, "users")
    heir = world.wms.tokens.authenticate(world.wms.tokens.create("bob", Role.USER, group))
    world.put(f"{HOME}/put", b"old")
    write(ANA, "a.txt", {"a.txt": b"old"})
    write(ANA, "b*.root", {"b1.root": b"old"})
    world.wms.handover.run(OPERATOR, "ana", "bob")
    world.put(f"{HOME}/out/later", b"hers")

    world.put(f"{HOME}/put", b"new", caller=heir, overwrite=True)
    for entry, name in (("a.txt", "a.txt"), ("b*.root", "b1.root")):
        assert write(heir, entry, {name: b"new"}, "ReplaceOutput = true;") == "Outputready"
    assert write(heir, "b*.root", {"b2.root": b"added"}, "ReplaceOutput = true;") == "Failed"
    for name in ("later", "added"):
        with pytest.raises(NotPermitted, match="in the folder of another user, ana"):
            world.put(f"{HOME}/out/{name}", caller=heir, overwrite=True)
        for entry in (name, f"{name}*"):
            with pytest.raises(NotPermitted, match="in the folder of another user, ana"):
                write(heir, entry, {}, "ReplaceOutput = true;")
    colleague = Caller(Role.USER, "cy", "users")
    found = {
        each["Name"].removeprefix(HOME): (each["Owner"], *world.wms.catalogue.read(colleague, each["Name"]))
        for each in world.wms.catalogue.records(colleague, HOME)["items"]
    }
    replaced = dict.fromkeys(("/put", "/out/a.txt", "/out/b1.root"), ("bob", b"new"))
    assert found == {**replaced, "/out/later": ("ana", b"hers")}


def test_a_handover_that_cannot_work_moves_nothing(world):
    Holder(world, "bob")
    world.settings.sandbox_quotas_mb["bob"] = 1
    world.sandbox(bytes(2 << 20))
    world.put(f"{HOME}/kept")
    for heir, error in (("bob", TooLarge), ("ana", BadInput), ("bop", NotFound)):
        with pytest.raises(error):
            world.wms.handover.run(OPERATOR, "ana", heir)
    become(world, "bob", SUSPENDED)
    with pytest.raises(Conflict, match="bob was suspended"):
        world.wms.handover.run(OPERATOR, "ana", "bob")
    assert listed(world)["ana"]["Files"] == 1


@pytest.mark.parametrize("source", ["beside the state", "beside the backups", "a later backup"])
def test_no_loss_of_access_is_undone_by_going_back_to_an_earlier_database(world, tmp_path, source):
    (backups := tmp_path / "backups").mkdir()
    (tmp_path / revocations.BACKUP_FOLDERS).write_text(f"{tmp_path}/unmounted/disk\n{backups}\n")
    world.wms.tokens.shared_folder = tmp_path
    held = {name: Holder(world, name) for name in ("paused", "resumed", "gone", "back", "moved", "rotated")}
    earlier = World(f"sqlite:///{backups}/jobs.db", backups)
    earlier.database.write(
        lambda tx: tx.insert(tables.tokens, [r._mapping for r in world.rows(tables.tokens)])
    )
    job, secret = earlier.submit(caller=held["gone"].caller), ""
    for act in (
        *(lambda name=name: become(world, name, SUSPENDED) for name in ("paused", "resumed")),
        *(lambda name=name: become(world, name, REMOVED) for name in ("gone", "back")),
        lambda: become(world, "resumed", ACTIVE),
        lambda: add(world, "back"),
        lambda: world.wms.users.set_group("moved", "lhcb"),
        *[lambda: world.wms.tokens.rotate(OPERATOR, held["rotated"].id, 0)] * 2,
    ):
        world.now += 1
        secret = act()
    notes = revocations.noted(backups if "backups" in source else tmp_path)
    notes = world.database.read(revocations.revoked_in) if "later" in source else notes
    earlier.now = world.now
    with contextlib.closing(earlier.database):
        assert earlier.database.write(lambda tx: revocations.revoke_again(tx, notes)) == 2
        earlier.restart()
        refused = {name for name, each in held.items() if refusal(earlier, each.token)}
        assert refused == {"paused", "gone", "back", "rotated"}
        assert earlier.wms.tokens.authenticate(secret) == held["rotated"].caller
        assert earlier.wms.tokens.authenticate(held["moved"].token).group == "lhcb"
        earlier.settle()
        assert earlier.state(job) == "Killed"
