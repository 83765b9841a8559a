"""Servers, an agent and people around a real Prosody."""

import signal

import pytest
import sqlalchemy as sa

from tests.support.cluster import Cluster, is_alive, setting, until
from tests.support.farm import Farm, Pilot
from tests.support.prosody import Person, Prosody, password
from tests.support.services import TRUE

pytestmark = pytest.mark.e2e
NOTIFY = 'Notify = "ana@localhost";'


@pytest.fixture
def prosody():
    with Prosody("wms", "north", "ana", "bob", "eve") as made:
        yield made


def server_settings(prosody):
    people = {"ana@localhost": "ana", "bob@localhost": "bob"}
    return setting("jabber", prosody.account("wms", users=people, agents={"north@localhost": ["north"]}))


def start_agent(cluster, prosody):
    jabber = setting("jabber", prosody.account("north", server="wms@localhost"))
    return cluster.start_agent("--set", jabber, site="north")


def await_presence(cluster, presence):
    until(
        lambda: [site["Presence"] for site in cluster.client.sites() if site["Presence"]] == [presence],
        f"{presence}",
    )


def as_ana(cluster):
    return {"DIRAC_WMS_TOKEN": cluster.client.create_token("ana")}


def check_that_a_kill_crosses_by_jabber_alone(farm, a, b):
    """From here on the database's bulletins are blank. A held call that hears nothing ends with no `stop`."""
    with sa.create_engine(farm.database_url, poolclass=sa.NullPool).begin() as database:
        database.exec_driver_sql(
            "CREATE TRIGGER blank BEFORE INSERT ON bulletins FOR EACH ROW SET NEW.news = '{}'"
        )
    with a.client() as user, b.client() as agent:
        pilot = Pilot(agent, "far")
        job = user.session.call("submitJob", jdl=TRUE + 'Site = "far";')
        until(lambda: pilot.sync(free=pilot.room, wait_seconds=1)["jobs"], "the job")
        pilot.holding = [[job, 1]]
        assert pilot.hears_of(lambda: user.kill(job), user)["stop"] == [[job, 1]]
        pilot.connection.close()


def test_two_servers_act_as_one(prosody, mariadb, tmp_path):
    with Farm(tmp_path, mariadb, server_settings(prosody), "lease_seconds=3000") as farm:
        a, b = farm.start("a"), farm.start("b")
        farm.use(b.url)
        agent = start_agent(farm, prosody)
        await_presence(farm, "online")
        farm.use(a.url)
        await_presence(farm, "online")
        assert "online" in farm.cli("sites").stdout
        check_that_a_kill_crosses_by_jabber_alone(farm, a, b)
        with Person(prosody, "ana") as ana, Person(prosody, "bob") as bob, Person(prosody, "eve") as eve:
            script = farm.script_job(f"echo $$ > {farm.work}/pid; exec sleep 1000", NOTIFY)
            job = farm.submit(script, env=as_ana(farm))
            pid = int(farm.await_file("pid"))
            farm.await_state(job, "Running")
            eve.say(f"status {job}")
            assert ana.ask(f"Status {job}, 999").splitlines() == [
                f"Job {job} is Running: {farm.job(job)['MinorStatus']}",
                "Sorry, there is no job 999",
            ]
            assert bob.ask(f"status {job}") == f"Sorry, job {job} belongs to another user"
            assert bob.ask(f"kill {job}").startswith("Say `status 209`")

            farm.client.kill(job)
            until(lambda: not is_alive(pid), "the kill to cross to the pilot's server")
            until(lambda: len(ana.heard) > 1, "the message")
            assert ana.ask("help").startswith("Say")
            assert [text.split(":")[0] for text in ana.heard[1:-1]] == [f"Job {job} is Killed"]
            assert (len(bob.heard), eve.heard) == (2, [])

            a.stop(signal.SIGTERM)
            farm.use(b.url)
            until(lambda: ana.say(f"status {job}") or len(ana.heard) > 3, "the other server to answer")
        agent.kill()
        await_presence(farm, "offline")
        logs = farm.logs()
        assert "Traceback" not in logs
        assert not any(password(name) in logs for name in ("wms", "north"))


def test_stopping_prosody_in_mid_run_only_slows_things(prosody, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_server(server_settings(prosody))
        agent = start_agent(cluster, prosody)
        await_presence(cluster, "online")
        gate = cluster.work / "gate"
        script = cluster.script_job(f"until [ -e {gate} ]; do sleep 0.05; done", NOTIFY + "Parameters = 6;")
        parent = cluster.submit(script, env=as_ana(cluster))
        cluster.await_state(parent, "Running")
        prosody.stop()
        await_presence(cluster, "unknown")
        gate.touch()
        cluster.cli("wait", parent, cluster.submit(TRUE))

        prosody.start()
        await_presence(cluster, "online")
        with Person(prosody, "ana") as ana:
            (text,) = until(lambda: ana.heard, "the message")
        assert text.startswith(f"Job {parent} is Outputready")
        agent.terminate()
        assert (agent.wait(), cluster.stop_server()) == (0, 0)
        assert "Traceback" not in cluster.logs()
