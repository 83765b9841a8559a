"""What differs most on Oracle's MySQL. DIRAC_WMS_TEST_MYSQL=1 runs all the other database tests on it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dirac_wms.db.tables.all_tables import metadata
from dirac_wms.services.servers.membership import server_records
from tests.support.mysql import MySQL
from tests.support.services import OPERATOR, TRUE, World, select

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("mysql")]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    server = MySQL()
    try:
        world = World(
            server.new_database(), tmp_path_factory.mktemp("mysql"), provenance_url=server.new_database()
        )
        assert "MariaDB" not in world.database.read(
            lambda tx: tx.connection.exec_driver_sql("SELECT VERSION()").scalar()
        )
        yield world
        world.check_books()
    finally:
        server.remove()


def test_the_migrated_schema_is_the_declared_one(world):
    assert (
        world.database.read(lambda tx: compare_metadata(MigrationContext.configure(tx.connection), metadata))
        == []
    )


def test_two_servers_claim_each_job_once(world):
    for priority in (1, 2, 3):
        world.submit(f"{TRUE} Parameters = 20; Priority = {priority};")
    first = world.wms
    world.restart()
    for place, wms in (("a", first), ("b", world.wms)):
        wms.member.join(place, "", "", lambda *_: None)
    assert sorted(bool(record["Duties"]) for record in world.database.read(server_records)) == [False, True]

    def take_all(wms, pilot):
        while len(pilot.held) < 30:
            call = pilot.call()
            pilot.hear(call, *wms.match_maker.sync([call]))

    pilots = [world.pilot(cores=30), world.pilot(cores=30)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(take_all, (first, world.wms), pilots))
    assert len({job for pilot in pilots for job, _ in pilot.held}) == 60
    for pilot in pilots:
        for job, _ in list(pilot.held):
            pilot.end(job, send=False)
        pilot.sync(free=False)


def test_a_campaign_runs_and_is_archived_and_accounted(world):
    world.put("/users/user/ana/René", b"data")
    parent = world.submit(f'{TRUE} Parameters = 3; InputData = "/users/user/ana/René"; JobName = "🙂";')
    assert len(world.pilot().run_all()) == 3
    before = world.wms.accounting.report(OPERATOR, by=["owner", "day"], parent=parent)
    assert world.wms.job_monitor.delete(select(parent))["changed"] == 1
    world.settle()
    assert world.wms.counters()["archived"]
    assert (world.state(parent), world.status(parent)["JobName"]) == ("Outputready", "🙂")
    assert world.wms.accounting.report(OPERATOR, by=["owner", "day"], parent=parent) == before
