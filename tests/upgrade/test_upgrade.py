"""What a release stored opens whole with today's code, and what it had begun is finished."""

import csv
import io
import json
import tarfile

import pytest

from tests.support.cluster import Cluster, until
from tests.support.needs import ROOT
from tests.upgrade import old_state
from tests.upgrade.old_state import ENDED, HALF_DONE, LARGE, REFUSED_TODAY, SETTINGS, account_of, files_in
from tests.upgrade.releases import RELEASES, check_out, use_code

pytestmark = pytest.mark.e2e
NO_LOGIN = dict.fromkeys(("DIRAC_WMS_URL", "DIRAC_WMS_TOKEN", "DIRAC_WMS_FINGERPRINT"))
# The tests of one database share its state, which takes long to make.
DATABASES = [
    pytest.param("sqlite", marks=pytest.mark.xdist_group("upgrade-sqlite")),
    pytest.param("mariadb", marks=[pytest.mark.xdist_group("upgrade-mariadb"), pytest.mark.server]),
]


@pytest.fixture(scope="module", params=RELEASES.values(), ids=RELEASES)
def release(request, tmp_path_factory):
    return check_out(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module", params=DATABASES)
def new_databases(request):
    """Makes an empty Job DB, and gives its setting. The first release then kept the archive in SQLite."""
    names = ("database_url",) if request.param == "mariadb" else ()
    server = request.getfixturevalue("mariadb") if names else None
    return lambda: [f"{name}={server.new_database()}" for name in names]


@pytest.fixture(scope="module")
def upgraded(release, new_databases, tmp_path_factory):
    """The server is upgraded first, under a running job, and the agent when that job has ended."""
    with Cluster(tmp_path_factory.mktemp("upgrade")) as cluster:
        use_code(cluster, release)
        old = old_state.make(cluster, new_databases(), cluster.folder / "backups")
        cluster.stop_server()
        use_code(cluster, ROOT)
        cluster.start_server()
        old.states_after = cluster.json("status", *old.unended)
        old.catalogue_after = cluster.json("data", "ls")
        (cluster.work / "gate").touch()
        cluster.cli("wait", old.ids["running"])
        cluster.cli("sites", "drain", "here")
        until(lambda: not cluster.pilots(), "the old pilot to leave")
        old.agent.terminate()
        old.agent.wait()
        cluster.cli("sites", "allow", "here")
        for site in ("here", "later"):
            cluster.start_agent(site=site)
        cluster.cli("release", *(old.ids[name] for name in ("held", *HALF_DONE)))
        yield cluster, old


def as_far_as(old, new):
    """`new`, without the fields that a later release has added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


def check_ended_jobs(cluster, old):
    said, files = account_of(cluster, old.ended, cluster.folder / "after")
    assert as_far_as(old.said, said) == old.said
    assert files.keys() == old.files.keys()
    for name, content in old.files.items():
        if name.endswith("receipt.json"):
            assert as_far_as(json.loads(content), json.loads(files[name])) == json.loads(content)
        else:
            assert files[name] == content, name
    return files


def result(cluster, job):
    cluster.cli("wait", job)
    cluster.cli("output", job)
    return files_in(cluster.work / str(job))


def lines(numbers):
    return "".join(f"{number}\n" for number in numbers).encode()


def test_jobs_that_had_ended_are_as_they_were(upgraded):
    cluster, old = upgraded
    files, ids = check_ended_jobs(cluster, old), old.ids
    archived = [job["JobID"] for job in old.said["status"] if job.get("Archived")]
    assert archived == [ids["archived"], ids["archived_campaign"], ids["archived_sample"]]
    known = {
        f"{ids['finished']}/copy": LARGE.encode(),
        f"{ids['finished']}/small": b"small\n",
        f"{ids['failed']}/std.err": b"why\n",
        f"{ids['archived']}/std.out": LARGE.encode(),
        f"{ids['merged']}/events.txt": lines(range(60)),
        f"{ids['archived_campaign']}/std.out": b"7\n8\n",
        f"{ids['dag']}/{ids['dag'] + 2}/std.out": b"made\n",
    }
    assert {name: files[f"output/{name}"] for name in known} == known
    assert len(json.loads(files[f"output/{ids['merged']}/receipt.json"])["Subjobs"]) == 6
    assert cluster.cli("jdl", ids["archived"]).stdout.strip() == ENDED["archived"].strip()


def test_jobs_that_had_not_ended_keep_their_states(upgraded):
    _, old = upgraded
    before, after = (
        [(job["JobID"], job["Status"]) for job in jobs] for jobs in (old.states, old.states_after)
    )
    assert after == before
    assert {"Ready", "Waiting", "Held", "Running"} <= {state for _, state in before}


def test_held_waiting_and_running_jobs_finish_in_one_attempt(upgraded):
    cluster, old = upgraded
    for name, printed in (("held", "freed\n"), ("waiting", LARGE), ("running", LARGE)):
        assert result(cluster, old.ids[name])["std.out"] == printed.encode()
        assert cluster.job(old.ids[name])["Attempts"] == 1
    assert result(cluster, old.ids["half_dag"] + 2)["std.out"] == b"made\n"


def test_jobs_that_submit_would_refuse_today_run_as_they_would_have(upgraded):
    cluster, old = upgraded
    ids = [old.ids[name] for name in REFUSED_TODAY]
    cluster.cli("wait", *ids)
    cluster.cli("output", *ids)
    for name in REFUSED_TODAY:
        files = files_in(cluster.work / str(old.ids[name]))
        assert files["std.out"] == (b"rana%20b\n" if name == "encoded" else b"ran\n")
        assert ("a,b" in files) == (name == "comma")
    cluster.cli("wait", old.ids["max_ram"])
    for name in ("max_ram", "misspelt", "first_event"):
        cluster.cli("submit", f"{name}.jdl", code=2)


@pytest.mark.parametrize("name", ["half_campaign", "half_tree"])
def test_a_half_done_campaign_is_merged_whole(upgraded, name):
    cluster, old = upgraded
    files = result(cluster, old.ids[name])
    assert files["events.txt"] == lines(range(60))
    assert files["count.txt"].split() == [b"10"] * 6
    assert files["std.out"] == lines(f"from {first}" for first in range(0, 60, 10))
    rows = csv.DictReader(io.StringIO(files["table.csv"].decode()))
    assert [(int(row["event"]), int(row["square"])) for row in rows] == [(n, n * n) for n in range(0, 60, 10)]
    blobs = [content for path, content in sorted(files.items()) if "blob.bin" in path]
    if "blob.bin.tar" in files:
        with tarfile.open(fileobj=io.BytesIO(files["blob.bin.tar"])) as parts:
            blobs = [parts.extractfile(member).read() for member in parts]
    assert blobs == [b"\xff%d" % first for first in range(0, 60, 10)]
    subjobs = json.loads(files["receipt.json"])["Subjobs"]
    assert [subjob["Attempt"] for subjob in subjobs] == [1] * 6


def test_a_half_done_campaign_goes_on_naming_its_files_as_it_began(upgraded):
    cluster, old = upgraded
    cluster.cli("wait", parent := old.ids["half_data"])
    cluster.cli("data", "get", "/old/half", "-D", "got")
    expected = {f"half/{parent + 1 + index}/o.txt": b"%d\n" % index for index in range(6)}
    assert files_in(cluster.work / "got") == expected
    assert "ReplaceOutput" in cluster.cli("submit", "half_data.jdl", code=2).stderr


@pytest.mark.parametrize(("name", "folder"), [("sample", "/old/once"), ("archived_sample", "/old/archived")])
def test_a_result_in_folders_named_by_job_id_stands_once(upgraded, name, folder):
    cluster, old = upgraded
    refusal = cluster.cli("submit", f"{name}.jdl", code=2).stderr
    assert f"{folder}/{old.ids[name] + 1}/e.txt holds the result for the events 0 to 9" in refusal
    cluster.submit(f"{ENDED[name]} ReplaceOutput = true;")
    reader = cluster.submit(old_state.sh("cat $(cat $DIRAC_WMS_INPUT_LIST)", f'InputData = "{folder}/";'))
    assert result(cluster, reader)["std.out"] == lines(range(20))


def test_a_result_that_the_release_doubled_fails_its_reader(upgraded):
    cluster, _ = upgraded
    reader = cluster.submit(old_state.sh("true", 'InputData = "/old/doubled/*/e.txt";'))
    cluster.cli("wait", reader, code=1)
    assert "results of the same work, which would count twice" in cluster.job(reader)["MinorStatus"]


def test_the_catalogue_is_whole_and_a_consumer_gets_all_of_its_input(upgraded):
    cluster, old = upgraded
    assert as_far_as(old.catalogue, old.catalogue_after) == old.catalogue
    (made,) = (file["Name"] for file in old.catalogue if file["Name"].endswith("/twice.txt"))
    assert cluster.client.read_data(made) == b"raw\nraw\n"
    for number in range(10, 30):
        cluster.write(f"later/{number}.txt", f"{number}\n")
    cluster.cli("data", "put", "later", "/old/later")
    assert result(cluster, old.ids["consumer"])["std.out"] == lines(range(10, 30))


def test_an_old_file_has_no_metadata_until_it_is_given_some(upgraded):
    cluster, old = upgraded
    assert {len(file["Metadata"]) for file in old.catalogue_after} == {0}
    (name,) = (file["Name"] for file in old.catalogue if file["Name"].endswith("/twice.txt"))
    cluster.client.set_metadata(name, {"Run": 7})
    assert [file["Name"] for file in cluster.client.list_data(where="Run == 7")] == [name]


def test_tokens_and_logins_stand(upgraded):
    cluster, old = upgraded
    listed = {token["TokenID"]: token for token in cluster.json("token", "list")}
    assert [as_far_as(token, listed[token["TokenID"]]) for token in old.tokens] == old.tokens
    cluster.cli("jobs", env={"DIRAC_WMS_TOKEN": old.revoked}, code=2)
    assert cluster.job(cluster.submit('Executable = "/bin/true";', env=NO_LOGIN))["Owner"] == "ana"


def test_a_request_id_still_gives_its_jobs(upgraded):
    cluster, old = upgraded
    assert list(old_state.submit(cluster, ENDED, "--request-id", "ended").values()) == old.ended


def test_an_archived_job_can_be_run_again_from_its_old_sandbox(upgraded):
    cluster, old = upgraded
    (copy,) = cluster.json("reschedule", old.ids["archived"])["copies"]
    assert result(cluster, copy["CopyID"])["std.out"] == LARGE.encode()


def test_an_old_backup_is_restored(upgraded, new_databases, tmp_path):
    source, old = upgraded
    with Cluster(tmp_path) as cluster:
        databases = new_databases()
        options = [f"--set={url}" for url in databases]
        cluster.cli("db", "restore", source.folder / "backups", "--state", cluster.state, *options)
        cluster.start_server(*SETTINGS, *databases)
        cluster.start_agent(site="later")
        check_ended_jobs(cluster, old)
        # That release's backups lack the catalogue's files.
        assert {replica["State"] for replica in cluster.replicas("/old/raw.txt").values()} == {"bad"}
        assert cluster.job(old.ids["waiting"])["Status"] == "Held"
        cluster.cli("db", "resume")
        assert result(cluster, old.ids["waiting"])["std.out"] == LARGE.encode()
