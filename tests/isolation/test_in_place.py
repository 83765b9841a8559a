"""Whose rights an isolated job has on a shared file system."""

import os

import pytest

from tests.isolation.test_containers import image
from tests.pilot.payload.test_shared_fs import places
from tests.pilot.scripted import shell
from tests.support.accounts import installed

__all__ = ["image"]
pytestmark = pytest.mark.server


@pytest.mark.parametrize("method", ["sudo", "namespaces", "bubblewrap", "landlock"])
def test_paths_are_opened_with_the_payloads_own_rights(accounts, start, method):
    top = accounts.new_folder(mode=0o755)
    for owner in ("ana", "bob"):
        (top / owner).mkdir()
        (top / owner).chmod(0o777)
    pilots_own = top / "ana/private"
    pilots_own.touch(0o600)
    os.chown(pilots_own, top.stat().st_uid, -1)
    worker = start(method, file_systems=[{"name": "lab", "paths": [f"{top}/{{owner}}"], "hosts": []}])
    paths = places(folder=top / "ana", stdout=top / "ana/log")
    worker.says(shell("id -u; ls .. || true", places=paths))
    uid, *seen = (top / "ana/log").read_text().split()
    assert int(uid) == (top / "ana/log").stat().st_uid
    if method == "sudo":
        assert int(uid) != pilots_own.stat().st_uid
        refused = worker.run(shell("echo mine", places=places(stdout=pilots_own)))
        assert "can't be written" in refused["message"] and not pilots_own.read_text()
    else:
        assert seen == ([] if method == "landlock" else ["ana"])
        assert worker.run(f"ls {top}/ana")["outcome"] == "failed"


@pytest.mark.parametrize("whole_machine", [False, True])
def test_a_container_shows_the_jobs_folders(accounts, start, image, whole_machine):
    folder = accounts.new_folder(mode=0o777)
    declared = [{"name": "lab", "paths": ["/" if whole_machine else str(folder)], "hosts": []}]
    worker = start(isolation={"apptainer": installed("apptainer")}, file_systems=declared)
    worker.says(
        shell("greet; pwd", container=str(image), places=places(folder=folder, stdout=folder / "log"))
    )
    assert (folder / "log").read_text() == f"hello from the image\n{folder}\n"
