"""What direct mode must do on any system."""

from tests.support.batch import PYTHON
from tests.support.cluster import until


def offline_ce(system, **settings):
    """Its batch jobs run in a network namespace with no route."""
    python = system.folder / "offline-python"
    if not python.exists():
        python.write_text(f'#!/bin/sh\nexec unshare --map-current-user --net {PYTHON} "$@"\n')
        python.chmod(0o755)
    quick = {"poll_seconds": 0.3, "submissions_per_minute": 6000, "total_cpus": 16}
    return {"mode": "direct", "python": str(python), "environment": system.environment, **quick, **settings}


def run_one_and_kill_one(cluster, spool, user, env=None):
    """For a site whose agent is running. Both jobs must run as `user`."""
    cluster.write("shipped.txt", "from the sandbox\n")
    script = "cat shipped.txt; id -un; /sbin/ip route show table all | wc -l; seq 20000 >big"
    attributes = 'InputSandbox = {"shipped.txt"}; OutputSandbox = {"big"};'
    job = cluster.submit(cluster.script_job(script, attributes), env=env)
    endless = cluster.submit('Executable = "/bin/sleep"; Arguments = "600";', env=env)
    cluster.await_state(endless, "Running")
    cluster.client.kill(endless)

    assert cluster.await_state(job, "Outputready")["Attempts"] == 1
    assert cluster.output(job) == f"from the sandbox\n{user}\n0\n"
    assert (cluster.work / str(job) / "big").read_text().endswith("\n20000\n")
    history = cluster.cli("history", job).stdout
    places = [history.index(state) for state in ("Waiting", "Queued", "Running", "Done", "Outputready")]
    assert places == sorted(places)
    batch_id = cluster.client.parameters(job)[0]["Parameters"]["LocalBatchId"]
    assert f"In the local queue as {batch_id}" in history
    # A folder goes only when the batch system has said that its job is over.
    until(lambda: not list(spool.iterdir()), "the spool to be empty")
