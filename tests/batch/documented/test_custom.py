"""The adapter that settings describe, and its profile for BQS."""

import pytest

from dirac_wms.agents.batch.base import State
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.core.errors import BadInput
from tests.batch.documented.bench import GROUPS, NODE_TYPES, adapter, recorded, reply


@pytest.fixture
def kind():
    return "custom"


def test_resources_reach_the_system(bench):
    bench.configure(queue="long", account="physics", directives=["-x"], node_types=NODE_TYPES)
    job = bench.understood(cores=40, memory_mb=3000, gpus=2, seconds=61, node_groups=GROUPS)
    wanted = {"-n": "40", "-M": "3000MB", "-gpu": "num=2", "-W": "2", "-q": "long", "-P": "physics", "-x": ""}
    assert wanted.items() <= job["options"].items()
    assert job["requirements"] == ["8*{select[fast] span[ptile=4]} + 32*{select[bigmem] span[ptile=8]}"]


def test_what_has_no_value_is_left_out(bench):
    words = ["bsub", "-x", "-q", "{queue}", "-rn", "-W{minutes}", "-n", "{cores}", "-M", "{memory_mb}MB"]
    bench.configure(options={"submit": words})
    assert not bench.understood()["options"].keys() & {"-q", "-P", "-M", "-gpu", "-W"}
    assert bench.site.calls() == [["bsub", "-x", "-rn", "-n", "1"]]


def test_the_script_can_be_an_argument_and_end_with_a_directive(bench):
    bench.site.switch_on("parse_script")
    bench.configure(directives=["-x"], options={"submit": ["bsub", "{script}"], "last_directive": "-G last"})
    assert bench.understood()["options"]["-G"] == "last"
    assert "#BSUB -x\n#BSUB -G last\ncd " in bench.system.preview(bench.job())


def test_an_exit_code_is_believed_only_in_an_exited_state(bench):
    job = bench.submit("exit 3")
    assert bench.ended(job).exit_code == 3
    bench.configure(options={"exited_states": ["DONE"], "ended_states": ["EXIT"]})
    assert (bench.status(job).state, bench.status(job).exit_code) == (State.ENDED, None)


def test_waiting_jobs_come_from_the_listing_by_default(bench):
    bench.configure(options={"queued": [], "queued_pattern": ""})
    bench.running()
    bench.site.switch_on("full")
    bench.submit()
    assert bench.system.count_queued() == 1


def test_a_pattern_that_a_banner_matches_too_takes_no_id(bench):
    bench.site.switch_on("banner")
    bench.configure(options={"submit_pattern": r"Job <(?P<id>\d+)>"})
    job = bench.job()
    with pytest.raises(Uncertain):
        bench.system.submit(job)
    assert bench.status(job.ref()).batch_id == "101"


def test_a_failure_can_hide_behind_exit_code_0():
    with pytest.raises(BatchError):
        adapter("custom").parse_status(reply(stderr="LSF is down"))


def test_a_pattern_that_matches_none_of_our_jobs_is_a_failed_poll(bench):
    job = bench.submit()
    bench.configure(options={"status_pattern": r"^(?P<id>\d+) (?P<name>\S+) (?P<state>\w+)$"})
    with pytest.raises(BatchError, match=f"status_pattern matches no line.*{job.name}"):
        bench.status(job)


def test_groups_can_be_joined_by_nothing(bench):
    bench.configure(
        node_types=NODE_TYPES, options={"node_group": ["<{selector}>"], "node_group_separator": ""}
    )
    assert "<fast><bigmem>" in bench.system.preview(bench.job(node_groups=GROUPS))


def test_an_odd_folder_never_fills_a_placeholder(bench):
    bench.configure(options={"submit": ["sh", "-c", "bsub -cwd {workdir}"]})
    job = bench.submit()
    assert bench.site.job(job.name)["folder"] == str(job.folder)
    with pytest.raises(Rejected, match="work_folder"):
        bench.submit(parent="a; touch b")


def test_node_groups_are_offered_as_far_as_the_options_go(bench):
    assert bench.system.max_node_groups > 1
    assert adapter("bqs").max_node_groups == 0
    bench.configure(node_types=NODE_TYPES, options={"max_node_groups": 1})
    with pytest.raises(Rejected, match="at most 1 group"):
        bench.submit(node_groups=GROUPS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"status": []}, "options.status is needed"),
        ({"stauts": ["a"]}, "the nearest is 'status'"),
        ({"submit": "bsub -x"}, "options.submit must be a list of words"),
        ({"submit": ["{name}"]}, "starts with a program"),
        ({"submit": ["bsub", "{memroy_mb}"]}, "unknown placeholder 'memroy_mb'; the nearest is 'memory_mb'"),
        ({"submit": ["bsub", "{name.__class__}"]}, "unknown placeholder"),
        ({"submit": ["bsub", "{}"]}, "unknown placeholder"),
        ({"submit": ["bsub", "{cores:>9}"]}, "only a name in braces"),
        ({"templates": ["-J {name"]}, "unmatched brace"),
        ({"templates": ["-J {name}\ntouch x"]}, "one line"),
        ({"templates": ["-R {node_groups}"]}, "needs {name}"),
        ({"templates": ["-J {name}"]}, "need each other"),
        ({"status": ["bjobs", "{ids}"]}, "options.status: '{ids}' has an unknown placeholder"),
        ({"templates": "-J {name},-R {node_groups}"}, "must be a list"),
        ({"cancel": ["bkill"]}, "needs {ids}"),
        ({"prefix": "BSUB"}, "must start with #"),
        ({"last_directive": "a\nb"}, "one line"),
        ({"submit_pattern": "(?P<id>"}, "options.submit_pattern is not a regular expression"),
        ({"submit_pattern": r"(\d+)"}, "needs a group (?P<id>...)"),
        (
            {"status_pattern": "(?P<id>.)(?P<name>.)(?P<stat>.)"},
            "unknown group 'stat'; the nearest is 'state'",
        ),
        ({"status_pattern": "(?P<id>.)(?P<name>.)"}, "needs a group (?P<state>...)"),
        ({"no_jobs_pattern": "none|"}, "matches empty text"),
        ({"cpus": []}, "options.cpus and cpus_pattern need each other"),
        ({"ended_states": ["RUN"]}, "'RUN' is listed twice"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(BadInput) as raised:
        adapter("custom", options=options)
    assert message in str(raised.value)


@pytest.mark.parametrize("settings", [{"account": "physics"}, {"gpus": 1}, {"node_types": NODE_TYPES}])
def test_a_setting_that_would_not_reach_the_system_is_refused(settings):
    with pytest.raises(BadInput, match="no template in options passes"):
        adapter("bqs", **settings)


def test_recorded_lsf_replies():
    pattern = r"^ *(?P<id>\d+)\|(?P<state>\w+)\|(?P<reason>[^|]*)\|.*\|(?P<name>.*)$"
    system = adapter("custom", options={"status_pattern": pattern})
    assert system.parse_submit(reply(recorded("lsf-bsub-reply.txt"))) == "764254593"
    listed = system.parse_status(reply(recorded("lsf-bjobs-o-delimited.txt")))
    assert [each.state.value for each in listed] == ["ended", *["queued"] * 2, *["running"] * 3, "ended"]
    assert listed[0].reason.startswith("TERM_RUNLIMIT")


@pytest.mark.parametrize("kind", ["bqs"])
def test_bqs_knows_a_job_by_its_name_in_any_column(bench):
    bench.configure(queue="long")
    job = bench.submit(memory_mb=500)
    assert job.batch_id == job.name
    understood = bench.site.job(job.name)["options"]
    assert {"-q": "long", "M": "500MB"}.items() <= understood.items() and "proc" not in understood
    bench.site.replace("qjob", f"echo 17 someone {job.name} WAITING")
    assert bench.status(job).state is State.UNKNOWN


@pytest.mark.parametrize("kind", ["bqs"])
def test_bqs_is_given_cores_and_time_in_the_sites_unit(bench):
    bench.configure(options={"units_per_second": 2.5})
    understood = bench.understood(cores=4, seconds=101)["options"]
    assert {"proc": "4", "machine": "1", "T": "253"}.items() <= understood.items()


@pytest.mark.parametrize("kind", ["bqs"])
def test_the_sites_options_replace_the_profiles(bench):
    bench.configure(account="physics", options={"templates": ["-N {name}", "-l group={account}"]})
    assert bench.understood()["options"]["-l"] == "group=physics"
