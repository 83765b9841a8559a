import signal

import pytest

from dirac_wms.agents.zipapp import build_zipapp
from tests.pilot.scripted import PilotProcess, ScriptedServer


@pytest.fixture(scope="session")
def zipapp(tmp_path_factory):
    return build_zipapp(tmp_path_factory.mktemp("zipapp"))


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def start(zipapp, server, tmp_path):
    """Starts a pilot, and afterwards checks that nothing took it by surprise."""
    pilots = []

    def start(server=server, **settings):
        folder = tmp_path / f"pilot{len(pilots)}"
        folder.mkdir()
        pilots.append(PilotProcess(zipapp, folder, server, **settings))
        return pilots[-1]

    yield start
    for pilot in pilots:
        pilot.send_signal(signal.SIGCONT)
        pilot.terminate()
        pilot.wait()
        assert "Traceback" not in pilot.log.read_text()


@pytest.fixture
def pilot(start):
    return start()
