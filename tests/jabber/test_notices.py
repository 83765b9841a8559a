"""The message at a job's end, with the services alone."""

import pytest

from dirac_wms.core.errors import JdlError, Unavailable
from dirac_wms.db.tables.notice_tables import notices
from dirac_wms.jabber.settings import ServerAccount
from dirac_wms.services.control.service import Kill, Reschedule
from dirac_wms.services.jabber.notices import CLAIM_SECONDS
from tests.support.archive import DAY, delete, jump, live_ids
from tests.support.services import ANA, BOB, TRUE, World

NOTIFY = TRUE + 'Notify = "Ana@chat.org";'


@pytest.fixture
def world(database_url, tmp_path):
    account = ServerAccount(
        address="wms@chat.org",
        password_file="unused",
        users={"ana@chat.org": "ana"},
        notify_domains=("Lab.org",),
        notices_per_hour=3,
    )
    made = World(database_url, tmp_path, jabber=account)
    made.sent = []
    connect(made)
    yield made
    made.database.close()


def connect(world):
    world.wms.notices.send = world.sent.extend


def told(world):
    world.settle()
    return [notice.job_id for notice in world.sent]


def test_a_campaign_gets_one_message_at_its_first_end(world):
    parent = world.submit(NOTIFY + 'Parameters = 3; JobName = "scan";')
    world.submit()
    assert told(world) == []
    world.pilot().run_all(lambda job: "failed" if job["job"] == parent + 2 else "succeeded")
    ((_, address, text),) = world.sent
    assert address == "ana@chat.org"
    assert text.startswith(f"Job {parent} (scan) is Failed")
    assert "2 Outputready" in text
    world.command(Reschedule, parent)
    world.settle()
    world.pilot().run_all()
    jump(world, DAY)
    assert (told(world), world.rows(notices)) == ([parent], [])


def test_it_outlasts_an_outage_a_restart_and_archiving(world):
    first, second, later = (world.submit(NOTIFY) for _ in range(3))
    world.command(Kill, first)
    delete(world, first)
    assert told(world) == [first]
    world.restart()
    world.command(Kill, second)
    delete(world, second)
    assert (told(world), live_ids(world)) == ([first], [later])
    world.restart()
    connect(world)
    assert told(world) == [first, second]


def test_another_server_sends_it_only_if_the_first_gets_no_confirmation(world):
    job, other = world.submit(NOTIFY), world.wms
    world.restart()

    def send_and_lose_the_link(_):
        other.notices.run_once()
        raise Unavailable("gone")

    world.wms.notices.send = send_and_lose_the_link
    world.command(Kill, job)
    world.wms.notices.run_once()
    world.wms = other
    assert told(world) == []
    world.now += CLAIM_SECONDS
    assert told(world) == [job]
    world.now += CLAIM_SECONDS
    assert told(world) == [job]


def test_a_job_that_runs_again_before_its_message_gets_it_at_its_next_end(world):
    job = world.submit(NOTIFY)
    world.wms.notices.send = None
    world.command(Kill, job)
    world.settle()
    world.command(Reschedule, job)
    connect(world)
    assert told(world) == []
    world.pilot().run_all()
    assert ["is Outputready" in notice.text for notice in world.sent] == [True]


def test_an_owner_reaches_only_allowed_addresses_and_only_so_often(world):
    for caller, address in ((BOB, "ana@chat.org"), (ANA, "stranger@elsewhere.org")):
        accepted = world.wms.receiver.submit(caller, f'{TRUE} Notify = "{address}";')
        assert any("Notify has no effect" in warning for warning in accepted["warnings"])
    with pytest.raises(JdlError, match="not a Jabber address"):
        world.submit(TRUE + 'Notify = "a@b, c@d";')
    many = [world.submit(NOTIFY, settle=False) for _ in range(8)]
    bobs = world.submit(TRUE + 'Notify = "anyone@lab.org";', BOB)
    world.pilot(cores=20).run_all()
    assert (len(told(world)), bobs in told(world)) == (4, True)
    world.restart()
    connect(world)
    jump(world, 3599)
    assert len(told(world)) == 4
    jump(world, 1)
    assert len(set(told(world)) & set(many)) == 6
    jump(world, DAY)
    assert (len(told(world)), world.rows(notices)) == (7, [])
