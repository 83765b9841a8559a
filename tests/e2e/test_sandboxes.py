"""Files and words reach the payload, and come back, as they were."""

import json
import os
import signal
import sys

import pytest

from tests.e2e.relay import Relay

pytestmark = pytest.mark.e2e

WORDS = ["[a]", "{b,c}", "d;e", 'say "hi"', "it's", "100%", "back\\slash", "", "two words", "$HOME", "*"]
PRINT_WORDS = f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n"


def tree(folder):
    return {
        str(path.relative_to(folder)): path.is_dir() or (path.read_bytes(), os.access(path, os.X_OK))
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("{" + ", ".join(map(json.dumps, WORDS)) + "}", WORDS),
        (json.dumps(" ".join("'" + word.replace("'", "'\\''") + "'" for word in WORDS)), WORDS),
        ("\"$DIRAC_WMS_CORES '' words.p*\"", ["1", "", "words.py"]),
        ('"%s $DIRAC_WMS_CORES"; Parameters = {"$(id);x"}', ["$(id);x", "1"]),
    ],
    ids=["list", "quoted", "shell", "placeholder"],
)
def test_the_payload_sees_the_intended_words(site, arguments, words):
    site.write("words.py", PRINT_WORDS)
    job = site.submit(f'Executable = "words.py"; Arguments = {arguments};')
    site.cli("wait", job)
    site.cli("output", job)
    (log,) = (site.work / str(job)).rglob("std.out")
    assert json.loads(log.read_text()) == words


def test_folders_modes_names_and_globs_come_back_the_same(site):
    site.write("in/data/deep/er/naïve 名前.txt", "é\n")
    site.write("in/data/tool", "#!/bin/sh\n")
    site.write("in/data/.hidden", "")
    (site.work / "in/data/empty").mkdir()
    (site.work / "in/data/noise").write_bytes(os.urandom(3 << 20))
    for name in ("a 1.csv", "b[2].csv"):
        site.write(f"in/{name}", name)
    attributes = 'InputSandbox = {"in/data/", "in/*.csv"}; OutputSandbox = {"data", "*.csv", "*.none"};'
    jdl = site.script_job("true", attributes)

    job = json.loads(site.cli("submit", jdl, "--json", cwd=site.home).stdout)[0]["JobID"]
    site.cli("wait", job)
    site.cli("output", job)
    logs = {"std.out": (b"", False), "std.err": (b"", False)}
    assert tree(site.work / str(job)) == tree(site.work / "in") | logs


def test_a_script_runs_without_its_execute_bit_and_with_crlf(site):
    (site.work / "dos.sh").write_bytes(b"#!/bin/sh\r\necho ran #\r\n")
    job = site.submit('Executable = "dos.sh";')
    site.cli("wait", job)
    assert site.output(job) == "ran\n"


@pytest.mark.parametrize(
    ("script", "cause"), [("head -c 9000000 /dev/urandom > result.dat", "limit"), ("true", "result.dat")]
)
def test_oversized_or_missing_output_fails_plainly_and_the_logs_come_back(site, script, cause):
    job = site.submit(site.script_job(f"echo the log; {script}", 'OutputSandbox = {"result.dat"};'))
    (record,) = site.json("wait", job, code=1)
    assert cause in record["MinorStatus"] and record["Attempts"] == 1
    assert site.output(job) == "the log\n"


def test_a_result_survives_the_servers_death_during_its_upload(cluster):
    server = cluster.start_server()

    def mid_upload(request, reply):
        if request.startswith(b"PUT") and len(request) > 1 << 20:
            server.send_signal(signal.SIGKILL)
            return True
        return False

    noise = cluster.work / "noise"
    noise.write_bytes(os.urandom(4 << 20))
    with Relay(cluster, mid_upload) as relay:
        cluster.start_agent(env={"DIRAC_WMS_URL": relay.url})
        script = f"echo ran >> {cluster.work}/runs; cp {noise} ."
        job = cluster.submit(cluster.script_job(script, 'OutputSandbox = "noise";'))
        assert relay.has_cut.wait(90)
        server.wait()
        cluster.start_server()
        assert cluster.json("wait", job)[0]["Attempts"] == 1
    cluster.cli("output", job)
    assert (cluster.work / f"{job}/noise").read_bytes() == noise.read_bytes()
    assert (cluster.work / "runs").read_text() == "ran\n"


def test_a_node_reads_its_predecessors_log_and_keeps_its_own(site):
    job = site.submit("""Type = "DAG"; Executable = "/bin/sh"; Nodes = [
        a = [description = [Arguments = {"-c", "echo from a"}; OutputSandbox = {"std.out"}]];
        b = [description = [Arguments = {"-c", "echo b read; cat std.out"};
            InputSandbox = {root.nodes.a.description.OutputSandbox[0]}]]];""")
    site.cli("wait", job)
    assert site.output(job, f"{job + 2}/std.out") == "b read\nfrom a\n"
    assert "same" in site.cli("replay", job + 2).stdout.partition("std.out")[2]


def test_times_go_in_pass_between_nodes_and_come_back(site):
    times = {"o.bam": 1_700_000_000_100_000_000, "o.bai": 1_700_000_000_200_000_000}
    for name, time_ns in times.items():
        os.utime(site.write(name, name), ns=(time_ns, time_ns))
    job = site.submit("""Type = "DAG"; Executable = "/bin/cp"; Nodes = [
        a = [description = [Arguments = "-p o.bam a.bam"; InputSandbox = "o.bam"; OutputSandbox = {"a.bam"}]];
        b = [description = [Arguments = "-p o.bai a.bai"; InputSandbox = "o.bai"; OutputSandbox = {"a.bai"}]];
        c = [description = [Executable = "/bin/true"; OutputSandbox = {"a.bai", "a.bam"}; InputSandbox = {
            root.nodes.a.description.OutputSandbox[0], root.nodes.b.description.OutputSandbox[0]}]]];""")
    site.cli("wait", job)
    site.cli("output", job + 3)
    back = {name: next(site.work.rglob(f"a{name[1:]}")).stat().st_mtime_ns for name in times}
    assert back == times


def test_catalogue_files_all_have_one_time(site):
    for name in ("o.bam", "o.bai"):
        site.put(f"/times/{name}", name * 100_000)
    job = site.submit(site.script_job("stat -c %y o.ba? | uniq | wc -l", 'InputData = "/times/*";'))
    site.cli("wait", job)
    site.cli("data", "get", "/times")
    assert site.output(job) == "1\n"
    assert len({path.stat().st_mtime_ns for path in (site.work / "times").iterdir()}) == 1


def test_a_request_id_goes_by_the_content_of_files_and_not_their_times(site):
    path, jdl = site.write("in.txt", "same"), site.script_job("true", 'InputSandbox = "in.txt";')
    job = site.submit(jdl, "--request-id", "times")
    os.utime(path, (5, 5))
    assert site.submit(jdl, "--request-id", "times") == job
    path.write_text("else")
    assert "differs" in site.cli("submit", jdl, "--request-id", "times", code=2).stderr


def test_a_merge_gets_no_input_that_a_glob_matches(site):
    site.write("cuts.txt", "1000\n")
    attributes = 'Parameters = {1, 2}; Arguments = "%s"; Merge = true; InputSandbox = "cuts.txt";'
    job = site.submit(site.script_job("echo $1 >n.txt", f'{attributes} OutputSandbox = "*.txt";'))
    site.cli("wait", job)
    assert site.output(job, "n.txt") == "1\n2\n"
    assert not (site.work / f"{job}/cuts.txt").exists()
