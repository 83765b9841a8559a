"""Splitting by events, and merge jobs."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.core.spec import MergeRule, Needs, Payload

CAMPAIGN = """
JobType = "MC";  Executable = "simulate.sh";  Arguments = "%(FirstEvent)s %(NbEvents)s";
OutputSandbox = {"hits.txt"};  Splittable = true;  NbEvents = 1003;  CPUPerEvent = 360;  SizePerEvent = 50;
CEName = "ccali.in2p3.fr/bqs-A";
"""


def job(text):
    return jdl.parse('Executable = "a.sh";' + text)


def test_a_campaign():
    description = jdl.parse(CAMPAIGN)
    assert (description.kind, description.count, description.warnings) == ("events", 101, [])
    assert description.payload(0, 1).arguments == ("0", "10")
    assert description.attributes(100)["Arguments"] == "994 9"
    assert description.needs(0) is description.needs(100)
    assert description.needs(0) == Needs(
        expected_seconds=3600, time_is_computed=True, job_type="MC", ce_name="ccali.in2p3.fr/bqs-A"
    )
    assert description.merge == MergeRule()
    assert description.merge_needs() == replace(
        description.needs(0), expected_seconds=0, time_is_computed=False, pilot_level=2
    )
    assert description.merge_needs({"Priority": "5", "CPUTime": "7"}).expected_seconds == 7
    assert description.merge_payload(1) == Payload("", output_sandbox=("hits.txt",))


def test_a_short_queue_gets_more_and_shorter_subjobs():
    description = jdl.parse(CAMPAIGN)
    assert [description.count_within(limit) for limit in (0, 86400, 3600, 1)] == [101, 101, 144, 1003]
    resized = description.resized(144)
    assert (resized.count, resized.needs(0).expected_seconds, description.count) == (144, 2520, 101)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("EventsPerJob = 4", [4, 4, 2]),
        ("EventsPerJob = 40; CPUPerEvent = 3600", [10]),
        ("CPUPerEvent = 900", [4, 3, 3]),
        ('CPUPerEvent = "1 ms"; SizePerEvent = "400 MB"', [5, 5]),
        ("CPUPerEvent = 0.1; SizePerEvent = 409600", [5, 5]),
        ('CPUPerEvent = 60; TargetRunTime = "5 min"', [5, 5]),
        ("CPUPerEvent = 1; SizePerEvent = 1024; TargetOutputSize = 5", [5, 5]),
        ("CPUPerEvent = 60; WallTime = 400", [5, 5]),
    ],
)
def test_sizes(text, sizes):
    description = job("Splittable = true; NbEvents = 10;" + text)
    assert [description.payload(index, 1).events for index in range(description.count)] == sizes


@given(
    st.integers(1, 300),
    st.sampled_from(["CPUPerEvent", "EventsPerJob"]),
    st.integers(1, 5000),
    st.integers(0, 10**6),
    st.integers(0, 5000),
)
def test_subjobs_partition_their_events(total, rule, amount, size, limit):
    text = f"Splittable = true; NbEvents = {total}; {rule} = {amount}; SizePerEvent = {size};"
    description = job(text + 'Arguments = "%(FirstEvent)s %(NbEvents)s"')
    description = description.resized(description.count_within(limit))
    events = []
    for index in range(description.count):
        payload = description.payload(index, 1)
        assert payload.events > 0
        assert payload.arguments == (str(payload.first_event), str(payload.events))
        events += range(payload.first_event, payload.first_event + payload.events)
    assert events == list(range(total))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("CPUPerEvent = 1", "needs NbEvents"),
        ("NbEvents = 0; EventsPerJob = 1", "NbEvents: '0' is not between"),
        ("NbEvents = -5; EventsPerJob = 1", "NbEvents: '-5' is not between"),
        ("NbEvents = 1e30; EventsPerJob = 1", "NbEvents: '1e30' is not between"),
        ("NbEvents = 1e9; EventsPerJob = 1", "NbEvents makes 1000000000 subjobs"),
        ("NbEvents = 5; CPUPerEvent = 0", "CPUPerEvent: '0' must be above 0"),
        ("NbEvents = 5; EventsPerJob = 1; MergeFanIn = 1", "MergeFanIn: .*at least 2"),
        ("NbEvents = 5; EventsPerJob = 1; MinSuccessFraction = 90", "MinSuccessFraction: .*at most 1"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(BadInput, match=cause):
        job("Splittable = true;" + text)


def test_the_merge_keeps_what_all_subjobs_share():
    description = job(
        """Splittable = true; NbEvents = 10; EventsPerJob = 5; Arguments = x; StdOutput = log;
        InputSandbox = {lib, "in%n"}; Environment = {"A=%j", "B=%n"}; OutputSandbox = {"h%n.txt", sum};
        OutputData = part; OutputPath = "/g/run%n"; OutputSE = disk; MergeOutputData = all;
        MergeExecutable = m.sh; MergeArguments = "%(NbEvents)s %j"; MergeFanIn = 8;
        MergeAssociative = true; MinSuccessFraction = 0.9"""
    )
    assert description.merge == MergeRule(8, 0.9)
    assert description.merge_payload(7) == Payload(
        "m.sh",
        ("10", "7"),
        stdout="log",
        environment=(("A", "7"),),
        input_sandbox=("lib",),
        unpack=("lib",),
        output_sandbox=("h*.txt", "sum"),
        output_data=("all",),
        output_se=("disk",),
        output_path="/g",
    )
    assert [one.key for one in description.local_inputs() if one.executable] == ["a.sh", "m.sh"]


def seeds(text):
    description = job(f'{text}; Arguments = "%(Seed)s"')
    found = [int(description.payload(index, 7 + index).arguments[0]) for index in range(description.count)]
    assert found == [int(description.payload(index, 1).arguments[0]) for index in range(description.count)]
    return found


@pytest.mark.parametrize(
    ("sample", "extension"),
    [
        ("Splittable = true; NbEvents = 400; EventsPerJob = 100", "FirstEvent = 400; EventsPerJob = 7"),
        ("Splittable = true; NbEvents = 1e12; EventsPerJob = 9e8", "FirstEvent = 1000800000000"),
        ('Split = "production:1-50"', 'Split = "production:51-90"'),
        ("Parameters = 50; ParameterStep = 1", "ParameterStart = 51"),
        ("Parameters = {a, a, b}", "Parameters = {a, c, b}"),
        ('JobName = "_PARAM_"; Parameters = 50', "Parameters = 99; ParameterStart = 50"),
    ],
)
def test_seeds_differ_across_a_sample_and_its_extension_and_suit_pythia(sample, extension):
    both = seeds(sample) + seeds(f"{sample}; {extension}")
    assert len(set(both)) == len(both) and 1 <= min(both) <= max(both) <= 900_000_000


def test_a_plain_job_can_have_a_splits_placeholder_as_text():
    description = job('Arguments = {"%%(Seed)s", "%%(other)s"}')
    assert (description.payload(0, 1).arguments, description.refusals) == (("%(Seed)s", "%%(other)s"), ())


def test_first_event_moves_the_ranges():
    description = job("Splittable = true; FirstEvent = 400; NbEvents = 250; EventsPerJob = 100")
    ranges = [(one.first_event, one.events) for one in (description.payload(n, 1) for n in range(3))]
    assert ranges == [(400, 100), (500, 100), (600, 50)]


def test_a_users_own_seeds_win_and_the_index_has_a_form_for_arithmetic():
    description = job('Parameters.Seed = 20; ParameterStep.Seed = 5; Arguments = "%(Seed)s %n %(Index)s"')
    assert description.payload(8, 1).arguments == ("41", "08", "8")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Splittable = true; NbEvents = 1799999926; EventsPerJob = 899999963", "one seed"),
        ("Splittable = true; NbEvents = 4; EventsPerJob = 2; Merge = false", "always merged"),
        ("Parameters = 2; MinSuccessFraction = 0.5", "add Merge = true"),
        ("MergeExecutable = m", "nothing to merge"),
        (
            'Parameters = 2; MergeExecutable = m; StdOutput = "n.txt"; OutputSandbox = {"n.txt", "a"}',
            "a log or data",
        ),
        ('Arguments = {"--seed", "%(Seed)s"}', "isn't split"),
        ('Nodes = {[Arguments = "%(Seed)s"]}', "isn't split"),
        ("Splittable = true; NbEvents = 4; EventsPerJob = 2; StartEvent = 4", "did you mean FirstEvent"),
        ('Parameters = 2; Merge = true; OutputData = "o.txt"; MergeOutputData = "all.txt"', "'all.txt'"),
        ('Parameters = 2; MergeExecutable = m; MergeArguments = "%(NbEvents)s"', "nothing fills"),
    ],
)
def test_a_merge_or_a_split_that_cant_be_done_as_asked_is_refused(text, cause):
    (refusal,) = job(text).refusals
    assert cause in refusal


@pytest.mark.parametrize("result", ["h.root", "h.root.tar", "LFN:/a/h.root", "c_1.txt", "c_*", "plots/a.png"])
def test_the_built_in_merge_may_be_asked_for_what_the_subjobs_make(result):
    outputs = 'OutputData = "d/h.root"; OutputSandbox = {"c_%n.txt", "plots"}'
    assert job(f'Parameters = 2; Merge = true; {outputs}; MergeOutputData = "{result}"').refusals == ()


def test_other_parents_merge_when_asked():
    assert job("Parameters = 2").merge is None
    assert job("Parameters = 2; Merge = false; MergeExecutable = m").merge is None
    assert job("Parameters = 2; Merge = true").merge == MergeRule()
    description = job("Nodes = {[]}; MergeExecutable = m; OutputSandbox = a; MergeOutputSandbox = b")
    assert description.merge_payload(1) == Payload("m", output_sandbox=("b",))


def test_a_program_gets_a_tree_only_if_it_is_said_to_be_associative():
    text = "Splittable = true; NbEvents = 10; EventsPerJob = 1; MergeExecutable = m.sh; MergeFanIn = 2;"
    once, tree = job(text), job(text + "MergeAssociative = true")
    assert (once.merge.fan_in, tree.merge.fan_in) == (0, 2)
    assert "add MergeAssociative = true" in once.warnings[0] and not tree.warnings
