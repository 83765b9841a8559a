"""Checkpoints are saved and put back under another account, in a sandbox and in a container."""

import pytest

from tests.isolation.test_containers import image  # noqa: F401
from tests.pilot.checkpoint_store import CheckpointStore, saves
from tests.pilot.payload.test_steps import step
from tests.pilot.scripted import until
from tests.support.accounts import installed

pytestmark = pytest.mark.server

# The first job fails at its third round, and leaves the rest to the second.
COUNT = """
[ -L tool ] && ! cat {secret} 2>/dev/null || exit 9
umask 077; mkdir -p state/deep; echo >> state/deep/n; chmod 600 state/deep/n || exit
n=$(wc -l < state/deep/n); echo $n; [ $n = 1 ] && echo $DIRAC_WMS_JOB_ID > state/first
[ $n = 3 ] && [ $(cat state/first) = $DIRAC_WMS_JOB_ID ] && exit 1
[ $n = 4 ] || exit 85
"""


def test_it_goes_on_in_its_folder_and_in_another(worker):
    CheckpointStore(worker.server)
    script = COUNT.format(secret=worker.settings_file)
    job = {"steps": [step("Prologue", "ln -s /bin/sh tool; mkdir state")], **saves()}
    assert worker.run(script, **job)["message"] == "Exited with code 1"
    assert worker.says(script, **job).split() == ["1", "2", "3", "4"]


def await_output(worker, job):
    def has_printed():
        worker.server.peeks.add((job, 1))
        return any("stdout" in report["files"] for report in worker.server.told(job, "log"))

    until(has_printed)


@pytest.mark.parametrize(
    "redirection", ["", "mkfifo p; gzip <p >>out.gz & exec 3>p; head -c 200000 /dev/zero >&3"]
)
def test_under_another_account_only_a_payload_with_no_filter_saves_upon_a_signal(start, redirection):
    worker = start("sudo")
    store = CheckpointStore(worker.server)
    script = (
        f"{redirection}\ntrap 'echo 1 > state; exit 85' TERM; echo ready; while :; do sleep 1 & wait $!; done"
    )
    job = worker.add(script, **saves())
    await_output(worker, job)
    worker.process.terminate()
    assert (worker.server.result(job)["outcome"], bool(store.offers)) == ("evicted", not redirection)


def test_a_payload_in_a_container_saves_when_its_pilot_must_leave(start, image):  # noqa: F811
    worker = start("bubblewrap", isolation={"apptainer": installed("apptainer"), "bind": [str(image.parent)]})
    store = CheckpointStore(worker.server)
    script = """
    [ -e state ] || { echo 1 > state; exit 85; }
    trap 'sleep .2; echo 2 > state; exit 85' TERM; echo ready; while :; do sleep 600 & wait; done
    """
    job = worker.add(script, container=str(image), **saves())
    await_output(worker, job)
    worker.process.terminate()
    assert worker.server.result(job)["outcome"] == "evicted"
    assert [offer["serial"] for offer in store.offers] == [1, 2]
