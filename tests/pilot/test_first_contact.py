"""A pilot whose calls have all failed."""

import subprocess
import sys

import pytest

from dirac_wms.pilot.common.config import PilotConfig

LAST_LINE = "The pilot never reached the server: "


@pytest.fixture(autouse=True)
def blocked(server):
    server.intercept = lambda request: request.refuse(503, "unavailable", "no route from here") or True


@pytest.mark.parametrize("limit", ["max_idle_seconds", "give_up_seconds"])
def test_it_leaves_as_faulty_with_the_error(start, limit):
    pilot = start(**{limit: 0})
    assert pilot.wait() == 1
    last = pilot.log.read_text().splitlines()[-1]
    assert last.startswith(LAST_LINE) and "no route from here" in last


def test_it_does_not_wait_for_its_idle_time(zipapp, server, tmp_path):
    PilotConfig(server.url, "token", "here", str(tmp_path / "scratch")).save(tmp_path / "pilot.json")
    script = tmp_path / "impatient.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(zipapp)!r})\n"
        "from dirac_wms.pilot import main, pilot\n"
        "pilot._FIRST_CONTACT_SECONDS = 0\n"
        "sys.exit(main.main(sys.argv[1:]))\n"
    )
    command = [sys.executable, script, tmp_path / "pilot.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.splitlines()[-1].startswith(LAST_LINE)) == (1, True)
