import datetime
import inspect
import os
import pickle

import pytest

from dirac_wms import BadInput, JdlError, Job, TooLarge, jdl, placeholder
from dirac_wms.client.keywords import Keywords, Resources
from dirac_wms.jdl import names


def read(job):
    """As the command line would read the printed JDL."""
    return jdl.parse(str(job))


def arguments(job):
    description = read(job)
    return [list(description.payload(index, 7).arguments) for index in range(description.count)]


def test_keywords_are_attributes_that_have_an_effect():
    known = {k: names.lookup(k.replace("_", "")) for k in Keywords.__annotations__ if k != "attributes"}
    assert [keyword for keyword, found in known.items() if not found or found.unhonoured] == []
    assert {known[k] for k in Resources.__annotations__} == {a for a in names.ATTRIBUTES if a.changeable}
    assert set(Keywords.__annotations__) < set(inspect.signature(Job).parameters)


def test_a_job_is_printed_as_jdl():
    job = Job(
        executable="fit.sh",
        arguments=["-n", 3, ""],
        memory="2GB",
        wall_time=datetime.timedelta(hours=1),
        depends_on=[3, 4],
        site=None,
        attributes={"Notify": "a@b.org", "Mine": {"a": [1, "x"]}},
    )
    assert job.jdl == (
        'Executable = "fit.sh";\nArguments = {"-n", 3, ""};\nMemory = "2GB";\nWallTime = 3600;\n'
        'DependsOn = {3, 4};\nNotify = "a@b.org";\nMine = [a = {1, "x"}];\n'
    )
    assert (job.check(), job.count, repr(job)) == ([], 1, "<Job 'fit.sh': 1 job>")


class Frame:
    columns = ("a", "b")

    def __getitem__(self, name):
        return {"a": (1, 2), "b": ("x", "%s")}[name]

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    "parameters",
    [
        {"a": range(1, 3), "b": (b for b in ("x", "%s"))},
        [{"a": 1, "b": "x"}, {"b": "%s", "a": 2}],
        Frame(),
    ],
    ids=["columns", "rows", "frame"],
)
def test_named_parameters(parameters):
    words = [placeholder("a"), f"--b={placeholder('b')}", placeholder("index"), "%n"]
    job = Job(executable="x", arguments=words, parameters=parameters)
    assert arguments(job) == [["1", "--b=x", "0", "%n"], ["2", "--b=%s", "1", "%n"]]
    assert arguments(job.replace(memory=5)) == arguments(job)


@pytest.mark.parametrize("values", [range(3), range(9, -4, -5), range(5, 6), [-0.5, "a b", ""]])
def test_a_list_of_parameters(values):
    job = Job(executable="x", arguments=[placeholder()], parameters=values)
    assert arguments(job) == [[str(value)] for value in values]


def test_numpy_values():
    numpy = pytest.importorskip("numpy")
    words = [placeholder(), numpy.True_, numpy.array(3), numpy.int8(4), numpy.str_("a")]
    job = Job(executable="x", arguments=words, parameters=numpy.array([0.1, 2], dtype="float32"))
    assert arguments(job) == [["0.1", "true", "3", "4", "a"], ["2.0", "true", "3", "4", "a"]]


def test_a_range_is_not_spelt_out():
    assert len(Job(executable="x", parameters=range(1_000_000)).jdl) < 100
    with pytest.raises(TooLarge, match="the limit is 1000000"):
        Job(executable="x", parameters=range(10**30))


def test_splits():
    words = [placeholder("first_event"), placeholder("events")]
    job = Job(executable="x", arguments=words, nb_events=5, events_per_job=3)
    assert (arguments(job), repr(job)) == ([["0", "3"], ["3", "2"]], "<Job 'x': 2 jobs and a merge>")
    job = Job(executable="x", arguments=[placeholder("input_file")], input_data="/d/*", files_per_job=1)
    assert job.count is None
    assert read(job).resized(1).payload(0, 7, ["/d/a"]).arguments == ("a",)


def test_later_changes_to_a_list_dont_reach_the_job():
    words = ["a"]
    job = Job(executable="x", arguments=words)
    words.append("b")
    assert arguments(job.replace(priority=2)) == [["a"]]


def test_the_jdl_names_a_dialect_that_the_reader_would_not_choose():
    job = Job(executable="x", arguments=["_PARAM_"], parameters=["a"])
    assert job.jdl.startswith("# Submit this with --dialect dirac\n")
    assert jdl.parse(job.jdl, dialect="dirac").payload(0, 1).arguments == ("_PARAM_",)


def test_jdl_can_be_changed_by_keywords():
    text = "Executable = x; Arguments = {%s}; Parameters = 3; ParameterStep = 2; MaxRAM = 5; Site = a;"
    job = Job.from_jdl(text)
    assert job.jdl == text
    changed = job.replace(memory=9, site=None, environment={"A": "%s", "B": placeholder()}, depends_on=4)
    description = read(changed)
    assert (description.needs(0).memory_mb, description.needs(0).sites) == (9, ())
    assert description.payload(1, 7).environment == (("A", "%s"), ("B", "3"))
    assert (description.depends_on, changed.check()) == ((4,), [])
    assert arguments(changed.replace(parameters=["q"])) == [["q"]]


def test_a_glite_jdl_keeps_added_text():
    job = Job.from_jdl('Executable = x; Parameters = 2; JobName = "_PARAM_";')
    assert arguments(job.replace(arguments=["%s"])) == [["%s"], ["%s"]]
    for keywords in ({"arguments": ["_PARAM_"]}, {"parameters": range(2, 5)}):
        with pytest.raises(BadInput, match=r"(?i)glite"):
            job.replace(**keywords)


def test_input_files_are_found_where_the_job_was_made(tmp_path, monkeypatch):
    (tmp_path / "in.txt").touch()
    (tmp_path / "a.jdl").write_text('Executable = x; Arguments = "$1"; InputSandbox = in.txt; LogLevl = 1;')
    monkeypatch.chdir(tmp_path)
    by_keywords, by_file = Job(executable="x", input_sandbox="in.txt"), Job.from_file("a.jdl", args=["v"])
    monkeypatch.chdir("/")
    assert by_keywords.check() == []
    assert by_file.check()[0].startswith("a.jdl:1:")
    assert by_file.replace(gpus=1).check() == ["LogLevl is not a known name; did you mean LogLevel?"]
    assert arguments(by_file) == [["v"]]
    with pytest.raises(BadInput, match=f"'gone', which is not in {tmp_path}"):
        by_keywords.replace(input_sandbox=["gone"]).check()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"memroy": 1}, "unknown keyword 'memroy'; the nearest is 'memory'"),
        ({"cores": 1}, "the nearest is 'number_of_processors'"),
        ({"stdout": "a"}, "the nearest is 'std_output'"),
        ({"name": "a"}, "the nearest is 'job_name'"),
        ({"MaxRAM": 1}, "the nearest is 'memory'"),
        ({"max_wait_time": 1}, r"attributes=\{'MaxWaitTime': ...\}"),
        ({"memory": 1, "attributes": {"MaxRAM": 2}}, "both as a keyword and"),
        ({"attributes": ["a"]}, "must map JDL names"),
        ({"memory": "lots"}, "^Memory: 'lots' is not a number"),
        ({"executable": None}, "^this job has no Executable"),
        ({"parameters": 10}, r"such as range\(10\)"),
        ({"parameters": "abc"}, "must be a list"),
        ({"parameters": []}, "is empty"),
        ({"parameters": {}}, "is empty"),
        ({"parameters": [{"a": 1}, {"b": 1}]}, "every row must have the names a"),
        ({"parameters": {"m": [1], "M": [2]}}, "letter case"),
        ({"parameters": {"a": [1], "b": [1, 2]}}, "equally long"),
        ({"depends_on": object()}, "DependsOn: a value of type object"),
    ],
)
def test_mistakes_are_refused_at_once(keywords, message):
    with pytest.raises(BadInput, match=message):
        Job(**{"executable": "x", **keywords})


def test_a_mistake_in_jdl_has_its_place():
    with pytest.raises(JdlError, match=r"^job.jdl:2:10: Memory"):
        Job.from_jdl("Executable = x;\nMemory = lots;")


def test_a_job_can_be_sent_to_another_process(tmp_path):
    (tmp_path / "a.jdl").write_text('Executable = "$1"; InputSandbox = "a.jdl";')
    loaded = Job.from_file(tmp_path / "a.jdl", args=["x"])
    made = Job(executable="x", folder=tmp_path, input_sandbox="a.jdl", parameters=range(3))
    for job in (loaded, loaded.replace(memory=5), made):
        again = pickle.loads(pickle.dumps(job))
        assert (again.jdl, again.check()) == (job.jdl, job.check())
        assert again.replace(priority=2).jdl == job.replace(priority=2).jdl


def test_a_copy_of_the_whole_environment_loses_the_tokens(monkeypatch):
    monkeypatch.setattr(os, "environ", {"DIRAC_WMS_TOKEN": "secret", "BEARER_TOKEN": "secret", "A": "1"})
    job = Job(executable="x", environment={**os.environ, "B": 2})
    assert job.jdl == 'Executable = "x";\nEnvironment = {"A=1", "B=2"};\n'
    assert "secret" in job.replace(environment={"DIRAC_WMS_TOKEN": "secret"}).jdl


def test_a_sample_is_extended_with_other_seeds():
    words = [placeholder("first_event"), placeholder("seed")]
    sample = Job(executable="x", arguments=words, nb_events=4, events_per_job=2)
    given = [*arguments(sample), *arguments(sample.replace(first_event=4))]
    assert [first for first, _ in given] == ["0", "2", "4", "6"]
    assert len({int(seed) for _, seed in given}) == 4
