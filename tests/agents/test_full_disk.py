import threading

from dirac_wms.agents.main import load_settings, run_agent
from dirac_wms.wire.endpoint import Endpoint
from tests.support.cluster import until
from tests.support.needs import free_port


def test_an_agent_that_starts_on_a_full_disk_waits_for_room(tmp_path, caplog):
    (full := tmp_path / "pilot.pyz.part").symlink_to("/dev/full")
    endpoint, stop = Endpoint(f"http://127.0.0.1:{free_port()}", "token"), threading.Event()
    settings = load_settings(None, (), "north", None, 1)
    agent = threading.Thread(target=run_agent, args=(endpoint, settings, tmp_path, stop))
    agent.start()
    try:
        until(lambda: "No space left" in caplog.text or not agent.is_alive(), "the warning")
        assert agent.is_alive()
        full.unlink()
        until((tmp_path / "pilot.pyz").exists, "the pilot to be written")
    finally:
        stop.set()
        agent.join()
