"""A pilot that is root, as in a container, keeps root's private files from its payloads, which have uid 0."""

import re
import sys
import sysconfig
from pathlib import Path

import pytest

from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from tests.isolation.test_sandbox import assert_only_unconfined, fill, worked
from tests.isolation.worker import Worker
from tests.pilot.scripted import ScriptedServer, until

pytestmark = pytest.mark.server

# The first lies below the second, which is an overlay as a container's files are, and can't be id-mapped.
FOLDERS = ("/srv/overlay/disk", "/srv/overlay", "/srv/large", "/srv/named", "/srv/open/disk", "/usr/src/a/b")


@pytest.fixture(scope="module")
def tree(accounts):
    tree = accounts.new_folder(owner="root")
    for name, count in {"large": 5001, "named": 5001, "lower": 5001, "usr/a/b": 8, "disk": 8}.items():
        (fill(tree / name, count) / "key").touch(0o600)
    for name in ("overlay", "empty/disk", "open/disk", "closed", "closed/disk", "closed/named"):
        fill(tree / name, 1)
    (tree / "closed").chmod(0o700)
    (tree / "usr/a/closed").mkdir(0o700)
    return tree


@pytest.fixture(scope="module", params=SANDBOX_METHODS)
def node(request, accounts, tree):
    before = f"mount --bind {tree} /srv; mount --bind {tree}/usr /usr/src"
    before += "; mount -t overlay -o lowerdir=/srv/lower:/srv/empty overlay /srv/overlay"
    before += "; for name in overlay open closed; do mount --bind /srv/disk /srv/$name/disk; done"
    if request.param == "landlock":
        # All the software is searched, so the test leaves out what it doesn't run.
        library = sysconfig.get_path("stdlib")
        unused = [Path("/usr/share"), Path("/usr/include"), *Path("/usr/lib").iterdir()]
        unused = [path for path in unused if not re.search("linux|python|ssl", path.name)]
        unused += [Path(library, "test"), Path(library, "site-packages")]
        folders = " ".join(str(path) for path in unused if path.is_dir() and not path.is_symlink())
        before += f"; for folder in {folders}; do mount -t tmpfs -o mode=755 empty $folder; done"
    isolation = {"bind": ["/srv/named", "/srv/overlay", "/srv/closed/named"]}
    with ScriptedServer() as server:
        worker = Worker(
            accounts, server, request.param, isolation, before=before, python=sys.executable, as_root=True
        )
        yield worker
        worker.leave()


def test_root_is_confined_too_with_the_python_in_its_home(node, accounts):
    owned = accounts.new_folder(owner="root") / "file"
    owned.touch(0o644)
    deeds = {"home": ("read", node.log), "pilot": ("signal", node.process.pid), "file": ("chmod", owned)}
    deeds["capabilities"] = ("shell", "! grep 'CapEff:.0*$' /proc/self/status")
    if node.method != "landlock":
        # Landlock refuses only when a file is opened.
        deeds["controls"] = ("shell", "[ -w /proc/sys/kernel/hostname ]")
    assert_only_unconfined(node, deeds)
    assert node.says({"executable": sys.executable, "arguments": ["-c", "import json; print(1)"]}) == "1\n"
    assert node.says(f"touch own {node.meeting}/shared; id -un") == "root\n"


def test_its_private_files_are_closed_and_the_others_beside_them_are_not(node):
    paths = ["/etc/shadow", "/srv/closed/0", *(f"{folder}/key" for folder in FOLDERS)]
    assert_only_unconfined(node, {path: ("read", path) for path in paths})
    # Only the kernel can keep private files closed in a large tree that isn't named.
    hidden = ("/srv/large", "/srv/open/disk") if node.method == "landlock" else ()
    deeds = {folder: ("read", f"{folder}/7") for folder in FOLDERS if folder not in hidden}
    deeds |= {"named": ("read", "/srv/closed/named/0"), "listing": ("see", "/usr/src/a")}
    assert worked(node, deeds) == set(deeds)


@pytest.mark.parametrize("node", ["namespaces", "bubblewrap"], indirect=True)
def test_a_file_that_becomes_private_is_closed_at_once_to_a_running_payload(node, tree):
    go, inside = node.meeting / "go", node.meeting / "inside"
    old, new = tree / "named" / f"old-{node.method}", tree / "usr/a/b" / f"new-{node.method}"
    old.write_text("text")
    files = f"/srv/named/{old.name} /usr/src/a/b/{new.name}"
    wait = f"touch {inside}; until [ -e {go} ]; do sleep 0.02; done"
    job = node.add(f"cat /srv/named/{old.name}; {wait}; cat {files}")
    until(inside.exists)
    old.chmod(0o600)
    new.touch(0o600)
    new.write_text("secret")
    go.touch()
    report = node.server.result(job)
    assert (node.server.file(report), node.errors(report).count("Permission denied")) == (b"text", 2)
