import pytest

from dirac_wms.agents.batch.base import JobRef, State
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.core.errors import BadInput
from tests.batch.documented.bench import GROUPS, NODE_TYPES, adapter, recorded, reply


@pytest.fixture
def kind():
    return "lsf"


def test_resources_reach_the_system(bench):
    bench.configure(queue="long", account="physics", directives=["-x", '-R "select[fast]"'])
    job = bench.understood(cores=4, memory_mb=3000, gpus=2, seconds=3601)
    wanted = {"-n": "4", "-M": "3000MB", "-gpu": "num=2", "-W": "1:01", "-q": "long", "-P": "physics"}
    assert (wanted | {"-x": "", "-rn": ""}).items() <= job["options"].items()
    assert job["requirements"] == ["span[hosts=1] rusage[mem=3000MB]", "select[fast]"]


def test_node_groups_reach_the_system(bench):
    bench.configure(node_types=NODE_TYPES, options={"memory_per_core": True})
    assert bench.understood(cores=40, memory_mb=800, node_groups=GROUPS)["requirements"] == [
        "8*{select[fast] span[ptile=4] rusage[mem=200MB]}"
        " + 32*{select[bigmem] span[ptile=8] rusage[mem=100MB]}"
    ]
    assert bench.understood(cores=8, node_groups=GROUPS[:1])["requirements"] == ["select[fast] span[ptile=4]"]


def test_memory_is_reserved_as_the_site_counts_it_and_limited_as_a_whole(bench):
    bench.site.switch_on("per_task")
    job = bench.understood(cores=4, memory_mb=3000)
    assert (job["requirements"], job["options"]["-M"]) == (["span[hosts=1] rusage[mem=750MB]"], "3000MB")


@pytest.mark.parametrize(
    ("word", "reason", "counts", "stuck"),
    [
        ("PEND", "Not enough job slot(s): 25 hosts;", True, False),
        ("PEND", "Host's per-user job slot limit reached: 1 host;", True, False),
        ("PEND", "The job array has reached its running element limit;", False, False),
        ("PEND", "Job dependency condition not satisfied;", False, False),
        ("PEND", "The job has a specified start time;", False, False),
        ("PEND", "The user has reached his/her job slot limit;", False, False),
        ("PEND", "User has reached the per-user job slot limit of the queue;", False, False),
        ("PEND", "One of the user's groups has reached its job slot limit;", False, False),
        ("PEND", "Dependency condition invalid or never satisfied;", False, True),
        ("PEND", "Job no longer satisfies queue PROCLIMIT configuration;", False, True),
        ("PSUSP", "The job was suspended by LSF admin or root while pending;", False, True),
    ],
)
def test_a_pending_reason_says_whether_a_job_is_in_the_way_or_stuck(word, reason, counts, stuck):
    system, listing = adapter("lsf"), reply(f"7|{word}|-|-|main|sweep[3]|{reason}\n")
    (status,) = system.parse_status(listing)
    assert (system.count_listed(listing), status.stuck) == (counts, stuck)
    assert (status.state, status.reason) == (State.QUEUED, f"{word}: {reason[:-1]}")


def test_the_limit_on_pending_jobs_is_a_refusal(bench):
    bench.site.switch_on("threshold")
    with pytest.raises(Rejected, match="Pending job threshold reached"):
        bench.submit()


def test_the_limits_are_the_queues(bench):
    assert bench.system.longest_seconds() == 48 * 3600
    assert bench.system.largest_node() == {"cores": 12, "memory_mb": 32256, "disk_mb": 0, "gpus": 2}
    bench.configure(queue="long")
    assert bench.system.longest_seconds() == 0
    bench.configure(queue="long", directives=["-q short"])
    assert bench.system.longest_seconds() == 2 * 3600
    assert bench.system.largest_node() == {"cores": 4, "memory_mb": 12288, "disk_mb": 0, "gpus": 2}
    assert ["bhosts", "-w", "-X", "small"] in bench.site.calls()


def test_the_sites_directive_replaces_ours(bench):
    bench.configure(directives=["-W 5 -env all"])
    assert {"-W": "5", "-env": "all"}.items() <= bench.understood(seconds=60)["options"].items()
    with pytest.raises(BadInput, match="can't hold -J"):
        adapter("lsf", directives=["-J mine"])


def test_the_script_can_be_an_argument(bench):
    bench.site.switch_on("parse_script")
    bench.configure(options={"script_as_argument": True})
    assert bench.understood(cores=3)["options"]["-n"] == "3"
    assert bench.site.calls() == [["bsub", "./batch.sh"]]


def test_exit_codes_and_causes(bench):
    assert bench.ended(bench.submit("exit 0")).exit_code == 0
    assert bench.ended(bench.submit("exit 3")).exit_code == 3
    bench.site.switch_on("time_is_up")
    late = bench.ended(bench.submit("sleep 600"))
    assert late.exit_code is None
    assert late.reason.startswith("TERM_RUNLIMIT")


def test_several_accounts_take_one_command(tmp_path):
    jobs = [JobRef(name=name, folder=tmp_path, unix_account=name) for name in ("ann", "bob")]
    (command,) = adapter("lsf").status_commands(jobs)
    assert command.words[-2:] == ["-u", "all"]


@pytest.mark.parametrize("word", ["UNKWN", "ZOMBI"])
def test_a_job_on_an_unreachable_host_is_alive(word):
    (status,) = adapter("lsf").parse_status(reply(f"7|{word}|-|-|main|name|-\n"))
    assert status.state is State.UNKNOWN


@pytest.mark.parametrize(
    "answer",
    [
        *(reply('{"RECORDS": [{"JOBID": "7"'), reply("7|RUN|-|-|main|a|-\n", code=255)),
        *(reply(stderr="LSF is down"), reply(stderr="User permission denied")),
    ],
)
def test_a_listing_that_cannot_be_trusted_is_a_failed_poll(answer):
    with pytest.raises(BatchError):
        adapter("lsf").parse_status(answer)


def test_recorded_replies():
    system = adapter("lsf")
    assert system.parse_submit(reply(recorded("lsf-bsub-reply.txt"))) == "764254593"
    assert system.is_harmless(recorded("lsf-bkill-reply.txt"))
    assert not system.parse_status(reply(stderr=recorded("lsf-bjobs-notfound.stderr.txt"), code=255))
    with pytest.raises(BatchError):
        system.parse_status(reply(recorded("lsf-bjobs-l-done.txt")))


def test_recorded_listing():
    # It was made with other fields, so ours are picked from it.
    rows = [line.split("|") for line in recorded("lsf-bjobs-o-delimited.txt").splitlines()]
    text = "".join("|".join([*row[:3], "-", row[8], row[-1], "-\n"]) for row in rows)
    listed = adapter("lsf").parse_status(reply(text))
    assert [each.state.value for each in listed] == ["ended", *["queued"] * 2, *["running"] * 3, "ended"]
    first, *_, last = listed
    assert (first.name, first.reason[:13], first.exit_code) == ("aiida-1033269", "TERM_RUNLIMIT", None)
    assert (last.batch_id, last.exit_code) == ("764399747", 0)
