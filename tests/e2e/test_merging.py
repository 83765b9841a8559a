"""Jobs that are split by events, their merges and their receipts."""

import json
import re
import tarfile

import pytest

from tests.support.cluster import file_sizes, until

pytestmark = pytest.mark.e2e

EVENTS = "seq $DIRAC_WMS_FIRST_EVENT $((DIRAC_WMS_FIRST_EVENT + DIRAC_WMS_EVENTS - 1))"


def campaign(grid, script, attributes="", events=10, size=3, output="hits"):
    split = f'Splittable = true; NbEvents = {events}; EventsPerJob = {size}; OutputSandbox = "{output}";'
    return grid.submit(grid.script_job(script, split + attributes))


def numbers(values):
    return "".join(f"{value}\n" for value in values)


def receipt(grid, parent, name="receipt.json"):
    return json.loads((grid.work / str(parent) / name).read_text())


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ("NbEvents = 0; EventsPerJob = 1;", "NbEvents"),
        ("NbEvents = -5; EventsPerJob = 1;", "NbEvents"),
        ("NbEvents = 1e30; EventsPerJob = 1;", "NbEvents"),
        ("NbEvents = 1000000000000; EventsPerJob = 1;", "NbEvents"),
        ("EventsPerJob = 1;", "needs NbEvents"),
        (
            'NbEvents = 5; EventsPerJob = 1; OutputData = "x"; OutputSE = "nowhere";',
            "storage element 'nowhere'",
        ),
        ('NbEvents = 5; EventsPerJob = 1; InputData = "/a/../b";', "/a/../b"),
        ("NbEvents = 5; EventsPerJob = 1; DependsOn = 987654;", "987654"),
    ],
)
def test_a_wrong_campaign_is_refused_by_name(grid, attributes, cause):
    before = grid.client.jobs(limit=1)
    assert (
        cause
        in grid.cli("submit", grid.script_job("true", f"Splittable = true; {attributes}"), code=2).stderr
    )
    assert grid.client.jobs(limit=1) == before


def test_an_unknown_ce_gets_a_warning(grid):
    split = "Splittable = true; NbEvents = 5; EventsPerJob = 1;"
    unknown, known = (
        grid.script_job("true", f'{split} CEName = "{ce}";') for ce in ("north/lcal", "north/local")
    )
    result = grid.cli("submit", unknown, "--hold")
    assert re.search("warning: .*'north/lcal'.*'north/local'", result.stderr) and "JobID = " in result.stdout
    assert grid.cli("submit", known, "--hold").stderr == ""


def test_the_built_in_merge_joins_text_in_order_and_has_a_receipt(grid):
    attributes = """Splittable = true; NbEvents = 103; CPUPerEvent = 360; SizePerEvent = 50;
        CEName = "south/local"; Arguments = "%(FirstEvent)s %(NbEvents)s"; OutputSandbox = "hits";"""
    parent = grid.submit(
        grid.script_job("seq $1 $(($1 + $2 - 1)) > hits; echo part $DIRAC_WMS_INDEX", attributes)
    )
    assert grid.json("wait", parent)[0]["Subjobs"] == {"Outputready": 12}
    *subjobs, merge = grid.subjobs(parent)
    assert {job["Site"] for job in (*subjobs, merge)} == {"south/local"} and merge["IsMerge"]

    result = grid.cli("output", parent)
    assert (result.stdout, result.stderr) == (f"The merged output of job {parent} is in {parent}/\n", "")
    folder = grid.work / str(parent)
    assert (folder / "hits").read_text() == numbers(range(103))
    assert (folder / "std.out").read_text() == numbers(f"part {index}" for index in range(11))
    found = receipt(grid, parent)
    assert (found["JobID"], found["MergeJobID"], found["Gaps"]["Subjobs"]) == (parent, merge["JobID"], 0)
    lines = found["Subjobs"]
    assert [line["FirstEvent"] + n for line in lines for n in range(line["Events"])] == list(range(103))
    assert [(line["JobID"], line["Attempt"], line["Site"]) for line in lines] == [
        (job["JobID"], 1, "south/local") for job in subjobs
    ]
    assert len({line["Checksums"]["output"] for line in lines}) == 11

    grid.cli("output", parent, "--subjobs")
    assert "".join((folder / f"{job['JobID']}/hits").read_text() for job in subjobs) == numbers(range(103))
    (again,) = grid.json("output", parent)
    assert again["Receipt"] == f"{parent}/receipt.json" and not list(grid.work.glob("*~"))


def test_an_output_called_receipt_json_survives(grid):
    parent = campaign(grid, f"{EVENTS} > receipt.json", output="receipt.json")
    grid.cli("wait", parent)
    assert "its receipt is receipt.1.json" in grid.cli("output", parent).stderr
    assert (grid.work / f"{parent}/receipt.json").read_text() == numbers(range(10))
    assert len(receipt(grid, parent, "receipt.1.json")["Subjobs"]) == 4


def test_binary_outputs_are_packed_and_never_joined(grid):
    parent = campaign(grid, r"printf '\0\377%s' $DIRAC_WMS_INDEX > hits.bin", output="hits.bin")
    assert "Not merged: hits.bin is left in parts" in grid.cli("wait", parent).stdout
    assert "hits.bin is not merged" in grid.cli("output", parent).stderr
    assert receipt(grid, parent)["Files"]["hits.bin"]["Path"] == "hits.bin.tar"
    assert not (grid.work / f"{parent}/hits.bin").exists()
    (archive,) = grid.work.glob(f"{parent}/*.tar*")
    with tarfile.open(archive) as tar:
        parts = [tar.extractfile(member).read() for member in tar if member.isfile()]
    assert parts == [b"\0\xff%d" % index for index in range(4)]


def test_output_names_the_subjobs_that_gave_no_file(grid):
    script = "case $DIRAC_WMS_INDEX in 1) ;; 2) printf 25 > n.txt;; *) printf 25 | tee n.txt > m.txt;; esac"
    parent = campaign(grid, script, output="*.txt")
    grid.cli("wait", parent)
    said = grid.cli("output", parent).stderr
    assert f"no file from 1 of 4 subjobs ({parent + 2})" in said and "had m.txt from only some" in said
    assert (grid.work / f"{parent}/n.txt").read_text() == "25\n25\n25\n"
    found = receipt(grid, parent)
    assert (found["Empty"], found["Files"]["m.txt"]["Subjobs"]) == ([parent + 2], [[0, 0], [3, 3]])


@pytest.mark.parametrize(
    ("attributes", "name", "expected"),
    [
        ('StdOutput = "r.csv"; OutputSandbox = "r.csv";', "r.csv", "n\n" + "5\n" * 4),
        ('StdOutput = "r.csv"; StdError = "r.csv"; MergeFanIn = 2;', "r.csv", "n\n" + "5\n" * 4),
        ('StdOutput = "n.txt"; OutputData = "n.txt"; MergeOutputData = "n.txt";', "n.txt", "n\n5\n" * 4),
        (
            'StdOutput = "n.txt"; OutputData = "n.txt"; MergeOutputData = "n.txt"; JobType = Sum;',
            "n.txt",
            "20\n",
        ),
        ('OutputData = "std.out"; MergeOutputData = "std.out";', "std.out", "n\n5\n" * 4),
        (
            'StdOutput = "r.csv"; OutputSandbox = {"r.csv", "*.png"}; MergeExecutable = "count.sh";',
            "r.csv",
            "8\n",
        ),
    ],
)
def test_a_result_that_subjobs_print_is_merged_once_and_by_its_format(grid, attributes, name, expected):
    grid.write("count.sh", '#!/bin/sh\nxargs cat < "$DIRAC_WMS_INPUT_LIST" | wc -l\n')
    parent = grid.submit(grid.script_job("echo n; echo 5", f"Parameters = 4; Merge = true; {attributes}"))
    grid.cli("wait", parent)
    assert grid.cli("output", parent).stderr == ""
    if "MergeOutputData" in attributes:
        assert (
            grid.client.read_data(f"/users/user/{grid.job(parent)['Owner']}/{parent}/{name}").decode()
            == expected
        )
    else:
        assert (grid.work / f"{parent}/{name}").read_text() == expected


@pytest.mark.parametrize(
    ("script", "name", "expected"),
    [
        ("xargs cat < $DIRAC_WMS_INPUT_LIST | wc -l > count.txt", "count.txt", "10\n"),
        ("xargs cat < $DIRAC_WMS_INPUT_LIST | wc -l; date > done.txt", "std.out", "10\n"),
        ("cat $(grep /hits $DIRAC_WMS_INPUT_LIST) > all.txt", "all.txt", numbers(range(10))),
        ("xargs cat < $DIRAC_WMS_INPUT_LIST > hits", "hits", numbers(range(10))),
    ],
)
def test_a_program_in_a_tree_gives_what_it_gives_in_one_merge(grid, script, name, expected):
    grid.write("merge.sh", f"#!/bin/sh\n{script}\n")
    attributes = 'MergeExecutable = "merge.sh"; MergeFanIn = 2; MergeAssociative = true;'
    parent = campaign(grid, f"{EVENTS} > hits", attributes)
    assert grid.json("wait", parent)[0]["Subjobs"] == {"Outputready": 4 + 2 + 1}
    assert grid.output(parent, name) == expected


@pytest.mark.parametrize(("to", "name"), [("> hits", "hits"), ("", "std.out")], ids=["file", "printed"])
def test_a_mean_under_the_name_of_its_inputs_is_taken_once(grid, to, name):
    mean = "awk '{sum += $1} END {print sum / NR}'"
    grid.write("merge.sh", f"#!/bin/sh\nxargs cat < $DIRAC_WMS_INPUT_LIST | grep -v part | {mean} {to}\n")
    attributes = 'MergeExecutable = "merge.sh"; MergeFanIn = 2;'
    parent = campaign(grid, f"{EVENTS} {to}", attributes, output="hits" if to else "")
    grid.cli("wait", parent)
    assert grid.output(parent, name) == "4.5\n"


def test_a_split_with_only_output_data_says_that_it_is_in_parts(grid):
    parent = campaign(grid, f"{EVENTS} > o.txt", 'OutputData = "o.txt";', output="")
    assert "Not merged: o.txt is left in parts in the catalogue" in grid.cli("wait", parent).stdout
    assert "its parts are in the catalogue" in grid.cli("output", parent).stderr


@pytest.mark.parametrize("program", [False, True], ids=["built-in", "program"])
def test_a_tree_registers_more_than_a_sandbox_may_hold(site, program):
    site.write("join.sh", '#!/bin/sh\nxargs cat < "$DIRAC_WMS_INPUT_LIST" > all.txt; echo done > merge.log\n')
    merge = 'MergeOutputData = "o.txt";'
    if program:
        merge = 'MergeExecutable = "join.sh"; MergeOutputData = "all.txt"; MergeOutputSandbox = "merge.log";'
    script = f"head -c 3500000 /dev/urandom | base64 | tee o.txt {site.work}/part$DIRAC_WMS_INDEX >&2"
    attributes = f'OutputData = "o.txt"; MergeFanIn = 2; MergeAssociative = true; {merge}'
    parent = campaign(site, script, attributes, output="")
    site.cli("wait", parent)
    whole = "".join((site.work / f"part{n}").read_text() for n in range(4))
    (file,) = site.client.session.call("listJobData", ids=[parent + 7])["items"]
    assert site.client.read_data(file["Name"]).decode() == whole
    assert site.output(parent, "std.err") == ("" if program else whole)


def test_inputs_with_one_base_name_leave_room_for_a_file_called_data(grid):
    names = ["/k/data", "/k/p/x", "/k/q/x"]
    for name in names:
        grid.put(name, f"{name}\n")
    inputs = ", ".join(map(json.dumps, names))
    job = grid.submit(grid.script_job('xargs cat < "$DIRAC_WMS_INPUT_LIST"', f"InputData = {{{inputs}}};"))
    grid.cli("wait", job)
    assert grid.output(job).split() == names


def test_the_users_program_merges(grid):
    grid.write("join.sh", '#!/bin/sh\nxargs cat < "$DIRAC_WMS_INPUT_LIST" | paste -sd "$1" > "all-$2"\n')
    attributes = (
        'MergeExecutable = "join.sh"; MergeArguments = "+ %(NbEvents)s"; MergeOutputSandbox = "all-*";'
    )
    parent = campaign(grid, f"{EVENTS} > hits", attributes + 'JobType = "Sum";')
    grid.cli("wait", parent)
    assert grid.output(parent, "all-10") == "0+1+2+3+4+5+6+7+8+9\n"


@pytest.mark.parametrize(
    ("attributes", "merges", "expected"),
    [
        ('JobType = "Sum";', 1, "45\n"),
        ('JobType = "Sum"; MergeFanIn = 3; MergeAssociative = true;', 4 + 2 + 1, "45\n"),
        ('JobType = "Count"; MergeFanIn = 3;', 4 + 2 + 1, "10\n"),
        ("MergeFanIn = 3;", 4 + 2 + 1, numbers(range(10))),
    ],
    ids=["recipe", "tree of recipes", "recipe that counts", "built-in tree"],
)
def test_recipes_and_trees_of_merges(grid, attributes, merges, expected):
    parent = campaign(grid, f"{EVENTS} > hits", attributes, size=1)
    assert grid.json("wait", parent)[0]["Subjobs"] == {"Outputready": 10 + merges}
    assert grid.output(parent, "hits") == expected
    assert len(receipt(grid, parent)["Subjobs"]) == 10


def test_reschedule_redoes_only_the_failed_subjob_and_then_merges(grid):
    parent = campaign(grid, f"[ $DIRAC_WMS_INDEX = 2 -a $DIRAC_WMS_ATTEMPT = 1 ] && exit 5; {EVENTS} > hits")
    result = grid.cli("wait", parent, code=1)
    failed = grid.subjobs(parent)[2]["JobID"]
    assert f"Failed: {failed}" in result.stdout and re.search(
        rf"Subjob {failed} failed: .*\b5\b", result.stderr
    )
    grid.cli("output", parent, "-D", "early")
    assert not list(grid.work.glob("early/*/receipt.json"))

    grid.cli("reschedule", parent)
    grid.cli("wait", parent)
    assert grid.output(parent, "hits") == numbers(range(10))
    assert [line["Attempt"] for line in receipt(grid, parent)["Subjobs"]] == [1, 1, 2, 1]


def test_min_success_fraction_allows_gaps_and_lists_them(grid):
    script = f"[ $DIRAC_WMS_INDEX = 1 ] && exit 5; {EVENTS} > hits"
    parent, strict = (campaign(grid, script, f"MinSuccessFraction = {share};") for share in (0.75, 0.8))
    assert "without 1 of 4" in grid.cli("wait", parent).stdout
    gap = grid.subjobs(parent)[1]["JobID"]
    assert f"lacks 1 of 4 subjobs ({gap}), with 3 events" in grid.cli("output", parent).stderr
    assert (grid.work / f"{parent}/hits").read_text() == numbers([0, 1, 2, 6, 7, 8, 9])
    found = receipt(grid, parent)
    assert found["Gaps"] == {"Subjobs": 1, "Events": 3, "Files": 0, "JobIDs": [gap]}
    (line,) = (line for line in found["Subjobs"] if not line["Merged"])
    assert line["FirstEvent"] == 3 and "5" in line["Reason"]
    assert "MinSuccessFraction is 0.8" in grid.cli("wait", strict, code=1).stderr


def test_status_and_wait_give_the_time_left_and_the_causes(grid):
    script = f"""case $DIRAC_WMS_INDEX in 0|1) exit 5;; 2) exit 6;; esac
        until [ -e {grid.work}/go ]; do sleep 0.05; done; : > hits"""
    parent = campaign(grid, script)
    until(lambda: grid.job(parent)["Subjobs"] == {"Failed": 3, "Running": 1, "Ready": 1}, "three failures")
    line, left, common, rare, advice = grid.cli("status", parent).stdout.splitlines()
    assert line.startswith(f"JobID={parent} ") and line.endswith("; 60% Failed, 20% Running, 20% Ready")
    assert re.fullmatch(r"  About \d+ \w+ left", left)
    assert re.fullmatch(r"  2 subjobs failed, such as \d+: .*\b5\b.*", common)
    assert re.fullmatch(rf"  Subjob {parent + 3} failed: .*\b6\b.*", rare)
    assert f"dirac-wms mend {parent} " in advice
    assert [failure["Count"] for failure in grid.json("status", parent)[0]["Failures"]] == [2, 1]

    with (grid.work / "said").open("w") as sink:
        waiter = grid.spawn("wait", parent, stderr=sink)
    said = grid.await_file("said")
    assert re.match(r"5 jobs: 60% Failed, 20% Running, 20% Ready; about .* left\n  2 subjobs failed", said)
    (grid.work / "go").touch()
    assert waiter.wait() == 1


def test_wait_says_why_a_campaign_is_held_and_outlasts_the_hold(grid):
    parent = campaign(grid, f"[ -e {grid.work}/mended ] || exit 5; {EVENTS} > hits", events=60, size=1)
    with (grid.work / "said").open("w") as sink:
        waiter = grid.spawn("wait", parent, stderr=sink)
    notice = rf"job {parent} is held until `dirac-wms release {parent}`.*all failed.*\b5\b"
    until(lambda: re.search(notice, grid.await_file("said")), "the notice")
    until(lambda: grid.job(parent)["Subjobs"].keys() == {"Failed", "Held"}, "the campaign to come to rest")
    (grid.work / "mended").touch()
    grid.cli("reschedule", parent)
    grid.cli("release", parent)
    assert waiter.wait() == 0
    assert grid.output(parent, "hits") == numbers(range(60))


@pytest.mark.parametrize("lose_one", [False, True], ids=["intact", "one is deleted"])
def test_outputs_stay_on_the_sites_element_until_the_merge(grid, lose_one):
    def large_files(folder):
        return {path for path, size in file_sizes(folder).items() if size > 200_000}

    def in_the_server():
        return {path for path in large_files(grid.state) if path.parent != grid.state}

    disk = grid.folder / "north-disk"
    on_disk, in_server = large_files(disk), in_the_server()
    script = f"""head -c 300000 /dev/urandom | base64 | tee {grid.work}/part$DIRAC_WMS_INDEX > hits
        [ $DIRAC_WMS_INDEX != 3 ] || until [ -e {grid.work}/go ]; do sleep 0.05; done"""
    parent = campaign(grid, script, 'CEName = "north/local";')
    until(lambda: grid.job(parent)["Subjobs"].get("Outputready") == 3, "all but the last subjob")
    outputs = large_files(disk) - on_disk
    assert len(outputs) == 3 and in_the_server() == in_server
    if lose_one:
        min(outputs).unlink()
    (grid.work / "go").touch()
    grid.cli("wait", parent)
    assert grid.output(parent, "hits") == "".join((grid.work / f"part{n}").read_text() for n in range(4))
    attempts = sorted(line["Attempt"] for line in receipt(grid, parent)["Subjobs"])
    assert attempts == [1, 1, 1, 2 if lose_one else 1]
    # The merged output is the only one that may have gone there.
    assert all(path.stat().st_size > 1_000_000 for path in in_the_server() - in_server)
