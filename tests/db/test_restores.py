"""What a backup holds besides its databases, and what waits after a restore."""

import hashlib
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotAuthenticated, NotFound
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.db.tables.policy_tables import policies
from dirac_wms.db.tables.share_tables import limits, weights
from dirac_wms.server.keys import credential_key
from dirac_wms.server.main import load_settings
from dirac_wms.server.saved_settings import in_force, restored_config, save_in_force
from dirac_wms.server.upkeep import backup as backing_up
from dirac_wms.server.upkeep.backup import back_up, backups_in
from dirac_wms.server.upkeep.installation import Installation
from dirac_wms.server.upkeep.restore import restore, settings_of
from dirac_wms.services.auth.tokens import new_token
from dirac_wms.services.control.commands import Hold, Kill, Release
from dirac_wms.services.jobdb.access import UserState
from dirac_wms.services.pilots.agent_tokens import start_agent_with
from dirac_wms.services.pilots.pilot_files import UNUSED_SECONDS
from dirac_wms.storage.element import ElementSettings
from tests.db.test_upkeep import installation, resume, world_of
from tests.services.auth.test_audit import call
from tests.support.catalogue import register_unread
from tests.support.cluster import file_sizes
from tests.support.needs import ROOT
from tests.support.services import ANA, BOB, OPERATOR, TRUE

HOME = "/users/user/ana"
NEEDS_CREDENTIAL = TRUE + 'DelegatedCredential = true; Site = "A";'


def live(server):
    """Its clock is the `db` commands' own, and its sandboxes are where the settings say."""
    world = world_of(server)
    world.now = time.time() + 1
    world.wms.store._element = server.elements().get(server.settings.sandbox_element)
    return world


def read(world, name):
    return b"".join(world.wms.catalogue.read(ANA, f"{HOME}/{name}"))


def health(world):
    names = {row.id: row.name.removeprefix(f"{HOME}/") for row in world.rows(tables.catalogue)}
    return {(names[row.file_id], row.element): row.state for row in world.rows(tables.replicas)}


def stored(folder, name):
    (path,) = folder.rglob(f"*-{name}")
    return path


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    return {"storage_elements": (ElementSettings(name="disk", url=str(tmp_path / "disk")),)}


def test_files_that_change_during_a_backup_come_back_as_of_its_snapshot(tmp_path, monkeypatch):
    old, new = installation(tmp_path / "old"), installation(tmp_path / "new")
    world = live(old)
    for name in ("removed", "replaced", "kept"):
        world.put(f"{HOME}/{name}", name.encode())

    def then_change(*given, real=backing_up._save_databases):
        taken_at = real(*given)
        world.wms.catalogue.remove(ANA, [f"{HOME}/removed"])
        world.put(f"{HOME}/replaced", b"later", overwrite=True)
        world.put(f"{HOME}/added", b"added")
        world.settle()
        return taken_at

    monkeypatch.setattr(backing_up, "_save_databases", then_change)
    report = back_up(old, tmp_path / "backups")
    assert (report["Damaged"], report["DataFiles"]) == ([], 3)
    world.settle()
    assert len(file_sizes(old.data)) == 3  # the deletions have only waited

    assert restore(new, tmp_path / "backups")["LostFiles"] == []
    world = live(new)
    assert {name: read(world, name) for name, _ in health(world)} == {
        name: name.encode() for name in ("removed", "replaced", "kept")
    }


def test_backups_share_sound_files_and_a_restore_lists_no_lost_one_as_good(tmp_path):
    old, new, folder = installation(tmp_path / "old"), installation(tmp_path / "new"), tmp_path / "backups"
    world = live(old)
    for name in ("shared", "rots_in_backup", "rots_in_store", "rots_later"):
        world.put(f"{HOME}/{name}", name.encode())

    def saved(backup, name):
        return next(path for path in backup.glob("data/*/*") if path.read_bytes() == name.encode())

    stored(old.data, "rots_in_store").write_text("rot")
    first = back_up(old, folder)
    assert first["Damaged"] == [f"{HOME}/rots_in_store"]
    saved(Path(first["Backup"]), "rots_in_backup").write_text("rot")
    second = Path(back_up(old, folder)["Backup"])
    assert [saved(second, name).stat().st_nlink for name in ("shared", "rots_in_backup")] == [2, 1]
    saved(second, "rots_later").write_text("rot")

    report = restore(new, folder)
    assert report["LostFiles"] == [f"{HOME}/rots_in_store", f"{HOME}/rots_later"]
    assert [name for (name, _), state in health(live(new)).items() if state == "good"] == [
        "shared",
        "rots_in_backup",
    ]


def test_files_known_by_adler32_are_saved_apart_and_verified(disk, tmp_path):
    old, new = installation(tmp_path / "old", **disk), installation(tmp_path / "new", **disk)
    # The first two have the same Adler-32.
    world, contents = live(old), {"a": b"121", "b": b"202", "rots": b"333"}
    for name, data in contents.items():
        register_unread(world, f"{HOME}/{name}", data, "disk")
        world.wms.catalogue.replicate(ANA, [f"{HOME}/{name}"], "server")
    world.settle()
    backup = Path(back_up(old, tmp_path / "backups")["Backup"])
    next(path for path in backup.glob("data/*/*") if path.read_bytes() == b"333").write_text("334")
    restore(new, tmp_path / "backups")
    assert [stored(new.data, name).read_bytes() for name in "ab"] == [b"121", b"202"]
    states = health(live(new))
    assert [states[name, "server"] for name in contents] == ["good", "good", "bad"]


def test_a_restore_in_place_mends_damaged_files_and_later_collects_newer_ones(tmp_path):
    old = installation(tmp_path / "state")
    world = live(old)
    world.put(f"{HOME}/a", b"a")
    back_up(old, tmp_path / "backups")
    world.put(f"{HOME}/later", b"later")
    stored(old.data, "a").write_text("rot")
    same = installation(old.state, f"sqlite:///{tmp_path}/new.db")
    restore(same, tmp_path / "backups")
    world = live(same)
    resume(world)
    assert (read(world, "a"), len(file_sizes(old.data))) == (b"a", 2)
    world.now += 8 * 24 * 3600
    world.settle()
    assert list(file_sizes(old.data)) == [stored(old.data, "a")]


def test_replicas_elsewhere_are_checked_as_soon_as_they_can_be(database_url, disk, tmp_path):
    old = installation(tmp_path / "old", **disk)
    world, root = live(old), tmp_path / "disk"
    for name in ("there", "gone", "cut"):
        world.put(f"{HOME}/{name}", name.encode(), "disk")
    back_up(old, tmp_path / "backups")
    stored(root, "gone").unlink()
    stored(root, "cut").write_text("c")
    expected = {("there", "disk"): "good", ("gone", "disk"): "bad", ("cut", "disk"): "bad"}

    at_once = installation(tmp_path / "at_once", **disk)
    assert restore(at_once, tmp_path / "backups")["LostFiles"] == [f"{HOME}/cut", f"{HOME}/gone"]
    assert health(live(at_once)) == expected

    root.rename(tmp_path / "unmounted")
    later = installation(tmp_path / "later", database_url, **disk)
    report = restore(later, tmp_path / "backups")
    assert ("storage element disk" in report["Outages"][0], report["LostFiles"]) == (True, [])
    world = live(later)
    world.settle()
    assert set(health(world).values()) == {"unchecked"}
    (tmp_path / "unmounted").rename(root)
    world.settle()
    assert health(world) == expected


def test_sandboxes_on_an_element_are_saved_and_an_outage_removes_no_backup(disk, tmp_path):
    old, folder = installation(tmp_path / "old", sandbox_element="disk", **disk), tmp_path / "backups"
    world, root = live(old), tmp_path / "disk"
    first = world.sandbox(b"first")
    assert back_up(old, folder)["Sandboxes"] == 1
    second = world.sandbox(b"second")
    root.rename(tmp_path / "unmounted")
    report = back_up(old, folder, keep=1)
    assert ("disk" in report["Outage"], report["Sandboxes"], len(backups_in(folder))) == (True, 1, 2)
    (tmp_path / "unmounted").rename(root)
    assert len(back_up(old, folder, keep=1)["Removed"]) == 2

    next(root.rglob(second)).unlink()
    new = installation(tmp_path / "new", sandbox_element="disk", **disk)
    assert restore(new, folder)["LostSandboxes"] == 0
    assert [path.name for path in file_sizes(new.sandboxes)] == [second]
    assert [live(new).wms.store.open(sha256).read() for sha256 in (first, second)] == [b"first", b"second"]


@pytest.mark.parametrize("is_trial", [False, True])
def test_a_restored_server_leaves_shared_elements_alone(disk, tmp_path, is_trial):
    old, new = (installation(tmp_path / name, sandbox_element="disk", **disk) for name in ("old", "new"))
    world, root = live(old), tmp_path / "disk"
    world.put(f"{HOME}/shared", b"shared", "disk")
    world.put(f"{HOME}/wanted", b"wanted")
    world.sandbox(b"an upload that expires")
    world.wms.catalogue.replicate(ANA, [f"{HOME}/wanted"], "disk")
    back_up(old, tmp_path / "backups")
    before = file_sizes(root)

    restore(new, tmp_path / "backups", is_trial=is_trial)
    world = live(new)
    world.submit()
    world.wms.catalogue.remove(ANA, [f"{HOME}/shared"])
    world.now += 30 * 24 * 3600
    assert resume(world, "ana")["Deletions"] == ("never" if is_trial else "paused")
    assert file_sizes(root) == before
    resume(world)
    assert health(world)["wanted", "disk"] == "good"
    assert [path.exists() for path in before] == [is_trial] * 2


def test_nothing_runs_until_an_operator_says_so(database_url, tmp_path):
    old, new = installation(tmp_path / "old"), installation(tmp_path / "new", database_url)
    world = live(old)
    campaign = world.submit(TRUE + "Parameters = 3;")
    pilot = world.pilot()
    pilot.start(*pilot.take())
    first, killed, held_before, held_after = (world.submit() for _ in range(4))
    dependent, bobs = world.submit(f"{TRUE} DependsOn = {{{first}}};"), world.submit(caller=BOB)
    world.command(Hold, held_before)
    unsplit = world.submit(TRUE + "Parameters = 2;", settle=False)
    back_up(old, tmp_path / "backups")

    assert restore(new, tmp_path / "backups")["Status"]["Held"] == {"ana": 6, "bob": 1}
    world = live(new)
    fresh, pilot = world.submit(), world.pilot()
    assert pilot.run_all() == [fresh]
    for job in (campaign, campaign + 1, first, unsplit, unsplit + 1):
        assert "`dirac-wms db resume`" in world.status(job)["MinorStatus"]
    world.command(Kill, killed)
    world.command(Hold, held_after)
    with pytest.raises(NotFound, match="the nearest is 'bob'"):
        resume(world, "bbo")
    assert resume(world, "bob")["Held"] == {"ana": 4}
    assert pilot.run_all() == [bobs]
    assert resume(world)["Held"] == {}
    subjobs = [campaign + 1, campaign + 2, campaign + 3, unsplit + 1, unsplit + 2]
    assert sorted(pilot.run_all()) == sorted([first, dependent, *subjobs])
    assert [world.state(job) for job in (campaign, killed, held_before, held_after)] == [
        *("Outputready", "Killed", "Held", "Held")
    ]
    world.check_books()


def test_no_credential_comes_back_and_jobs_that_need_one_wait_for_it(database_url, tmp_path):
    old, new = installation(tmp_path / "old"), installation(tmp_path / "new", database_url)
    world = live(old)
    world.wms.live.delegation.delegate(ANA, "revoked-after-the-backup")
    plain, lone = world.submit(), world.submit(NEEDS_CREDENTIAL)
    campaign = world.submit(NEEDS_CREDENTIAL + "Parameters = 2;")
    back_up(old, tmp_path / "backups")

    assert restore(new, tmp_path / "backups")["Delegators"] == ["ana"]
    world = live(new)
    assert world.wms.live.delegation.records(ANA) == []
    assert resume(world)["WithoutCredential"] == {"ana": 2}
    pilot = world.pilot(isolation="auto")
    assert pilot.run_all() == [plain]
    assert all("`dirac-wms delegate`" in world.status(job)["MinorStatus"] for job in (lone, campaign + 1))
    world.wms.live.delegation.delegate(ANA, "new")
    world.command(Release, lone)
    assert resume(world)["WithoutCredential"] == {}
    assert {world.state(job) for job in (lone, campaign + 1, campaign + 2)} == {"Waiting"}


def test_an_upload_that_was_open_cant_be_finished_without_its_files(tmp_path):
    old, new, upload_id = installation(tmp_path / "old"), installation(tmp_path / "new"), "a" * 32
    world = live(old)
    world.wms.catalogue.begin_upload(ANA, upload_id, f"{HOME}/", False)
    world.upload(b"x", lambda file: world.wms.catalogue.add_to_upload(ANA, upload_id, f"{HOME}/x", "", file))
    back_up(old, tmp_path / "backups")
    restore(new, tmp_path / "backups")
    with pytest.raises((Conflict, NotFound)):
        live(new).wms.catalogue.finish_upload(ANA, upload_id, 1)


def test_the_identity_and_the_settings_move_but_not_the_key(tmp_path):
    (certificate := tmp_path / "etc/host.pem").parent.mkdir()
    certificate.write_text("certificate")
    given = [f"tls_certificate={certificate}", f"shared_folder={tmp_path}/shared", "lease_seconds=7"]
    given += ['job_categories={"no": "RetryCount = 2;"}', f"database_url=sqlite:///{tmp_path}/jobs.db"]
    old = Installation(tmp_path / "old", load_settings(None, given))
    files = {"old/operator.token": "t", "shared/tls.key": "k", "shared/folder-of-a-later-release/a.pem": "a"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    world_of(old).submit()
    credential_key(old.shared, old.settings)
    key = shutil.copy(old.shared / "credential.key", old.state / "a-copy").read_bytes().strip()
    save_in_force(old.state, old.settings)
    # The backup's command line lacks what the server's had.
    backup = Path(back_up(installation(old.state, old.settings.database_url), tmp_path / "backups")["Backup"])
    assert not any(key in path.read_bytes() for path in file_sizes(backup))
    assert {path.stat().st_mode & 0o77 for path in [backup, *backup.rglob("*")]} == {0}
    for name in ("old", "shared", "etc"):
        shutil.rmtree(tmp_path / name)

    new = Installation(tmp_path / "new", settings_of(backup, ["max_transfers=9"]))
    new.state.mkdir()
    (new.state / "tls.key").write_text("from a start that got no further")
    restore(new, backup)
    assert {name: (new.state / name.partition("/")[2]).read_text() for name in files} == files
    found = load_settings(restored_config(new.state), ())
    assert (found.lease_seconds, found.max_transfers, found.job_categories) == (
        7,
        9,
        {"no": "RetryCount = 2;"},
    )
    assert (found.database_url, found.shared_folder) == ("", "")
    assert Path(found.tls_certificate).read_text() == "certificate"

    (backup / "shared/tls.key").write_text("rot")
    with pytest.raises(BadInput, match=r"tls\.key is damaged"):
        restore(installation(tmp_path / "third"), backup)


def test_every_setting_survives_being_saved(tmp_path):
    text = re.sub(r"^# (?=[a-z_]+:|  )", "", (ROOT / "config/server.yaml").read_text(), flags=re.MULTILINE)
    (tmp_path / "all.yaml").write_text(text)
    settings = load_settings(tmp_path / "all.yaml", ())
    save_in_force(tmp_path, settings)
    assert in_force(tmp_path) == settings


def test_a_token_revoked_after_the_last_backup_stays_so_when_the_machine_is_lost(tmp_path):
    old, new = installation(tmp_path / "old"), installation(tmp_path / "new")
    world = live(old)
    world.wms.tokens.shared_folder = old.state
    token = world.wms.tokens.create("root", Role.OPERATOR, "users")
    (old.state / "operator.token").write_text(token)
    back_up(old, tmp_path / "backups")
    world.wms.tokens.create("other", Role.OPERATOR, "users")
    world.wms.tokens.revoke(1)
    shutil.rmtree(old.state)
    restore(new, tmp_path / "backups")
    assert set(live(new).wms.tokens.refusals([token])) == {token}
    assert not (new.state / "operator.token").exists()  # so that the server makes one that works


def test_agents_are_told_to_keep_backups_from_jobs(tmp_path):
    server = installation(tmp_path / "state")
    tokens = live(server).wms.tokens
    tokens.shared_folder = server.state
    operator = tokens.authenticate(tokens.create("root", Role.OPERATOR, "users"))
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o755)
    made = [back_up(server, tmp_path / name)["Backup"] for name in ("own", "open")]
    told = start_agent_with(tokens, operator, "here", "a" * 32, new_token(), [], [])
    assert told["privatePaths"] == [str(tmp_path / "own"), str(tmp_path / "open/revoked"), made[1]]


@pytest.mark.parametrize("source", ["the notes", "a later backup"])
def test_handovers_after_the_backup_stand(tmp_path, source):
    def hand_over(giver, heir):
        world.now += 1
        world.wms.handover.run(OPERATOR, giver, heir)

    old, new = installation(tmp_path / "old"), installation(tmp_path / "new")
    world = live(old)
    world.now -= 60
    world.wms.tokens.shared_folder = old.state
    for name in ("ana", "bob", "dan"):
        world.wms.tokens.create(name, Role.USER, "users")
    hand_over("bob", "dan")  # the backup knows this one, so what Bob stores next stays his
    world.put("/users/user/bob/own", caller=BOB)
    world.put(f"{HOME}/kept", b"kept")
    done = world.submit(TRUE + 'InputSandbox = "in";', inputs={"in": world.sandbox(b"input")})
    world.pilot().run_all()
    waiting = world.submit()
    backup = Path(back_up(old, tmp_path / "backups")["Backup"])

    world.now += 60
    world.wms.users.set_state(OPERATOR, "ana", UserState.REMOVED)
    heir = Caller(Role.USER, "cy", "users")
    world.wms.tokens.create(heir.owner, Role.USER, heir.group)
    hand_over("ana", "dan")
    hand_over("dan", "cy")
    if source == "a later backup":
        back_up(old, tmp_path / "backups")
        for note in (tmp_path / "backups/revoked").glob("*.txt"):
            note.unlink()
    shutil.rmtree(old.state)

    restore(new, backup)
    world = live(new)
    assert {row.name: row.owner for row in world.rows(tables.catalogue)} == {
        f"{HOME}/kept": "cy",
        "/users/user/bob/own": "bob",
    }
    jobs = [world.wms.monitoring.status(heir, job) for job in (done, waiting)]
    assert [(job["Owner"], job["Status"]) for job in jobs] == [("cy", "Outputready"), ("cy", "Killed")]
    assert [each["Owner"] for each in world.wms.sandboxes.quotas(OPERATOR) if each["Bytes"]] == ["cy"]


def test_bans_and_policies_after_the_backup_stand(tmp_path):
    def later(name, **arguments):
        world.now += 1
        call(world, OPERATOR, name, **arguments)

    old, new = installation(tmp_path / "old"), installation(tmp_path / "new")
    world = live(old)
    world.now -= 60
    world.wms.tokens.shared_folder = old.state
    for site in "ABC":
        world.pilot(site=site)
    later("setSiteState", site="C", state="Banned")
    later("setPolicy", changes={"CredentialSites": "A,B", "BannedUsers": "bob", "Isolation": "REQUIRED"})
    back_up(old, tmp_path / "backups")
    world.now += 60
    world.pilot(site="new")
    for site, state in (
        ("A", "Banned"),
        ("B", "Banned"),
        ("B", "Active"),
        ("C", "Active"),
        ("new", "Banned"),
    ):
        later("setSiteState", site=site, state=state, reason="broken into")
    later("setPolicy", changes={"CredentialSites": "B", "BannedUsers": ""})
    later("setPolicy", changes={"BannedUsers": "ana"}, site="B")
    expected = world.rows(policies), world.rows(tables.sites)
    assert [len(rows) for rows in expected] == [3, 2]
    shutil.rmtree(old.state)

    restore(new, tmp_path / "backups")
    world = live(new)
    assert [set(world.rows(table)) for table in (policies, tables.sites)] == [set(rows) for rows in expected]


def test_pilots_are_told_that_a_restore_has_ended_them(tmp_path):
    def new_pilot():
        return world.wms.pilots.create(agent, "A", "ce", 0)["token"]

    old, new = installation(tmp_path / "old"), installation(tmp_path / "new")
    world = live(old)
    world.pilot()
    agent = world.wms.tokens.authenticate(world.wms.tokens.create("site", Role.AGENT, "users", ["A"]))
    before = new_pilot()
    back_up(old, tmp_path / "backups")
    after = new_pilot()
    restore(new, tmp_path / "backups")
    tokens = live(new).wms.tokens
    for token in (before, after):
        with pytest.raises(NotAuthenticated, match="was restored from a backup"):
            tokens.authenticate(token)


class Changing:
    """An installation that is backed up, changed, lost and restored."""

    def __init__(self, folder):
        self.backups = folder / "backups"
        self._old, self._new = installation(folder / "old"), installation(folder / "new")
        self.world = live(self._old)
        self.world.now -= 60
        self.world.wms.tokens.shared_folder = self._old.state

    def call(self, name, **arguments):
        self.world.now += 1
        return call(self.world, OPERATOR, name, **arguments)

    def publish(self, site, attributes=None, **scripts):
        put = self.world.wms.pilot_files.put
        files = [{"name": name, "sha256": put(data), "kind": "exec"} for name, data in scripts.items()]
        return self.call("publishPilotFiles", site=site, files=files, attributes=attributes)

    def scripts(self):
        files = self.world.wms.pilot_files
        return {
            (each["Site"], file["Name"]): files.content(file["SHA256"])
            for each in files.records(OPERATOR, "")
            for file in each["Files"]
        }

    def back_up(self):
        back_up(self._old, self.backups)
        self.world.now += 60

    def restore(self):
        shutil.rmtree(self._old.state)
        restore(self._new, self.backups)
        self.world = live(self._new)


def test_start_up_files_come_back_as_they_were_last_published(tmp_path):
    server = Changing(tmp_path)
    for site in ("", "A", "B", "C"):
        server.publish(site, good=b"true", bad=b"withdrawn")
    server.back_up()
    server.publish("A")
    server.publish("B", first=b"soon replaced")
    hashes = [
        server.publish("", good=b"true"),
        server.publish("B", {"Model": "new"}, large=b"x" * 1_500_000, empty=b""),
    ]
    expected = server.scripts()
    assert [site for (site, name) in expected if name == "bad"] == ["C"]

    server.restore()
    assert server.scripts() == expected
    assert server.world.wms.pilot_files.sets(OPERATOR, "B")["manifests"] == hashes


def test_a_later_set_whose_files_are_lost_stops_pilots_and_the_old_one_stays_away(tmp_path, caplog):
    server = Changing(tmp_path)
    server.publish("A", bad=b"withdrawn")
    server.back_up()
    server.publish("A", good=b"mended")
    (server.backups / "revoked" / f"{hashlib.sha256(b'mended').hexdigest()}.file").write_bytes(b"men")

    server.restore()
    (script,) = server.scripts().values()
    ended = subprocess.run(["sh"], input=script, capture_output=True)
    assert ended.returncode == 1 and b"run `pilots publish` again" in ended.stdout
    assert "start-up files of A was changed" in caplog.text


def test_the_copy_of_a_start_up_file_goes_when_the_file_does(tmp_path):
    server = Changing(tmp_path)
    server.back_up()
    server.publish("A", old=b"old")
    manifest = server.publish("A", new=b"new")
    server.world.now += UNUSED_SECONDS + 1
    while server.world.wms.pilot_files.collect():
        pass
    kept = {path.stem for path in server.backups.glob("revoked/*.file")}
    assert kept == {manifest, hashlib.sha256(b"new").hexdigest()}


def test_shares_and_limits_after_the_backup_stand(tmp_path):
    def rules():
        tables = server.world.rows(weights), server.world.rows(limits)
        return [{tuple(v for k, v in row._mapping.items() if k != "id") for row in rows} for rows in tables]

    server = Changing(tmp_path)
    server.call("setShare", group="atlas", weight=5)
    server.call("setLimit", owner="ana", maxJobs=5, maxCores=9)
    server.call("setLimit", owner="bob", maxJobs=1)
    server.back_up()
    server.world.pilot(site="new")
    server.call("setShare", group="atlas")
    server.call("setShare", group="lhcb", owner="bob", weight=2)
    server.call("setLimit", owner="ana", maxJobs=0)
    server.call("setLimit", owner="bob", maxJobs="none")
    server.call("setLimit", site="new", jobType="Merge", maxCores=64)
    expected = rules()
    assert list(map(len, expected)) == [1, 2]

    server.restore()
    assert rules() == expected
