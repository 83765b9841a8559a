"""Parameters times a split, and nodes that are split."""

import shlex

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, TooLarge

EVENTS = "Splittable = true; NbEvents = 4; EventsPerJob = 2;"
WRITER = f'a = [{EVENTS} OutputData = "o"; OutputPath = "/d/a"; %s];'
READER = 'b = [InputData = "/d/a/**/o"; FilesPerJob = 1; %s]; Dependencies = {{a, b}}'
TAKER = "b = [InputSandbox = root.nodes.a.OutputSandbox[0]]"


def parse(text):
    description = jdl.parse(f'Executable = "run"; {text}')
    description.require_no_refusal()
    return description


def dag(nodes, root=""):
    return f"{root} Nodes = [{nodes}];"


def payloads(description):
    return [description.payload(index, 0) for index in range(description.count)]


def test_each_value_has_its_own_events_sizes_and_merge():
    description = parse(
        "Parameters.Mass = {125, 300}; Parameters.N = {5, 2}; Parameters.Cost = {1200, 3600};"
        'Splittable = true; NbEvents = "%(N)s"; CPUPerEvent = "%(Cost)s"; Memory = "%(Mass)sMB";'
        'Arguments = "%(Mass)s %(FirstEvent)s %(NbEvents)s %n"; Environment = {"M=%(Mass)s", "I=%n"};'
        'MergeExecutable = "fit%(Mass)s"; MergeArguments = {"%(Mass)s", "%(NbEvents)s", "%%(Mass)s"};'
    )
    assert [" ".join(each.arguments) for each in payloads(description)] == [
        *("125 0 3 0", "125 3 2 1"),
        *("300 0 1 0", "300 1 1 1"),
    ]
    assert [description.needs(n).memory_mb for n in range(4)] == [125, 125, 300, 300]
    merges = [description.at(position)[0].merge_payload(0) for position in description.layout.final_merges]
    assert [(each.executable, *each.arguments, *each.environment) for each in merges] == [
        ("fit125", "125", "5", "%(Mass)s", ("M", "125")),
        ("fit300", "300", "2", "%(Mass)s", ("M", "300")),
    ]


@pytest.mark.parametrize("value", ["a b; rm x", "$(id)", "%n", "%j"])
def test_a_value_stays_text(value):
    description = parse(
        f'Parameters = {{"{value}"}}; {EVENTS} Arguments = "\'%s\' > x"; Environment = "V=%s";'
        'MergeExecutable = m; MergeArguments = {"%s"};'
    )
    leaf, merge = description.payload(1, 7), description.parts[0].merge_payload(7)
    assert shlex.split(leaf.shell_arguments) == [value, ">", "x"] and merge.arguments == (value,)
    assert leaf.environment == merge.environment == (("V", value),)


@pytest.mark.parametrize(
    "text",
    [
        f"Parameters = {{1, 2, 2}}; {EVENTS}",
        dag(f"a = [{EVENTS}]; b = [{EVENTS}]; c = [Parameters = 2]"),
    ],
)
def test_no_two_subjobs_share_a_seed_and_other_work_has_others(text):
    def seeds(text):
        return [int(each.arguments[0]) for each in payloads(parse(f'Arguments = "%(Seed)s"; {text}'))]

    later = text.replace("NbEvents", "FirstEvent = 4; NbEvents")
    assert seeds(text) == seeds(text) and len({*seeds(text), *seeds(later)}) == 12
    assert all(0 < seed < 900_000_000 for seed in seeds(text))
    assert seeds(f'ParameterFile = "mended.card"; {text}') == seeds(text)


def test_files_and_queries_can_differ_by_value():
    description = parse(
        'Parameters.In = {{"/a/1", "/a/2"}, {"/b/*"}}; Parameters.Year = {2025, 2026}; Parameters.N = {1, 3};'
        'InputData = "%(In)s"; InputDataQuery = Year == %(Year)s; FilesPerJob = %(N)s;'
    )
    assert description.count is None
    assert [part.file_split[:4] for part in description.parts] == [
        (("/a/1", "/a/2"), 1, 0, "Year == 2025"),
        (("/b/*",), 3, 0, "Year == 2026"),
    ]


def test_a_million_subjobs_are_never_listed():
    description = parse(
        "Parameters = 100; ParameterStep = 1;"
        'Splittable = true; NbEvents = 10000; EventsPerJob = 1; Arguments = "%s"'
    )
    last = description.payload(999_999, 0)
    assert (description.count, last.arguments, last.first_event) == (1_000_000, ("100",), 9999)


def test_a_split_node_ships_files_from_its_own_folder_and_the_root_from_its(tmp_path):
    (tmp_path / "sim").mkdir()
    (tmp_path / "sim/node.jdl").write_text(
        'Executable = "sim.sh"; Parameters = {1, 2}; Arguments = "%s"; MergeExecutable = "add.sh";'
    )
    (tmp_path / "top.jdl").write_text('InputSandbox = "shared"; Nodes = [sim = [file = "sim/node.jdl"]];')
    description = jdl.load(tmp_path / "top.jdl")
    assert {(each.key, each.folder) for each in description.local_inputs()} == {
        *(("sim/shared", ""), ("sim/sim.sh", "sim"), ("sim/add.sh", "sim"))
    }
    assert [each.arguments for each in payloads(description)] == [("1",), ("2",)]
    assert description.parts[0].merge_payload(0).folder == "sim"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f'Parameters = 2; {EVENTS} InputData = "/a"; FilesPerJob = 1', "Parameters Splittable FilesPerJob"),
        ("Parameters = 2; Splittable = true; NbEvents = 9", "Parameters Splittable EventsPerJob"),
        ('Parameters = 2; InputData = "/a/*"; FilesPerJob = 1; OpenEnded = true', "Parameters OpenEnded"),
        (f"Parameters.NbEvents = {{1, 2}}; {EVENTS}", "Parameters.NbEvents Splittable"),
        (f'Parameters = {{1, 2}}; {EVENTS} OutputData = "LFN:/a/o%(Seed)s"', "OutputData placeholder"),
        (f'Parameters = {{1, 2}}; {EVENTS} MergeArguments = "%(Seed)s"; MergeExecutable = m', "%(Seed)s"),
        ('Parameters = {4, x}; Splittable = true; NbEvents = "%s"; EventsPerJob = 1', "NbEvents 'x'"),
        ('Parameters = {2, ""}; Splittable = true; NbEvents = 9; EventsPerJob = "%s"', "EventsPerJob ''"),
        (f"Parameters = 1001; {EVENTS}", "Parameters Splittable 1,000"),
        ("Parameters = 3; Splittable = true; NbEvents = 400000; EventsPerJob = 1", "1,200,000"),
        (dag("a = []", EVENTS), "Splittable Nodes"),
        (dag(f"a = [Parameters = 2; {EVENTS}]"), "Parameters Splittable"),
        (dag("a = [Splittable = true; NbEvents = 9]"), "Nodes Splittable EventsPerJob"),
        (dag('a = [InputData = "/a/*"; FilesPerJob = 1]', "OpenEnded = true;"), "OpenEnded Nodes"),
        (dag(f"a = [{EVENTS}]", "Merge = true;"), "Merge Splittable"),
        (dag("a = [MergeExecutable = m]"), "MergeExecutable"),
        (dag(f"a = [{EVENTS}]; b = []", 'Arguments = "%(Seed)s";'), "%(Seed)s"),
        (
            dag("a = [Parameters = 2; OutputSandbox = o]; b = [InputSandbox = root.nodes.a.OutputSandbox]"),
            "Merge",
        ),
        (dag(WRITER % "" + READER.partition("Dep")[0] % ""), "InputData OutputData Dependencies"),
        (dag(WRITER.replace('"o"', '"o*"') % "" + READER % ""), "InputData OutputData glob"),
        (dag(WRITER.replace('"/d/a"', '"/d/a/%%j"') % "" + READER % ""), "InputData OutputData %j"),
        (dag(WRITER % "MinSuccessFraction = 0.5" + READER % ""), "MinSuccessFraction Dependencies"),
        (dag(WRITER % "OutputSandbox = o; MergeOutputData = o" + TAKER), "InputSandbox MergeOutputSandbox"),
        (dag(WRITER % "OutputSandbox = {o, p}; MergeOutputSandbox = p" + TAKER), "takes MergeOutputSandbox"),
        (dag(WRITER % "" + READER % "BytesPerJob = 9"), "OutputData BytesPerJob"),
        (dag(WRITER % "" + READER % "InputDataQuery = Run > 1"), "OutputData InputDataQuery"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_names(text, words):
    with pytest.raises((BadInput, TooLarge)) as refusal:
        parse(text)
    assert [word for word in words.split() if word not in refusal.value.message] == []
