"""The form that checks and submits."""

import os

import pytest

from dirac_wms.api.portal import uploads
from dirac_wms.core.errors import BadInput
from dirac_wms.db import tables
from dirac_wms.services.receiver.attachments import Attachment, Attachments
from dirac_wms.services.sandboxes.outputs import EMPTY_SHA256
from tests.support.portal import contents
from tests.support.services import TRUE

JDL = 'Executable = "run.sh";\r\nInputSandbox = {"data/*.txt", "conf"};\r\nParameters = 2;'
FILES = {"run.sh": b"#!/bin/sh\n", "a.txt": b"A", "b.txt": b"", "conf/x/é y": b"\r\n--cu"}


def send(visitor, page, do, jdl, files=None, jdl_file=None, **fields):
    form = next(form for form in page.forms if form["action"] == "/submit")
    chosen = [("jdl_file", *(jdl_file or ("", b"")))]
    chosen += [("files", name, data) for name, data in (files or {"": b""}).items()]
    return visitor.upload("/submit", [*form["fields"], ("jdl", jdl), *fields.items(), ("do", do)], chosen)


def delivered(world):
    """What the next job gets in its folder."""
    found = {}
    for item in world.pilot().sync()["jobs"][0]["inputs"]:
        with world.wms.store.open(item["sha256"]) as file:
            found |= contents(file.read())
    return found


def test_check_submits_nothing_and_submit_needs_no_file_again(world, ana):
    page = send(ana, ana.get("/submit"), "check", JDL, FILES | {"notes.md": b"?"})
    assert "valid: 2 jobs" in page.messages[0]
    assert "notes.md Not in the JDL" in page.text and "If it were submitted now" in page.text
    assert world.rows(tables.jobs) == []
    page = send(ana, page, "submit", JDL)
    assert page.path == "/jobs/1"
    assert page.messages == ["Submitted as job 1.\nThe JDL doesn't name notes.md, which stayed behind"]
    world.settle()
    assert delivered(world) == FILES
    assert list((world.folder / "sandboxes/incoming").iterdir()) == []


def test_an_error_keeps_what_was_typed_and_chosen(world, ana):
    wrong = '\n\nExecutable = "run.sh";\nMemory = "lots"; // </textarea>'
    page = send(ana, ana.get("/submit"), "submit", wrong, {"run.sh": b"old"}, hold="1")
    assert (page.status, page.messages[0][:10]) == (400, "job.jdl:4:")
    assert (
        ">\n\n\nExecutable = &#34;run.sh&#34;;\nMemory = &#34;lots&#34;; // &lt;/textarea&gt;</textarea>"
        in page.html
    )
    page = send(ana, page, "submit", JDL, {"a.txt": b"A", "run.sh": FILES["run.sh"]})
    assert page.messages == ["InputSandbox names files that haven't been added: conf"]
    send(ana, page, "submit", JDL, {name: FILES[name] for name in ("b.txt", "conf/x/é y")})
    world.settle()
    assert world.state(1) == "Held"
    ana.post("/jobs/release", ids=1)
    world.settle()
    assert delivered(world) == FILES


def test_the_same_form_twice_is_one_job(world, ana):
    page = ana.get("/submit")
    assert [send(ana, page, "submit", JDL, FILES).path for _ in range(2)] == ["/jobs/1"] * 2
    assert send(ana, page, "submit", TRUE).path == "/jobs/4"
    assert send(ana, ana.get("/submit"), "submit", TRUE).path == "/jobs/5"


def test_a_jdl_file_is_read_as_people_save_it(world, ana):
    saved = 'Executable = "/bin/true";\r\nJobName = "né";\r\n'.encode("utf-16")
    page = send(ana, ana.get("/submit"), "submit", "typed", jdl_file=("my.jdl", saved))
    assert (page.path, world.status(1)["JobName"]) == ("/jobs/1", "né")
    page = send(ana, ana.get("/submit"), "check", "", jdl_file=("my.jdl", b"Executable = ;"))
    assert page.messages[0].startswith("my.jdl:1:") and "Executable = ;</textarea>" in page.html


@pytest.mark.parametrize("grace_bytes", [10**9, 1000])
def test_files_past_the_limit_are_refused_and_the_rest_is_kept(world, ana, monkeypatch, grace_bytes):
    monkeypatch.setattr(uploads, "_GRACE_BYTES", grace_bytes)
    page = send(ana, ana.get("/submit"), "submit", JDL, {"a.txt": b"A", "big": os.urandom(2_300_000)})
    assert (page.status, page.messages) == (413, ["The files may have at most 2 MB, and big is past that"])
    assert "Parameters = 2;</textarea>" in page.html and "a.txt 1 B" in page.text
    assert (len(world.rows(tables.sandboxes)), world.rows(tables.jobs)) == (1, [])


def test_files_added_in_turns_are_held_to_the_limit_too(world, ana):
    page = ana.get("/submit")
    for name in ("a", "b"):
        page = send(ana, page, "check", TRUE, {name: os.urandom(1_500_000)})
    for sandbox in ('"a", "b"', '"*"'):
        assert send(ana, page, "submit", TRUE + f"InputSandbox = {{{sandbox}}};").status == 413


def test_what_cannot_be_submitted_is_told_in_place(world, ana):
    cases = [
        (" \r\n", {}, "Type a JDL"),
        (TRUE + 'InputSandbox = {"/etc/passwd"};', {}, "haven't been added"),
        (TRUE + 'InputSandbox = {"/*"};', {}, "haven't been added"),
        (TRUE, {"../up": b""}, "outside the sandbox"),
        (TRUE + 'InputSandbox = {"a/x", "b/x"};', {"a/x": b"1", "b/x": b"2"}, "would both be x"),
        (TRUE + 'InputSandbox = {"%s/x"}; Parameters = {"a", "b"};', {"x": b"1"}, "can't both be x"),
        ('Type = "Collection"; Nodes = {[file = "node.jdl"]};', {}, "file"),
    ]
    for jdl, files, cause in cases:
        page = send(ana, ana.get("/submit"), "submit", jdl, files)
        assert (page.status, page.path) == (400, "/submit")
        assert cause in page.messages[0]
        assert world.rows(tables.jobs) == []


def test_a_form_that_is_broken_or_names_anothers_file_is_refused(world, site, ana):
    page = send(ana, ana.get("/submit"), "check", TRUE, {"secret": b"x"})
    kept = dict(page.forms[-1]["fields"])["kept"]
    bob = site.visitor("bob")
    for entry in ("secret", "s*"):
        page = send(bob, bob.get("/submit"), "submit", TRUE + f'InputSandbox = "{entry}";', kept=kept)
        assert page.messages == ["The server no longer has secret: add it again"]
    assert ana.post("/submit", jdl=TRUE).status == 400
    cut_short = ana.request(
        "POST", "/submit", b"--b\r\nCont", {"Content-Type": "multipart/form-data; boundary=b"}
    )
    assert "can't be read" in cut_short.messages[0]
    assert ana.upload("/submit", [], [("files", "x", b"")]).status == 403


@pytest.mark.parametrize(
    ("written", "added", "names"),
    [
        ("./in.dat", "in.dat other", "in.dat"),
        ("/home/ana/in.dat", "in.dat", "in.dat"),
        ("data/in.dat", "project/data/in.dat in.dat", "in.dat"),
        ("data/", "data/a data/b/c", "data/a data/b/c"),
        ("data/*", "data/a data/b/c data/.hidden run.sh", "a b/c"),
        ("data/*", "run.sh", ""),
        ("*.dat", "project/a.dat project/deep/b.dat", "a.dat"),
        ("run[1].dat", "run[1].dat run1.dat", "run[1].dat"),
        (".", "a", ""),
    ],
)
def test_which_files_an_entry_means(written, added, names):
    found = Attachments(Attachment(path, 0, EMPTY_SHA256) for path in added.split()).find(written)
    assert [placed.name for placed in found] == names.split()


def test_an_entry_that_could_mean_two_files_is_refused():
    with pytest.raises(BadInput, match="a/x or b/x"):
        Attachments(Attachment(path, 0, EMPTY_SHA256) for path in ("a/x", "b/x")).find("x")


def test_a_job_edited_as_a_new_one_keeps_the_files_that_are_not_replaced(world, ana):
    send(ana, ana.get("/submit"), "submit", JDL, FILES, hold="1")
    page = ana.get(ana.get("/jobs/1").link("Edit as a new job"))
    mended = {"run.sh": b"#!/bin/sh\n# mended\n"}
    page = send(ana, page, "check", JDL, mended)
    assert "run.sh Replaced" in page.text
    assert send(ana, page, "submit", JDL).messages == ["Submitted as job 4."]
    world.settle()
    assert delivered(world) == FILES | mended


@pytest.mark.parametrize(
    ("added", "name"), [("a.txt", "a.txt"), ("cuts", "conf/cuts"), ("conf/cuts", "conf/cuts")]
)
def test_one_mended_file_of_a_folder_or_a_pattern_replaces_only_itself(world, ana, added, name):
    files = FILES | {"conf/cuts": b"old"}
    send(ana, ana.get("/submit"), "submit", JDL, files, hold="1")
    page = send(ana, ana.get("/submit?like=1"), "submit", JDL, {added: b"mended"})
    assert page.messages == ["Submitted as job 4."]
    world.settle()
    assert delivered(world) == files | {name: b"mended"}


def test_a_mended_file_that_could_be_either_of_two_is_refused(ana):
    send(ana, ana.get("/submit"), "submit", JDL, FILES | {"conf/1/cuts": b"1", "conf/2/cuts": b"2"})
    page = send(ana, ana.get("/submit?like=1"), "submit", JDL, {"cuts": b"mended"})
    assert "could be conf/1/cuts of conf or conf/2/cuts of conf" in page.messages[0]


def test_an_earlier_pattern_that_holds_the_executable_gives_no_warning(ana):
    jdl = 'Executable = "run.sh"; InputSandbox = {"*.sh"};'
    send(ana, ana.get("/submit"), "submit", jdl, {"run.sh": b"#!"})
    assert send(ana, ana.get("/submit?like=1"), "submit", jdl).messages == ["Submitted as job 2."]


def test_another_owners_files_cannot_be_taken_over(world, site, ana, operator):
    send(ana, ana.get("/submit"), "submit", JDL, FILES)
    assert "From the earlier job" not in operator.get("/submit?like=1").text
    page, bob = ana.get("/submit?like=1"), site.visitor("bob")
    fields = [field for form in page.forms for field in form["fields"] if field[0] == "earlier"]
    assert len(fields) == 3
    reply = bob.upload("/submit", [("csrf", bob.csrf), ("jdl", JDL), *fields, ("do", "submit")])
    assert "no longer has some of the files" in reply.messages[0]
    assert {row.owner for row in world.rows(tables.jobs)} == {"ana"}
