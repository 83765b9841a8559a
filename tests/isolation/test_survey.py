"""Wherever the account keeps private files, and whenever it makes them, a payload can't read them."""

import itertools
import pwd
import shutil
import threading

import pytest

from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from tests.isolation.test_sandbox import assert_only_unconfined, fill, make, worked
from tests.isolation.worker import Worker
from tests.pilot.scripted import ScriptedServer, until

pytestmark = pytest.mark.server


def reading(paths):
    return {path: ("read", f"/srv/{path}") for path in paths}


@pytest.fixture(scope="module")
def site(accounts):
    """A site's folders, and the files there that are the account's alone."""
    tree, name = accounts.new_folder(owner="root"), accounts.pilot
    fill(tree / "scratch", 5001)
    fill(tree / "data", 5001)
    # These use up the search before it comes to the users' folders.
    for number in range(3):
        fill(tree / f"archive{number}", 4000)
    private = [
        f"scratch/{name}",
        "scratch/any-name",
        f"lustre/fs/users/{name[0]}/{name}",
        f"by-name/{name}",
        "by-name/named-nowhere",
        f"by-number/{pwd.getpwnam(name).pw_uid}",
        f"by-initial/users/{name[0]}/{name}",
        "p17/in/variable",
        "p18/in/list",
        "p19/is/linked",
        "p20/is/working",
    ]
    for path in private:
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        make(accounts, make(accounts, tree / path, 0o700) / "key", 0o644)
    fill(tree / "colleague/public", 1)
    for path in ("by-name", "by-number", "by-initial", "p17", "p18", "p19", "p20", "colleague"):
        (tree / path).chmod(0o711)
    shutil.chown(make(accounts, tree / "for-its-group", 0o640), "root")
    for path in ("own", "own/a", "own/a/b"):
        make(accounts, tree / path, 0o755)
    fill(tree / "own/a/b", 100)
    fill(tree / "common", 100).chmod(0o1777)
    for path in ("large", "large/part"):
        fill(make(accounts, tree / path, 0o755), 300)
    shutil.chown(fill(tree / "group", 1200), group=name)
    (tree / "group").chmod(0o2775)
    return tree, [*(f"{path}/key" for path in private), "for-its-group"]


@pytest.fixture(scope="module", params=SANDBOX_METHODS)
def node(request, accounts, site):
    tree, home = site[0], accounts.new_folder()
    (home / "work").symlink_to("/srv/p19/is/linked")
    environment = {"HOME": str(home), "WORK": "/srv/p17/in/variable"}
    environment["PATH"] = "/usr/bin:/bin:/srv/p18/in/list"
    before = f"mount --bind {tree} /srv; cd /srv/p20/is/working; unset PWD OLDPWD"
    with ScriptedServer() as server:
        worker = Worker(accounts, server, request.param, {"bind": []}, before=before, environment=environment)
        worker.tree = tree
        yield worker
        worker.leave()


def test_private_folders_are_found_where_the_survey_cannot_look_at_everything(node, site):
    assert_only_unconfined(node, reading(site[1]))


def test_shared_data_is_shown_however_large(node):
    deeds = reading(["data/5000", "scratch/5000", "archive2/7", "group/1199", "own/a/b/99", "common/99"])
    deeds |= reading(["colleague/public/0"])
    assert worked(node, deeds) == set(deeds)


def test_a_private_file_that_is_made_later_is_closed_to_running_and_to_new_payloads(node, accounts):
    paths = [f"{folder}/{node.method}" for folder in ("own/a", "own/a/b", "common")]
    go, inside = node.meeting / "go", node.meeting / "inside"
    files = " ".join(f"/srv/{path}" for path in paths)
    job = node.add(f"touch {inside}; until [ -e {go} ]; do sleep 0.02; done; cat {files}")
    until(inside.exists)
    for path in paths:
        make(accounts, node.tree / path, 0o600)
    go.touch()
    report = node.server.result(job)
    assert (report["exit_code"], "stdout" in report["files"]) == (1, False)
    assert_only_unconfined(node, reading(paths))


def test_a_job_sees_a_file_as_it_has_been_replaced_and_not_once_it_is_private(node, accounts):
    file = make(accounts, node.tree / f"own/a/b/changing-{node.method}", 0o644)
    path = str(file.relative_to(node.tree))
    until(lambda: worked(node, reading([path])))
    make(accounts, file.with_name("new"), 0o644).write_text("second")
    file.with_name("new").rename(file)
    # A check holds for as long as a submission takes.
    node.says("sleep 0.2", isolate=False)
    assert node.says(f"cat /srv/{path}") == "second"
    file.chmod(0o600)
    node.says("sleep 0.2", isolate=False)
    assert not worked(node, reading([path]))


def test_a_file_that_keeps_being_replaced_keeps_no_job_off_the_node(node, accounts):
    is_over, folder = threading.Event(), node.tree / "common"

    def replace():
        for number in itertools.count():
            # Each stays, so that no inode is used again.
            (folder / "next").hardlink_to(make(accounts, node.meeting / f"version-{number}", 0o644))
            (folder / "next").rename(folder / "status")
            if is_over.wait(0.02):
                return

    thread = threading.Thread(target=replace)
    thread.start()
    try:
        until((folder / "status").exists)
        # Unlike a new entry, this brings a new survey at once.
        make(accounts, folder / "other", 0o644).rename(folder / "1")
        node.says("sleep 0.2", isolate=False)
        assert node.says("cat /srv/common/0") == "text"
    finally:
        is_over.set()
        thread.join()


def test_a_large_tree_of_the_accounts_is_covered_whole_and_the_error_names_the_setting(node):
    assert_only_unconfined(node, reading(["large/0", "large/part/0"]))
    advice = "can't read /srv/large, where"
    for job in ("cd /srv; cat $PWD/large/0", {"executable": "/srv/large/0"}):
        message = node.run(job)["message"]
        assert advice in message and "show a folder with isolation.bind," in message
    assert node.run("cat /srv/data/missing")["message"] == "Exited with code 1"
    assert "/srv/large" in node.log.read_text() + "".join(node.server.logs)
