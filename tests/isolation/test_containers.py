"""Real Apptainer, unprivileged, on an image that is made from a local folder."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.isolation.worker import Sleepers, Worker
from tests.pilot.items import parts, untar
from tests.pilot.scripted import ScriptedServer, until
from tests.support.accounts import installed

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def image(accounts):
    """It has a few programs and no Python. One program is only on its own PATH."""
    folder = accounts.new_folder() / "image"
    for name in ("sh", "cat", "sleep", "setsid", "env"):
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", f"/bin/{name}"], text=True))
        for path in (f"/bin/{name}", *libraries):
            (folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / path[1:])
    for name in ("dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (folder / name).mkdir(parents=True)
    for name, text in (
        ("tools/greet", "#!/bin/sh\necho hello from the image\n"),
        (".singularity.d/env/10-path.sh", "export PATH=/tools:/bin\n"),
    ):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture(scope="module", params=["none", "sudo", "namespaces", "bubblewrap"])
def worker(request, accounts, image):
    with ScriptedServer() as server:
        manifest = server.publish(("wrap.sh", "wrapper", "WRAPPED=yes; export WRAPPED"))
        isolation = {"apptainer": installed("apptainer"), "bind": [str(image.parent)]}
        worker = Worker(accounts, server, request.param, isolation, manifests=[manifest])
        yield worker
        worker.leave()


def test_a_job_runs_in_its_image_with_its_files_and_variables(worker, image):
    assert worker.node()["HasApptainer"] is True
    script = f"""greet; echo "$WRAPPED $MINE"; command -v dirac-wms-job >/dev/null && echo x > $TMPDIR/t
        cat $TMPDIR/t > out; [ -e /usr/bin/python3 ] || [ -e {worker.settings_file} ] || exit 3"""
    report = worker.run(script, container=str(image), environment={"MINE": "$(a) 'b'"}, outputs=["out"])
    assert (report["message"], worker.errors(report)) == ("Exited with code 3", "")
    assert worker.server.file(report) == b"hello from the image\nyes $(a) 'b'\n"
    assert untar(worker.server.file(report, "output")) == {"out": b"x\n"}


def test_a_bad_image_is_the_jobs_fault(worker):
    report = worker.run("true", container="--no-such.sif")
    assert (report["outcome"], "exit_code" in report) == ("failed", False)
    assert re.match("The container --no-such.sif can't be run: .*no such file", report["message"])


def test_a_kill_reaches_into_the_container(worker, image):
    sleepers = Sleepers()
    job = worker.add(sleepers.stubborn.replace("env -i", "env -i PATH=/bin"), container=str(image))
    sleepers.await_(3)
    worker.server.revoke(job)
    assert worker.server.result(job)["outcome"] == "stopped"
    until(lambda: not sleepers.alive())


def test_only_a_merges_recipe_needs_the_image(worker, image):
    merge = {"collect": True, "recipe": 'greet > "$DIRAC_WMS_OUTPUT"'}
    report = worker.run({"executable": ""}, merge=merge, items=parts({"x": b"1"}), container=str(image))
    assert untar(worker.server.file(report, "output")) == {"x": b"hello from the image\n"}


def test_an_image_may_come_with_the_inputs(start, accounts, image):
    apptainer, folder = installed("apptainer"), accounts.new_folder()
    environment = {"PATH": f"{Path(apptainer).parent}:/usr/bin:/bin", "APPTAINER_CONFIGDIR": str(folder)}
    environment["APPTAINER_CACHEDIR"] = str(folder)
    build = [apptainer, "--silent", "build", "my.sif", image]
    subprocess.run(build, cwd=folder, env=environment, check=True, **accounts.become_pilot())
    worker = start("sudo", isolation={"apptainer": apptainer})
    for path in (folder / "my.sif", image):
        job = {"executable": "greet", "inputs": [worker.server.archive(path)]}
        assert worker.says(job, container=path.name) == "hello from the image\n"


def test_a_runtime_that_breaks_is_the_nodes_fault(start, accounts, image):
    program = accounts.new_folder() / "apptainer"
    program.write_text(f'#!/bin/sh\nexec {installed("apptainer")} "$@"\n')
    program.chmod(0o755)
    worker = start(isolation={"apptainer": str(program)})
    assert worker.node()["HasApptainer"] is True
    program.write_text("#!/bin/sh\necho 'FATAL: no user namespaces' >&2; exit 255\n")
    report = worker.run("true", container=str(image))
    assert report["outcome"] == "unfit"
    assert report["message"] == "Apptainer doesn't work on this node: FATAL: no user namespaces"
    worker.leave()
    worker.server.calls.clear()
    assert start(isolation={"apptainer": str(program)}).node()["HasApptainer"] is False


def test_logs_are_whole_in_a_container(worker, image):
    script = """echo 1 >&2; echo 2 >/dev/stderr; echo 3; echo 4 >/proc/self/fd/1
        (echo 5 | (echo >up; sleep 0.3; cat) &); until [ -e up ]; do :; done"""
    report = worker.run(script, container=str(image))
    assert (worker.server.file(report), worker.errors(report)) == (b"3\n4\n5\n", "1\n2\n")


def test_under_landlock_only_trusted_jobs_get_containers(start, image):
    worker = start("landlock", isolation={"apptainer": installed("apptainer")})
    assert (worker.node()["HasApptainer"], worker.node()["ConfinedApptainer"]) == (True, False)
    assert (
        worker.says({"executable": "greet"}, container=str(image), isolate=False) == "hello from the image\n"
    )
    assert worker.run("true", container=str(image))["outcome"] == "unfit"
