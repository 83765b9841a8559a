"""Servers that share a database: duties' leases, each other's news, and set-ups that are refused."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from dirac_wms.core.errors import BadInput, Conflict, Unavailable
from dirac_wms.core.identity import Role
from dirac_wms.db.database import Database
from dirac_wms.db.tables.server_tables import bulletins
from dirac_wms.server.sharing import membership
from dirac_wms.server.state import claim_sqlite
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.control.commands import Kill
from dirac_wms.services.servers.bulletins import add_to
from dirac_wms.services.servers.membership import Membership, server_records
from dirac_wms.services.servers.roles import SERVICE_OF_DUTY, Services
from dirac_wms.storage.element import ElementSettings
from tests.support.cluster import until
from tests.support.services import World

pytestmark = pytest.mark.server
LEASE = 3600
OWN_MEMORY = {
    "speculator",
    "slow queue guard",
    "rule reader",
    "job log",
    "queue resumer",
    "description sweeper",
    "garbage collector",
}


@pytest.fixture(scope="module")
def shared_world(mariadb, tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    world = World(mariadb.new_database(), folder, duty_lease_seconds=LEASE, log_format="json")
    yield world
    world.database.close()


@pytest.fixture
def world(shared_world):
    """Every earlier test's server has run out."""
    shared_world.now += 2 * LEASE
    return shared_world


class Server:
    def __init__(self, world, place, *services):
        world.settings = msgspec.structs.replace(world.settings, services=services)
        world.restart()
        self.wms, self.member, self.news = world.wms, world.wms.member, world.news
        self.member.join(place, f"http://{place}", "", lambda *_: None)

    @property
    def duties(self):
        return {duty.name for duty in self.wms.duties if duty.is_permitted}

    def hears(self):
        self.news.clear()
        self.member.run_once()
        heard = Notification()
        for news in self.news:
            add_to(heard, news)
        return heard


def test_each_duty_has_one_holder_until_its_lease_runs_out(world):
    a, b = Server(world, "a"), Server(world, "b")
    everything = {duty.name for duty in a.wms.duties}
    assert SERVICE_OF_DUTY.keys() <= everything
    for _ in range(3):
        world.now += LEASE * 0.9
        b.member.run_once()
        a.member.run_once()
        assert (a.duties, b.duties) == (everything, OWN_MEMORY)
    world.now += LEASE * 1.01
    b.member.run_once()
    a.member.run_once()
    assert (a.duties, b.duties) == (OWN_MEMORY, everything)
    records = world.database.read(server_records)
    assert {r["Place"]: set(r["Duties"]) for r in records} == {"a": set(), "b": everything - OWN_MEMORY}


def test_neither_a_restart_nor_an_orderly_stop_waits_for_the_lease(world):
    Server(world, "a")
    b, again = Server(world, "b"), Server(world, "a")
    assert "splitter" in again.duties - b.duties
    b.member.run_once()
    again.member.leave()
    b.member.run_once()
    assert "splitter" in b.duties


def test_a_server_takes_only_the_duties_of_its_services(world):
    front, back = Server(world, "front", "Receiver, matchmaker"), Server(world, "back")
    assert front.duties & SERVICE_OF_DUTY.keys() == {"lease keeper", "quarantine", "log expiry", "speculator"}
    assert front.duties & back.duties == OWN_MEMORY and {"splitter", "optimizer"} <= back.duties
    with pytest.raises(BadInput, match="the nearest is 'splitter'"):
        Services(["spliter"])


def test_a_duty_makes_no_pass_without_a_permit_and_one_at_once_with_it():
    permitted = []
    duty = Duty("x", lambda: permitted.append(duty.is_permitted), 3600, lambda news: True)
    duty.permit(0)
    duty.start()
    duty.hear(Notification())
    duty.permit(float("inf"))
    until(lambda: permitted, "a pass")
    duty.stop()
    assert all(permitted)


def test_news_crosses_once_and_is_not_sent_back(world):
    b, a = Server(world, "b"), Server(world, "a")
    job = world.submit(settle=False)
    a.member.run_once()
    assert b.hears().due
    world.settle()
    pilot = world.pilot()
    assert pilot.take() == [job]
    world.command(Kill, job)
    a.wms.tokens.create("eve", Role.USER, "users")
    a.wms.tokens.revoke(a.wms.tokens.records()[-1]["TokenID"])
    a.member.run_once()
    heard = b.hears()
    assert heard.pilots == {pilot.id} and heard.tokens
    assert b.hears() == a.hears() == Notification()


def test_a_server_that_is_left_alone_writes_no_news(world):
    _, a = Server(world, "b"), Server(world, "a")
    world.now += 2 * LEASE
    world.submit()
    a.member.run_once()
    assert not world.rows(bulletins)


def test_news_outlasts_an_outage_of_the_database(world, monkeypatch):
    a, b = Server(world, "a"), Server(world, "b")
    a.wms.notifier.publish(Notification(pilots={7}))

    def fail(work):
        raise Unavailable("down")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(a.wms.db, "write", fail)
        a.member.run_once()
    a.member.run_once()
    assert b.hears() == Notification(pilots={7})


@pytest.mark.parametrize("loss", ["crash", "restart", "backlog"])
def test_every_held_call_looks_again_when_news_may_be_lost(world, monkeypatch, loss):
    a, b = Server(world, "a"), Server(world, "b")
    pilot = world.pilot()
    pilot.sync(free=False)
    if loss == "crash":
        world.now += LEASE + 1
    elif loss == "restart":
        Server(world, "a")
    else:
        monkeypatch.setattr("dirac_wms.services.servers.bulletins.KEPT_BULLETINS", 2)
        for _ in range(3):
            a.wms.notifier.publish(Notification(logs=True))
            a.member.run_once()
        assert sum(row.server_id == a.member.id for row in world.rows(bulletins)) == 2
    heard = b.hears()
    assert pilot.id in heard.pilots and heard.tokens and heard.waiting


@pytest.fixture
def joining(world, tmp_path):
    @contextlib.contextmanager
    def join(name, key=b"key", pin="", archive="mysql://db/provenance", **changes):
        settings = msgspec.structs.replace(world.settings, **{"shared_folder": "../shared", **changes})
        state = tmp_path / name
        for folder in (state, settings.sandbox_path(state), settings.shared_path(state) / "data"):
            folder.mkdir(parents=True, exist_ok=True)
        member = Membership(world.wms.db, [], settings)
        with membership(member, state, "", settings, Database(archive.format(state)), key, pin):
            yield

    with join("a", ignore_stopped_servers=True):
        pass
    return join


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"shared_folder": ""}, "storage element `server`"),
        ({"sandbox_folder": "other"}, "sandbox store"),
        ({"sandbox_element": "disk"}, "sandbox store"),
        ({"archive": "sqlite:///{}/provenance.db"}, "Provenance DB"),
        ({"archive": "mysql://db/other"}, "Provenance DB"),
        ({"key": b"other"}, "credential key"),
        ({"pin": "other"}, "TLS certificate"),
        ({"storage_elements": (ElementSettings(name="disk", url="/other"),)}, "storage element `disk`"),
    ],
)
def test_a_server_that_differs_from_a_running_one_is_refused(joining, changes, what):
    same = {"pin": "pin", "storage_elements": (ElementSettings(name="disk", url="/disk"),)}
    refused = pytest.raises(Conflict, match=f"- its {what}: give")
    with joining("a", **same), joining("b", **same), refused, joining("c", **same | changes):
        pass


def test_each_servers_own_provenance_file_is_refused(joining):
    own = {"archive": "sqlite:///{}/provenance.db"}
    with joining("a", **own), pytest.raises(Conflict, match="its Provenance DB"), joining("b", **own):
        pass


def test_a_copied_store_is_a_fork_beside_a_running_server_and_a_move_after_it(joining, tmp_path):
    with joining("a"):
        shutil.copytree(tmp_path / "shared", tmp_path / "copy")
        with pytest.raises(Conflict, match="sandbox store"), joining("b", shared_folder="../copy"):
            pass
    with joining("b", shared_folder="../copy"):
        pass
    assert len(list((tmp_path / "shared/data").iterdir())) == 1


def test_a_stopped_servers_store_counts_until_the_operator_gives_it_up(joining):
    with pytest.raises(Conflict, match="ignore_stopped_servers"), joining("b", shared_folder=""):
        pass
    for ignore in (True, False):
        with joining("b", shared_folder="", ignore_stopped_servers=ignore):
            pass


def test_a_server_starts_on_a_full_disk(joining, monkeypatch, caplog):
    def mkdir(path, **options):
        if path.name.startswith(".server-"):
            raise OSError(errno.ENOSPC, "No space left on device")
        os.makedirs(path, exist_ok=True)

    monkeypatch.setattr(Path, "mkdir", mkdir)
    with joining("a"), joining("b"):
        assert "No space left on device" in caplog.text


def test_sqlite_has_one_server_and_no_lease(tmp_path):
    wms = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path).wms
    assert wms.member is None and all(duty.is_permitted for duty in wms.duties)
    file = tmp_path / "jobs.db"
    with claim_sqlite(file), pytest.raises(Conflict, match="need MySQL"), claim_sqlite(file):
        pass
