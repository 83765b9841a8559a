"""Listing, banning, draining and allowing sites."""

import pytest

from tests.support.cluster import is_alive, until

pytestmark = pytest.mark.e2e


def site(grid, name):
    return next(found for found in grid.json("sites") if found["Site"] == name)


def hanging_job(grid):
    """Its first attempt runs at north until `go` exists. Returns its id and the payload's process id."""
    script = f"""[ $DIRAC_WMS_ATTEMPT = 1 ] || exit 0
        echo $$ > {grid.work}/started; until [ -e {grid.work}/go ]; do sleep 0.05; done"""
    grid.client.set_site_state("south", "Banned")
    job = grid.submit(grid.script_job(script, "ShallowRetryCount = 0;"))
    pid = int(grid.await_file("started"))
    grid.await_state(job, "Running")
    grid.client.set_site_state("south", "Active")
    return job, pid


def test_sites_lists_what_the_agents_registered(grid):
    (ce,) = site(grid, "north")["CEs"]
    assert (ce["Name"], ce["Cores"], ce["StorageElements"]) == ("local", 2, ["north-disk"])
    heading, *rows = (line.split("\t") for line in grid.cli("sites").stdout.splitlines())
    shown = [dict(zip(heading, row, strict=True)) for row in rows]
    assert [(row["Site"], row["State"], row["Storage"]) for row in shown] == [
        ("north", "Active", "north-disk"),
        ("south", "Active", "south-disk"),
    ]


def test_only_an_operator_changes_a_site_and_it_must_exist(grid):
    ana = {"DIRAC_WMS_TOKEN": grid.client.create_token("ana")}
    assert "operator" in grid.cli("sites", "ban", "north", env=ana, code=2).stderr
    assert "the nearest is 'north'" in grid.cli("sites", "drain", "nort", code=2).stderr
    assert [found["State"] for found in grid.json("sites", env=ana)] == ["Active", "Active"]


def test_a_banned_site_finishes_its_jobs_and_gets_no_more_until_it_is_allowed(grid):
    running, _ = hanging_job(grid)
    assert grid.cli("sites", "ban", "north", "--reason", "bad disks").stdout == "Site north is Banned\n"
    assert "bad disks" in site(grid, "north")["Reason"]
    bound = grid.submit('Executable = "/bin/true"; Site = "north";')
    free = grid.submit('Executable = "/bin/true"; Parameters = 6;')
    (grid.work / "go").touch()
    assert grid.json("wait", running, free)[0]["Attempts"] == 1
    assert {job["Site"] for job in grid.subjobs(free)} == {"south/local"}
    assert grid.job(bound)["Status"] == "Waiting"
    assert grid.json("sites", "allow", "north") == {"Site": "north", "State": "Active"}
    grid.cli("wait", bound)


def test_a_draining_sites_pilot_leaves_after_its_job(grid):
    job, _ = hanging_job(grid)
    grid.cli("sites", "drain", "north")
    found = site(grid, "north")
    assert (found["State"], found["CEs"][0]["Pilots"]) == ("Draining", 1)
    waiting = grid.submit('Executable = "/bin/true"; Site = "north";')
    (grid.work / "go").touch()
    assert grid.json("wait", job)[0]["Attempts"] == 1
    until(lambda: not grid.client.sites()[0]["CEs"][0]["Pilots"], "the pilot to leave")
    assert grid.job(waiting)["Status"] == "Waiting"
    grid.cli("sites", "allow", "north")
    grid.cli("wait", waiting)


@pytest.mark.parametrize("action", ["ban", "drain"])
def test_now_moves_a_running_job_and_spends_no_retry(grid, action):
    job, payload = hanging_job(grid)
    grid.cli("sites", action, "north", "--now", "--reason", "power cut")
    (record,) = grid.json("wait", job)
    assert (record["Site"], record["Attempts"]) == ("south/local", 2)
    assert "power cut" in grid.cli("history", job).stdout
    until(lambda: not is_alive(payload), "the evicted payload to end")


def test_the_replica_manager_feeds_another_site_when_the_datas_is_banned(grid):
    for name in "abc":
        grid.put(f"/stranded/{name}", f"{name}\n", "north-disk")
    grid.cli("sites", "ban", "north")
    script = 'xargs cat < "$DIRAC_WMS_INPUT_LIST"'
    parent = grid.submit(grid.script_job(script, 'InputData = "/stranded/"; FilesPerJob = 2; Merge = true;'))
    grid.cli("wait", parent)
    assert grid.output(parent) == "a\nb\nc\n"
    assert {job["Site"] for job in grid.subjobs(parent)} == {"south/local"}
    assert [grid.replicas(f"/stranded/{name}")["south-disk"]["State"] for name in "abc"] == ["good"] * 3
