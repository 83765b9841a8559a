"""Direct mode end to end, on a real Slurm. Every batch job runs in a network namespace with no route."""

import itertools
import json
import os
import pwd
import signal
import subprocess
from collections import Counter
from contextlib import suppress

import pytest

from dirac_wms.agents.direct.folder import Folder
from dirac_wms.wire.transport import Connection
from tests.batch.direct_trial import offline_ce
from tests.support.batch import PYTHON, REAL
from tests.support.cluster import Cluster, file_sizes, setting, until

pytestmark = [*REAL, pytest.mark.e2e]

_numbers = itertools.count()


class Site:
    """A server, and an agent whose one CE is in direct mode."""

    def __init__(self, cluster, slurm):
        self.cluster, self.slurm = cluster, slurm
        self.spool = slurm.folder / f"spool-{next(_numbers)}"
        self.scratch = slurm.folder / "scratch"
        self.scratch.mkdir(exist_ok=True)
        self.scratch.chmod(0o1777)
        self.agent = None

    def start(self, **changes):
        folders = {"spool": str(self.spool), "scratch": str(self.scratch)}
        ce = offline_ce(self.slurm, **{"type": "slurm", "slots": 4, **folders, **changes})
        config = self.cluster.write("agent.yaml", json.dumps({"site": "here", "ces": [ce]}))
        self.agent = self.cluster.spawn("agent", "--config", config, "--state", self.cluster.folder / "agent")

    def gated_job(self, then="", attributes=""):
        """A running job that waits for the file `go`, and its folder in the spool."""
        work = self.cluster.work
        script = f"echo early; echo >> {work}/runs; until [ -e {work}/go ]; do sleep 0.05; done; {then}"
        job = self.cluster.submit(self.cluster.script_job(script, attributes))
        self.cluster.await_state(job, "Running")
        self.cluster.await_file("runs")
        (folder,) = self.spool.iterdir()
        return job, folder

    def parameters(self, job):
        return self.cluster.client.parameters(job)[0]["Parameters"]

    def history(self, job):
        return self.cluster.cli("history", job).stdout

    def shown(self, job):
        self.cluster.await_reason(job, "In the local queue as")
        return self.slurm.run("scontrol", "show", "job", self.parameters(job)["LocalBatchId"])

    def await_empty(self):
        until(lambda: not list(self.spool.iterdir()), "the spool to be empty")
        until(lambda: not self.slurm.run("squeue", "-h"), "the queue to be empty")

    def batch_jobs(self):
        """Ended ones too."""
        folders = self.slurm.run("squeue", "-h", "--states=all", "--format=%Z").split()
        return sum(folder.startswith(f"{self.spool}/") for folder in folders)


@pytest.fixture
def site(slurm, tmp_path):
    with Cluster(tmp_path) as cluster:
        (tmp_path / "disk").mkdir()
        cluster.start_server(setting("storage_elements", [{"name": "disk", "url": f"{tmp_path}/disk"}]))
        yield Site(cluster, slurm)


def test_a_job_with_no_network_gets_its_inputs_and_returns_everything(site):
    cluster = site.cluster
    site.start()
    cluster.put("/data/in.txt", "from the catalogue\n")
    cluster.write("shipped.txt", "from the sandbox\n")
    script = """
        cat shipped.txt in.txt | tee made.txt
        echo routes $(ip route show table all | wc -l) cores $DIRAC_WMS_CORES
        head -c 100000 /dev/urandom | tee big.bin | sha256sum
        seq 20000 >&2
    """
    attributes = """
        InputSandbox = {"shipped.txt"}; InputData = {"/data/in.txt"}; NumberOfProcessors = 2;
        OutputSandbox = {"big.bin"}; OutputData = {"made.txt"}; OutputPath = "made";
        Environment = {"PATH=/usr/sbin:/usr/bin:/bin"};
    """
    job = cluster.submit(cluster.script_job(script, attributes))
    cluster.await_state(job, "Outputready")

    lines = cluster.output(job).splitlines()
    assert lines[:3] == ["from the sandbox", "from the catalogue", "routes 0 cores 2"]
    fetched = cluster.work / str(job)
    assert subprocess.check_output(["sha256sum", fetched / "big.bin"], text=True)[:64] == lines[3][:64]
    assert (fetched / "std.err").read_text().split() == [str(n) for n in range(1, 20001)]
    cluster.client.output_data(job, cluster.work / "data")
    (made,) = (cluster.work / "data").rglob("made.txt")
    assert made.read_text() == "from the sandbox\nfrom the catalogue\n"
    history = site.history(job)
    places = [history.index(state) for state in ("Waiting", "Queued", "Running", "Done", "Outputready")]
    assert places == sorted(places)
    parameters = site.parameters(job)
    assert f"In the local queue as {parameters['LocalBatchId']}" in history
    assert parameters["WorkerNode"] == os.uname().nodename
    site.await_empty()


def test_subjobs_and_their_merge_are_each_one_batch_job(site):
    site.start()
    attributes = "Splittable = true; NbEvents = 30; EventsPerJob = 10; Merge = true;"
    parent = site.cluster.submit(site.cluster.script_job("echo part $DIRAC_WMS_INDEX", attributes))
    site.cluster.await_state(parent, "Outputready")
    assert site.cluster.output(parent) == "part 0\npart 1\npart 2\n"
    assert site.batch_jobs() == len(site.cluster.subjobs(parent)) == 4


def test_a_job_ends_while_the_agent_is_dead_and_is_not_run_again(site):
    cluster = site.cluster
    site.start()
    job, folder = site.gated_job("echo late")
    (login,) = (cluster.folder / "agent").glob("direct/*/pilot.json")
    (record,) = login.parent.glob("*.job")
    saved = json.loads(record.read_text())
    spooled = b""
    for path in file_sizes(folder):
        # The pilot writes its heartbeat under one name, and then renames it.
        with suppress(FileNotFoundError):
            spooled += path.read_bytes()
    assert saved["name"].encode() in spooled
    for secret in (json.loads(login.read_text())["token"], saved["job"]["key"], cluster.endpoint.token):
        assert secret.encode() not in spooled
    site.agent.kill()
    site.agent.wait()
    # As if it had died between submitting the job and recording its id.
    record.write_text(json.dumps({**saved, "batch_id": ""}))
    cluster.write("go", "")
    until(lambda: not site.slurm.run("squeue", "-h"), "the batch job to end")
    assert cluster.job(job)["Status"] == "Running"

    site.start()
    cluster.await_state(job, "Outputready")
    assert (cluster.output(job), cluster.await_file("runs")) == ("early\nlate\n", "\n")
    assert site.batch_jobs() == len(cluster.client.pilots()) == 1
    site.await_empty()


def test_a_restarted_agent_can_peek_at_a_job_and_kill_it(site):
    cluster = site.cluster
    site.start()
    job, _ = site.gated_job()
    site.agent.send_signal(signal.SIGTERM)
    assert site.agent.wait() == 0
    site.start()
    until(lambda: cluster.client.log(job) == b"early\n", "a peek")
    cluster.client.kill(job)
    site.await_empty()
    assert (cluster.job(job)["Status"], cluster.client.log(job)) == ("Killed", b"early\n")
    assert site.batch_jobs() == 1


def test_resources_and_node_groups_reach_slurm_and_a_kill_cancels(site):
    cluster = site.cluster
    types = {"quick": {"nodes": 2, "cores": 8, "selector": "fast"}, "large": {"nodes": 4, "cores": 8}}
    site.start(queue="closed", node_types=types)
    true = 'Executable = "/bin/true";'
    plain = cluster.submit(f"{true} NumberOfProcessors = 3; Memory = 700; WallTime = 3000;")
    wide = cluster.submit(true + 'NodeGroups = {"2:quick:ppn=4", "4:large:ppn=8"};')
    for text in ("CPUs/Task=3", "MinMemoryNode=700M", "TimeLimit=01:00:00"):
        assert text in site.shown(plain)
    for text in ("NumCPUs=8 ", "Features=fast", "NumCPUs=32 ", "Features=large", "TimeLimit=03:00:00"):
        assert text in site.shown(wide)
    cluster.client.kill([plain, wide])
    site.await_empty()


def test_groups_of_nodes_and_gpus_are_really_given(site):
    cluster = site.cluster
    types = {"quick": {"nodes": 2, "cores": 8, "selector": "fast"}, "large": {"nodes": 4, "cores": 8}}
    # srun needs the network, and would listen on every address.
    site.start(queue="nodes", node_types=types, gpus=2, python=PYTHON)
    script = f"""
        export WORD=inherited LD_PRELOAD={site.slurm.environment["LOOPBACK_SO"]}
        for group in 0 1; do srun --het-group=$group sh -c 'echo $SLURMD_NODENAME $WORD'; done
    """
    wide = cluster.submit(cluster.script_job(script, 'NodeGroups = {"2:quick:ppn=4", "4:large:ppn=8"};'))
    cluster.await_state(wide, "Outputready")
    expected = {f"fast{n} inherited": 4 for n in (1, 2)} | {f"large{n} inherited": 8 for n in (1, 2, 3, 4)}
    assert Counter(cluster.output(wide).splitlines()) == expected

    # With three of the four GPUs taken, only Slurm can know which is left.
    hog = ["sbatch", "--partition=nodes", "--output=/dev/null", "--wrap=exec sleep 600"]
    site.slurm.run(*hog, "--nodelist=fast1", "--gres=gpu:2")
    site.slurm.run(*hog, "--nodelist=fast2", "--gres=gpu:1")
    until(lambda: site.slurm.run("squeue", "-h", "--format=%t").split() == ["R", "R"], "both to run")
    job = cluster.submit(cluster.script_job("echo $CUDA_VISIBLE_DEVICES", "GPUs = 1;"))
    cluster.await_state(job, "Outputready")
    assert cluster.output(job) == "1\n"


def test_the_tasks_that_srun_starts_on_several_nodes_meet(site):
    cluster = site.cluster
    site.start(
        queue="nodes", node_types={"quick": {"nodes": 2, "cores": 8, "selector": "fast"}}, python=PYTHON
    )
    # srun would listen on every address.
    script = f"""export LD_PRELOAD={site.slurm.environment["LOOPBACK_SO"]}
        srun sh -c 'echo $(dirac-wms-job meet up --tasks $SLURM_NTASKS --message $SLURMD_NODENAME)'"""
    job = cluster.submit(cluster.script_job(script, 'NodeGroups = {"2:quick:ppn=2"};'))
    cluster.await_state(job, "Outputready")
    assert cluster.output(job).splitlines() == ["0 fast1 1 fast1 2 fast2 3 fast2"] * 4


def test_a_refused_job_is_handed_back_in_slurms_words(site):
    site.start(directives=["--constraint=nothing"])
    job = site.cluster.submit('Executable = "/bin/true";')
    until(lambda: "Invalid feature specification" in site.history(job), "the refusal")
    until(lambda: "feature" in site.cluster.client.sites()[0]["CEs"][0]["Reason"], "the site to say so")
    site.agent.terminate()
    site.agent.wait()
    site.start()
    site.cluster.await_state(job, "Outputready")
    assert site.batch_jobs() == 1


def test_a_batch_job_that_leaves_no_report_says_why_and_is_tried_again(site):
    once = site.cluster.work / "once"
    site.start(setup=f"if mkdir {once}; then echo no such module; exit 7; fi")
    job = site.cluster.submit('Executable = "/bin/true"; ShallowRetryCount = 0;')
    site.cluster.await_state(job, "Outputready")
    assert "exit code 7): The CE's setup failed with code 7: no such module" in site.history(job)
    assert site.batch_jobs() == 2


def test_a_link_in_the_spool_loses_the_attempt_and_ends_its_batch_job(site):
    site.start()
    job, folder = site.gated_job()
    (folder / "out/link").symlink_to(site.cluster.write("elsewhere", "{}"))
    (folder / "out/link").replace(folder / "out/report.json")
    until(lambda: "report.json is not a plain" in site.history(job), "the loss")
    until(lambda: not folder.exists(), "its batch job to end")
    site.cluster.write("go", "")
    site.cluster.await_state(job, "Outputready")


def test_a_map_runs_jobs_as_their_owners_and_refuses_others(site):
    cluster, user = site.cluster, site.slurm.user
    accounts = cluster.write("accounts", f"# who may run here\nana {user}\n")
    site.start(account_map=str(accounts))
    ana, bob = ({"DIRAC_WMS_TOKEN": cluster.client.create_token(name)} for name in ("ana", "bob"))
    script = "id -un; seq 20000 > big; cp big kept"
    jdl = cluster.script_job(script, 'OutputSandbox = {"big"}; OutputData = {"kept"};')
    refused, job = cluster.submit(jdl, env=bob), cluster.submit(jdl, env=ana)
    cluster.await_state(job, "Outputready")
    assert cluster.output(job).split()[0] == user
    assert (cluster.work / str(job) / "big").read_text().endswith("\n20000\n")
    shown = site.slurm.run("scontrol", "show", "job", site.parameters(job)["LocalBatchId"])
    assert f"UserId={user}({pwd.getpwnam(user).pw_uid})" in shown
    assert (cluster.job(refused)["Status"], site.batch_jobs()) == ("Waiting", 1)
    site.await_empty()


def test_a_jobs_folder_is_open_only_to_its_account_which_writes_only_in_out(slurm):
    folder = Folder(slurm.folder / "attempt")
    folder.create(slurm.user)
    folder.put("order.json", b"{}")

    def can(user, right, path):
        words, group = ["test", right, path], pwd.getpwnam(user).pw_gid
        return not subprocess.run(words, user=user, group=group, extra_groups=[]).returncode

    order = folder.path / "order.json"
    assert can(slurm.user, "-r", order) and can(slurm.user, "-w", folder.out)
    assert not (can(slurm.user, "-w", order) or can(slurm.user, "-w", folder.path))
    assert not (can("nobody", "-r", order) or can("nobody", "-x", folder.out))


def test_the_agent_runs_copy_commands_without_its_token(site):
    copy = site.cluster.write("copy", '#!/bin/sh\necho "$1 token=$DIRAC_WMS_TOKEN" > "$2"\n')
    site.start(copy_commands={"root": [str(copy), "{source}", "{target}"]})
    url = "root://127.0.0.1//remote.txt"
    job = site.cluster.submit(
        f'Executable = "/bin/cat"; Arguments = "remote.txt"; InputSandbox = {{"{url}"}};'
    )
    site.cluster.await_state(job, "Outputready")
    assert site.cluster.output(job) == f"{url} token=\n"


def test_when_its_pilot_is_ended_the_agent_stops_its_jobs_and_makes_another(site):
    cluster = site.cluster
    site.start()
    job, folder = site.gated_job()
    (pilot,) = cluster.client.pilots()
    with Connection(cluster.endpoint) as connection:
        connection.call("updatePilot", {"id": pilot["PilotID"], "ended": "An operator ended it"})
    until(lambda: not folder.exists(), "the first batch job to end")
    cluster.write("go", "")
    cluster.await_state(job, "Outputready")
    assert site.batch_jobs() == len(cluster.client.pilots()) == 2


def test_a_result_waits_in_the_spool_for_the_server(site):
    cluster = site.cluster
    site.start()
    job, _ = site.gated_job("seq 20000")
    cluster.stop_server()
    cluster.write("go", "")
    until(lambda: not site.slurm.run("squeue", "-h"), "the batch job to end")
    cluster.start_server()
    cluster.await_state(job, "Outputready")
    assert cluster.output(job).endswith("\n20000\n") and site.batch_jobs() == 1
