"""Metadata comes and goes with its file, chooses jobs' input, and passes to their output."""

import re

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.tables.data_tables import file_metadata
from dirac_wms.services.control.service import Release, Reschedule
from dirac_wms.services.data import replicas
from tests.support.catalogue import Worker
from tests.support.services import ANA, BOB, OPERATOR, TRUE, select

pytestmark = pytest.mark.same_sql

EVE = Caller(Role.USER, "eve", "others")
UPLOAD = "u" * 16
RAW = TRUE + 'InputData = "/raw/*";'
WRITES = 'OutputData = "o.txt"; OutputPath = "/p";'
MERGES = WRITES + 'FilesPerJob = 1; Merge = true; MergeOutputData = "o.txt";'


def described(world, pattern="/"):
    return {
        each["Name"]: each["Metadata"] for each in world.wms.catalogue.records(OPERATOR, pattern)["items"]
    }


def cause(world, job):
    status = world.status(job)
    return f"{status['Status']}: {status['MinorStatus']}"


def change(world, name, unset=(), caller=ANA, **metadata):
    world.wms.catalogue.set_metadata(caller, [name] if isinstance(name, str) else name, metadata, unset)


def upload(world, names, metadata):
    catalogue = world.wms.catalogue
    catalogue.begin_upload(ANA, UPLOAD, "/raw/", False, metadata)
    for name in names:
        world.upload(b"x", lambda file: catalogue.add_to_upload(ANA, UPLOAD, name, "", file))  # noqa: B023
    return lambda: catalogue.finish_upload(ANA, UPLOAD, len(names))


def archive(world, job):
    world.wms.job_monitor.delete(select(job))
    world.settle()
    assert world.status(job)["Archived"]


@pytest.fixture
def raw(world):
    for name, run, quality in (("a", 1, "OK"), ("b", 1, "BAD"), ("c", 2, "OK")):
        world.put(f"/raw/{name}", metadata={"Run": run, "Quality": quality, "Year": 2026})
    return Worker(world)


def test_values_come_back_exactly(world):
    given = {"Big": 2**63 - 1, "Low": -(2**63), "One": 1.0, "Tiny": 5e-324, "Yes": True, "No": False}
    given |= {"Zero": 0, "Empty": "", "Tag": "007 ", "Long": "\N{GRINNING FACE}" * 255}
    world.put("/a", metadata=given)
    assert repr(sorted(described(world)["/a"].items())) == repr(sorted(given.items()))


def test_an_upload_s_files_and_metadata_appear_together(world):
    finish = upload(world, ["/raw/a", "/raw/b"], {"Run": 1})
    assert not world.rows(file_metadata)
    with pytest.raises(Conflict, match="another upload"):
        world.wms.catalogue.begin_upload(ANA, UPLOAD, "/raw/", False, {"Run": 2})
    world.restart()
    finish()
    finish()
    assert described(world) == {"/raw/a": {"Run": 1}, "/raw/b": {"Run": 1}}


def test_the_same_content_again_adds_keys_but_changes_none_unasked(world):
    world.put("/a", metadata={"Run": 1})
    world.put("/a")
    world.put("/a", metadata={"Run": 1, "Tag": "x"})
    with pytest.raises(Conflict, match="/a exists already, with run = 1"):
        world.put("/a", metadata={"run": 1.0})
    assert described(world) == {"/a": {"Run": 1, "Tag": "x"}}


@pytest.mark.parametrize("data", [b"x", b"other"])
def test_metadata_is_replaced_and_removed_with_its_file(world, data):
    world.put("/a", metadata={"Run": 1, "Tag": "x"})
    world.put("/a", data, overwrite=True, metadata={"Run": 2})
    assert described(world) == {"/a": {"Run": 2}}
    world.wms.catalogue.remove(ANA, ["/a"])
    assert not world.rows(file_metadata)


def test_a_change_takes_effect_for_all_its_files_or_none(world):
    world.put("/a", metadata={"Run": 1, "Tag": "x", "Year": 1})
    world.put("/b", caller=BOB)
    world.put("/full", metadata={f"k{n}": n for n in range(100)})
    for other, error in (("/b", NotPermitted), ("/c", NotFound), ("/full", TooLarge)):
        with pytest.raises(error, match=other):
            change(world, ["/a", other], Run=2)
    with pytest.raises(BadInput, match="both set and unset"):
        change(world, "/a", ["run"], Run=2)
    assert described(world, "/a") == {"/a": {"Run": 1, "Tag": "x", "Year": 1}}
    change(world, ["/a", "/b"], ["TAG"], OPERATOR, RUN="two")
    assert described(world, "/?") == {"/a": {"RUN": "two", "Year": 1}, "/b": {"RUN": "two"}}


def test_an_heir_gets_the_metadata_and_the_right_to_change_it(world):
    for user in ("ana", "bob"):
        world.wms.tokens.create(user, Role.USER, "users")
    world.put("/a", metadata={"Run": 1})
    world.wms.handover.run(OPERATOR, "ana", "bob")
    change(world, "/a", caller=BOB, Tag="x")
    with pytest.raises(NotPermitted):
        change(world, "/a", Run=2)
    assert described(world) == {"/a": {"Run": 1, "Tag": "x"}}


@pytest.mark.parametrize(
    ("text", "read"),
    [
        (RAW + 'InputDataQuery = Quality == "ok";', ["ac"]),
        (RAW + 'InputDataQuery = Quality == "ok"; FilesPerJob = 1;', ["a", "c"]),
        (RAW + "InputDataQuery = Run == %s; Parameters = {1, 2};", ["ab", "c"]),
        (RAW + "InputDataQuery = Run == 1; Parameters = 2;", ["ab", "ab"]),
        (
            RAW + "InputDataQuery = Run == 1; Nodes = {[NodeName = x], [InputDataQuery = Run == 2]};",
            ["ab", "c"],
        ),
        (TRUE + 'InputData = {"/raw/c", "/raw/b", "/raw/a"}; InputDataQuery = "Run == 1";', ["ba"]),
        (TRUE + 'InputData = {"/raw/[ab]", "/raw/c*"}; InputDataQuery = Run > 1; FilesPerJob = 5;', ["c"]),
    ],
)
def test_a_query_chooses_among_the_files_of_input_data(world, raw, text, read):
    world.put("/raw/foreign", caller=EVE, metadata={"Run": 1, "Quality": "OK"})
    job = world.submit(text)
    assert ["".join(name[5:] for name in raw.read[each]) for each in sorted(raw.run())] == read
    assert world.state(job) == "Outputready"


@pytest.mark.parametrize("split", ["", "FilesPerJob = 1;"])
@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("Run > 5", "No file of InputData matches InputDataQuery, Run > 5"),
        ("Run == 1 || isUndefined(Qualty)", r"the metadata key Qualty \(did you mean Quality\?\)"),
    ],
)
def test_a_hopeless_query_is_refused_or_fails_with_its_cause(world, raw, split, query, message):
    text = f"{RAW} {split} InputDataQuery = {query};"
    with pytest.raises(BadInput, match=message):
        world.submit(text)
    job = world.submit(text, hold=True)
    world.command(Release, job)
    world.settle()
    assert re.match(f"Failed: .*{message}", cause(world, job))
    change(world, "/raw/c", Run=6, Qualty=1)
    world.command(Reschedule, job)
    assert raw.run() and world.state(job) == "Outputready"


def test_a_query_waits_for_an_upload_that_may_bring_its_key(world, raw):
    finish = upload(world, ["/raw/d"], {"New": True})
    job = world.submit(RAW + "InputDataQuery = New || Run == 2;")
    assert cause(world, job) == "Ready: Waiting for ana's upload to /raw/"
    finish()
    assert raw.run() == [job] and raw.read[job] == ["/raw/c", "/raw/d"]


@pytest.mark.parametrize("split", ["", "FilesPerJob = 5;"])
def test_a_query_waits_for_a_named_file_before_it_judges_it(world, raw, split):
    job = world.submit(
        TRUE + f'InputData = {{"/raw/a", "/raw/d", "/raw/e"}}; InputDataQuery = Run == 1; {split}'
    )
    assert "Waiting for the input file /raw/d and 1 more" in cause(world, job)
    world.put("/raw/d", metadata={"Run": 2})
    assert not raw.run()
    world.put("/raw/e", metadata={"Run": 1})
    assert [raw.read[each] for each in raw.run()] == [["/raw/a", "/raw/e"]]


def test_a_query_tells_nothing_of_a_named_file_of_another_group(world, raw):
    world.put("/theirs", caller=EVE, metadata={"Run": 1})
    jobs = [world.submit(TRUE + f'InputData = "/theirs"; InputDataQuery = Run == {n};') for n in (1, 2)]
    assert {cause(world, job) for job in jobs} == {"Failed: The input file /theirs is for another group"}


def test_a_query_waits_for_producers_and_their_gap_counts_whatever_it_would_have_had(world, raw):
    first = world.submit(TRUE + WRITES + "Parameters = {1, 2}; OutputMetadata = [Mass = %s];")
    reader = world.submit(TRUE + 'InputData = "/p/"; InputDataQuery = Mass == 1;')
    raw.run(1)
    assert cause(world, reader) == f"Ready: Waiting for job {first}, which may still add to /p/"
    raw.run(failing=[first + 2])
    assert cause(world, reader).startswith("Failed: Its input /p/ is incomplete")
    world.command(Reschedule, first)
    assert raw.run() == [first + 2, reader] and raw.read[reader] == ["/p/1/o.txt"]


def test_the_files_are_chosen_once_for_every_attempt(world, raw):
    job = world.submit(RAW + "InputDataQuery = Run == 1; RetryCount = 1;")
    raw.run(1, failing=[job])
    change(world, "/raw/c", Run=1)
    assert raw.run() == [job] and raw.read[job] == ["/raw/a", "/raw/b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("InheritMetadata = false; OutputMetadata = [Step = 2];", {"Step": 2}),
        ("InheritMetadata = true;", {"Run": 1, "Year": 2026}),
        ('InheritMetadata = true; OutputMetadata = [year = "x"];', {"Run": 1, "year": "x"}),
        ('InheritMetadata = {"run"}; OutputMetadata = [Step = 2];', {"Run": 1, "Step": 2}),
    ],
)
def test_outputs_get_what_is_given_and_what_their_inputs_had_when_they_were_read(world, raw, text, expected):
    job = world.submit(RAW + WRITES + "InputDataQuery = Run == 1;" + text)
    assert raw.start() == job
    world.wms.catalogue.remove(ANA, ["/raw/a"])
    change(world, "/raw/b", Run=9)
    world.restart()
    raw.finish(job)
    assert described(world, "/p") == {"/p/o.txt": expected}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('"Year", "Run"', "one value of Run, but it is 1 in /raw/a and 2 in /raw/c"),
        ('"Tag"', "the key Tag, which /raw/a lacks"),
    ],
)
def test_a_job_fails_before_it_computes_if_its_inputs_lack_a_key_or_differ(world, raw, keys, message):
    job = world.submit(RAW + WRITES + f"InheritMetadata = {{{keys}}};")
    assert cause(world, job) == f"Failed: InheritMetadata needs {message}"
    change(world, ["/raw/a", "/raw/b", "/raw/c"], Run=3, Tag="x")
    world.command(Reschedule, job)
    assert raw.run() == [job] and world.status(job)["Attempts"] == 1


@pytest.mark.parametrize("is_matched", [False, True])
def test_inputs_that_come_to_differ_later_still_keep_it_from_computing(world, raw, is_matched):
    job = world.submit(RAW + WRITES + 'InheritMetadata = {"Year"};')
    assert not is_matched or raw.pilot.take() == [job]
    change(world, "/raw/b", Year=1)
    if is_matched:
        assert [] in [item["places"] for item in raw.pilot.inputs(job)]
        raw.pilot.end(job, "lost")
    world.settle()
    assert cause(world, job).startswith("Failed: InheritMetadata needs one value of Year")


@pytest.mark.parametrize("tree", ["", "MergeFanIn = 2;"])
def test_a_merged_file_gets_what_one_job_would_have_got(world, raw, tree):
    given = 'InheritMetadata = true; OutputMetadata = [Step = 2; Part = "%n"; Text = "%%n"];'
    world.submit(RAW + MERGES + given + tree)
    raw.run()
    made = described(world, "/p")
    assert made["/p/o.txt"] == {"Year": 2026, "Step": 2, "Text": "%n"}
    assert made["/p/c/o.txt"] == made["/p/o.txt"] | {"Run": 2, "Quality": "OK", "Part": "2"}


@pytest.mark.parametrize(
    "text",
    [
        RAW + 'FilesPerJob = 1; OutputMetadata = [year = "%n"];',
        RAW + "Nodes = {[OutputMetadata = [year = 1]], [NodeName = other]};",
        RAW + "OutputMetadata = [year = 1]; Nodes = {[OutputMetadata = [year = 2]], [NodeName = other]};",
    ],
)
def test_a_merged_file_doesn_t_inherit_a_value_that_its_parts_replaced(world, raw, text):
    change(world, ["/raw/a", "/raw/b", "/raw/c"], Kept=1)
    world.submit(text + WRITES + 'Merge = true; MergeOutputData = "o.txt"; InheritMetadata = true;')
    raw.run()
    assert described(world, "/p/o.txt") == {"/p/o.txt": {"Kept": 1}}


def test_a_merge_inherits_only_from_the_subjobs_that_are_in_it(world, raw):
    job = world.submit(RAW + MERGES + "InheritMetadata = true; MinSuccessFraction = 0.5;")
    raw.run(failing=[job + 3])
    assert described(world, "/p/o.txt") == {"/p/o.txt": {"Run": 1, "Year": 2026}}


def test_a_merge_of_events_has_them_all_in_its_placeholders(world, raw):
    split = 'Splittable = true; NbEvents = 30; EventsPerJob = 10; FirstEvent = 5; MergeOutputData = "o.txt";'
    world.submit(
        TRUE + WRITES + split + "OutputMetadata = [From = %(FirstEvent)s; N = %(NbEvents)s; S = %(Seed)s];"
    )
    raw.run()
    assert described(world, "/p/o.txt") == {"/p/o.txt": {"From": 5, "N": 30}}


def test_a_key_that_the_merge_needs_must_have_one_value_in_the_whole_campaign(world, raw):
    with pytest.raises(BadInput, match="one value of Run, but it is 1 in /raw/a and 2 in /raw/c"):
        world.submit(RAW + MERGES + 'InheritMetadata = {"Run"};')
    each = 'Parameters = {a, c}; InputData = "/raw/%s"; Merge = true; MergeOutputData = "o.txt";'
    job = world.submit(TRUE + WRITES + each + 'InheritMetadata = {"Run"};')
    assert raw.run() == [job + 1, job + 2]
    assert f"it is 1 in the input of subjob {job + 1} and 2" in cause(world, job + 3)


def test_a_redone_result_has_only_its_new_metadata(world, raw):
    for text in (
        "OutputMetadata = [Version = 1; Old = true];",
        "OutputMetadata = [Version = 2]; ReplaceOutput = true;",
    ):
        world.submit(TRUE + WRITES + text)
        raw.run()
    assert described(world, "/p") == {"/p/o.txt": {"Version": 2}}


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_redo_can_t_leave_the_result_of_a_file_that_its_query_no_longer_takes(world, raw, is_archived):
    text = TRUE + WRITES + 'InputData = "/raw/";' + "FilesPerJob = 1; ReplaceOutput = true; InputDataQuery = "
    first = world.submit(text + 'Quality == "OK";')
    raw.run()
    if is_archived:
        archive(world, first)
    # Another query is for another part of the data.
    for _ in range(2):
        world.submit(text + 'Quality == "BAD";')
        raw.run()
    change(world, "/raw/c", Quality="doubtful")
    message = "/p/c/o.txt is made from /raw/c, which InputDataQuery no longer takes"
    with pytest.raises(Conflict, match=message):
        world.submit(text + 'Quality == "OK";')
    redo = world.submit(text + 'Quality == "OK";', hold=True)
    world.command(Release, redo)
    world.settle()
    assert cause(world, redo).startswith(f"Failed: {message}")
    world.wms.catalogue.remove(ANA, ["/p/c/o.txt"])
    world.command(Reschedule, redo)
    assert [raw.read[each] for each in raw.run()] == [["/raw/a"]]
    assert list(described(world, "/p")) == ["/p/a/o.txt", "/p/b/o.txt"]


@pytest.mark.parametrize("fate", ["removed", "same", "differs"])
def test_a_file_that_is_made_again_has_its_metadata_again(world, raw, fate):
    job = world.submit(
        RAW + WRITES + "InputDataQuery = Run == 1; InheritMetadata = true; OutputMetadata = [Job = %j];"
    )
    raw.run()
    archive(world, job)
    change(world, ["/raw/a", "/p/o.txt"], Run=7)
    file = world.wms.catalogue.find(ANA, "/p/o.txt")
    if fate == "removed":
        world.wms.catalogue.remove(ANA, [file.name])
    else:
        world.wms.db.change(lambda ledger: replicas.condemn(ledger, file, file.replicas[0]))
    world.wms.provenance.remake(ANA, [file.name])
    again = raw.start()
    raw.finish(again, {"o.txt": b"other" if fate == "differs" else str(job).encode()})
    assert raw.read[again] == ["/raw/a", "/raw/b"] and world.state(again) == "Outputready"
    assert described(world, "/p") == {
        file.name: {"Job": job, "Run": 1 if fate == "removed" else 7, "Year": 2026}
    }
