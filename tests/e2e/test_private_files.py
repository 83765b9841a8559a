"""What the server, the agent and the client write is for their own account alone."""

import json
import os
import stat
from contextlib import suppress

import pytest

from dirac_wms.storage.folder import FolderElement
from tests.support.cluster import setting, until
from tests.upgrade.releases import RELEASES, check_out, use_code

pytestmark = pytest.mark.e2e


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def exposed(folder):
    """The files with any content that another account can get at."""
    if not folder.stat().st_mode & 0o011:
        return []
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # what is running removes its temporary files
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                found += exposed(path)
            elif stat.S_ISREG(status.st_mode) and status.st_mode & 0o066 and status.st_size:
                found.append(path)
    return found


def folders(cluster, *names):
    made = [cluster.folder / name for name in names]
    for folder in made:
        folder.mkdir(0o755, exist_ok=True)
    return made


def test_nothing_of_a_run_is_open_to_other_accounts(cluster):
    top = folders(
        cluster, "state", "agent-here", "shared", "sandboxes", "db", "disk", "backups", "home", "tmp"
    )
    settings = [
        f"shared_folder={top[2]}",
        f"sandbox_folder={top[3]}",
        f"database_url=sqlite:///{top[4]}/j.db",
    ]
    settings.append(setting("storage_elements", [{"name": "disk", "url": str(top[5])}]))
    cluster.start_server(*settings)
    cluster.cli("login", stdin=cluster.endpoint.login_string())
    cluster.start_agent("--set", "ces.0.storage_elements=disk")
    cluster.cli("data", "put", cluster.write("a", "secret"), "/users/a")
    cluster.cli("data", "put", cluster.write("b", "secret"), "/users/b", "--se", "disk")
    cluster.write("input", "secret" * 20000)
    lines = 'InputSandbox = "input"; OutputData = "out"; OutputSE = "disk"; OutputSandbox = "input";'
    done = cluster.submit(cluster.script_job("umask; echo secret > out", lines))
    cluster.cli("wait", done)
    running = cluster.submit(cluster.script_job("echo secret > out; sleep 600", 'InputSandbox = "input";'))
    until(lambda: cluster.job(running)["Status"] == "Running", "the job to run")
    options = [word for each in settings for word in ("--set", each)]
    cluster.cli("db", "backup", top[6], "--state", cluster.state, *options)

    assert len([path for path in top[5].rglob("*") if path.is_file()]) >= 2
    assert [path for folder in top for path in exposed(folder)] == []
    cluster.cli("output", done)
    assert (cluster.work / f"{done}/std.out").read_text() == "0022\n"


def test_what_the_last_release_left_open_is_closed(cluster, tmp_path):
    top = folders(cluster, "state", "agent-here", "db", "disk")
    elements = setting("storage_elements", [{"name": "disk", "url": str(top[3])}])
    settings = [f"database_url=sqlite:///{top[2]}/j.db", elements, "sandbox_element=disk"]
    use_code(cluster, check_out(RELEASES["first"], tmp_path / "release"))
    cluster.start_server(*settings)
    agent = cluster.spawn("agent", "--site", "here", "--state", top[1])
    cluster.cli("data", "put", cluster.write("a", "secret"), "/users/a")
    cluster.cli("data", "put", "a", "/users/b", "--se", "disk")
    cluster.submit('Executable = "/bin/true"; InputSandbox = "a";', "--hold")
    until(cluster.work.parent.joinpath("agent-here/pilot.pyz").exists, "the agent to start")
    agent.terminate()
    agent.wait()
    cluster.server.kill()
    cluster.server.wait()
    assert all(map(exposed, top))
    assert {path.relative_to(top[3]).parts[0] for path in exposed(top[3])} == {"users", "sandboxes"}

    del cluster.env["PYTHONPATH"]
    cluster.start_server(*settings)
    cluster.start_agent()
    until(lambda: not exposed(top[1]), "the agent to close its folder")
    until(lambda: not exposed(top[3]), "the server to close its folders on the element")
    assert [path for folder in top for path in exposed(folder)] == []


def test_a_home_folder_stays_as_it_is_and_shows_nothing(cluster):
    cluster.state = cluster.home
    cluster.start_server()
    cluster.cli("data", "put", cluster.write("a", "secret"), "/users/a")
    assert cluster.home.stat().st_mode & 0o777 == 0o755
    assert exposed(cluster.home) == []


@pytest.mark.parametrize(("root_mode", "modes"), [(0o755, [0o700, 0o600]), (0o775, [0o755, 0o644])])
def test_an_element_that_other_accounts_write_stays_open_to_them(tmp_path, root_mode, modes):
    root, source = tmp_path / "root", tmp_path / "source"
    root.mkdir()
    root.chmod(root_mode)
    source.write_text("x")
    FolderElement("disk", root).write("folder/file", source)
    assert [(root / name).stat().st_mode & 0o777 for name in ("folder", "folder/file")] == modes


@pytest.mark.parametrize(("root_mode", "mode"), [(0o755, 0o700), (0o775, 0o755)])
def test_older_folders_are_closed_only_on_an_element_of_our_own(tmp_path, root_mode, mode):
    root, ours, public, elsewhere = (tmp_path / name for name in ("r", "r/g/.wms", "r/g/data", "other/.wms"))
    for folder in (ours, public, elsewhere):
        folder.mkdir(parents=True)
    (root / "link").symlink_to(elsewhere.parent)
    root.chmod(root_mode)
    FolderElement("disk", root).close_folders(["*", ".wms"])
    assert [each.stat().st_mode & 0o777 for each in (ours, public, elsewhere)] == [mode, 0o755, 0o755]


def test_a_pilot_hides_a_backup_that_came_after_its_agent(cluster):
    cluster.start_server()
    cluster.start_agent()
    until(cluster.client.sites, "the agent to register")
    backups = cluster.folder / "backups"
    cluster.cli("db", "backup", backups, "--state", cluster.state)
    cluster.await_state(cluster.submit('Executable = "/bin/sleep"; Arguments = "600";'), "Running")
    (settings,) = (cluster.folder / "agent-here/pilots").glob("*/pilot.json")
    assert {str(backups), str(cluster.state)} <= set(json.loads(settings.read_text())["isolation"]["hide"])
