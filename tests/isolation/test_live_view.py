"""A payload that is kept apart still has `dirac-wms-job`, and its delegated credential."""

import json
import re
import subprocess

import pytest

from tests.pilot.scripted import until
from tests.support.accounts import installed

pytestmark = pytest.mark.server

SCRIPT = """
set -e; umask 077
echo $(cat $BEARER_TOKEN_FILE) $(stat -c %a $BEARER_TOKEN_FILE); [ -O $BEARER_TOKEN_FILE ]
dirac-wms-job meet go --message mine
until [ $(cat $BEARER_TOKEN_FILE) = second ]; do sleep 0.05; done
dirac-wms-job set a=b; exec dirac-wms-job status done
"""


def talk(worker, **more):
    """Plays the server: it answers the check-in, and renews the credential along with that."""
    server, said = worker.server, {}

    def orders(word):
        given = {"job": word["job"], "attempt": 1, "suspended": False, "windows": []}
        if telling := word.get("telling"):
            said.update(telling)
            given["heard"] = telling["serial"]
        if word.get("credentials") == "":
            given["credentials"] = {"version": "1", "files": {"token": "first"}, "lack": ""}
        for asked in word.get("check_ins", ()):
            given["answers"] = [{"ticket": asked["ticket"], "messages": [asked["message"]], "refusal": ""}]
            given["credentials"] = {"version": "2", "files": {"token": "second"}, "lack": ""}
        return given

    def intercept(request):
        if request.path.endswith("/sync"):
            live = {
                "orders": [orders(word) for word in json.loads(request.data).get("live", {}).get("words", ())]
            }
            # One such object serves all the calls on a connection.
            request.answer = lambda reply: type(request).answer(request, {**reply, "live": live})
        return False

    before, server.intercept = server.intercept, intercept
    try:
        assert worker.says(SCRIPT, credential=True, **more) == "first 600\n0\tmine\n"
        until(lambda: said.get("status") == "done")
        assert said["parameters"] == {"a": "b"}
    finally:
        server.intercept = before


def test_under_each_method(worker):
    talk(worker)


def test_in_a_container_with_only_the_programs_that_the_manual_names(start, accounts):
    image = accounts.new_folder()
    programs = [
        f"/bin/{name}" for name in ("sh", "cat", "date", "mkdir", "mv", "rm", "sleep", "uname", "stat")
    ]
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
    subprocess.run(["cp", "-L", "--parents", *programs, *set(libraries), image], check=True)
    for name in ("dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (image / name).mkdir(parents=True)
    talk(start("sudo", isolation={"apptainer": installed("apptainer")}), container=str(image))
