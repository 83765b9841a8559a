"""The bootstrap and its store, with real proxies and altered files."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dirac_wms.agents.zipapp import BOOTSTRAP, PYTHON_FLAGS
from dirac_wms.pilot.bootstrap import Store, Unfetched
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.wire.startup import FAULT_ATTRIBUTE
from tests.pilot.scripted import TOKEN, altered, python39
from tests.support.needs import free_port
from tests.wire.servers import Server


@pytest.fixture
def store(server, tmp_path):
    def store(pause=None, **settings):
        config = PilotConfig(server.url, TOKEN, "here", f"{tmp_path}/scratch")._replace(**settings)
        (tmp_path / "spare").mkdir(exist_ok=True)
        return Store(config._asdict(), f"{tmp_path}/spare", print, pause)

    return store


@pytest.fixture
def zipapp(zipapp, tmp_path):
    """Of a pilot that doesn't leave before its log has arrived."""
    shutil.copy(zipapp.with_name(BOOTSTRAP), tmp_path)
    return altered(zipapp, tmp_path, {"log_upload._LAST_SEND_SECONDS": 60})


@pytest.fixture
def boot(server, zipapp, tmp_path):
    """Runs a pilot that leaves after its first call."""
    config = PilotConfig(server.url, TOKEN, "here", f"{tmp_path}/scratch")
    config._replace(max_idle_seconds=0, failure_hold_seconds=0).save(tmp_path / "p.json")
    own = server.publish(("pilot.pyz", "regular", zipapp.read_bytes()), role="pilot")

    def boot(*hashes):
        words = [python39(), *PYTHON_FLAGS, zipapp.with_name(BOOTSTRAP), tmp_path / "p.json", own, *hashes]
        return subprocess.run(words, capture_output=True, text=True)

    return boot


def test_it_becomes_the_pilot_and_the_next_one_fetches_nothing(server, boot):
    site = server.publish(attributes={"Floor": 2})
    for _ in range(2):
        assert (boot(site).returncode, len(server.fetched)) == (0, 3)
    assert server.calls[0]["node"]["attributes"]["Floor"] == 2
    assert "Fetched pilot.pyz" in server.logs[0] and "Leaving: The pilot had no work" in server.logs[-1]
    assert [r for r in server.seen if r.command == "GET" and TOKEN in str(r.headers)] == []


def test_it_fetches_from_whichever_of_several_servers_is_up(server, store):
    dead = [f"http://127.0.0.1:{free_port()}" for _ in range(5)]
    for number in range(3):
        files = store(url=",".join([*dead, server.url]))
        assert files.read(server.keep(b"%d" % number), 1, "f") == b"%d" % number


def test_an_altered_pilot_is_never_run(server, boot, zipapp, tmp_path):
    server.store[server.keep(zipapp.read_bytes())] = f"open('{tmp_path}/ran', 'w')".encode()
    result = boot()
    assert (result.returncode, (tmp_path / "ran").exists()) == (2, False)
    last = f"The pilot can't start: pilot.pyz can't be fetched from {server.url}: it has been altered"
    assert result.stderr.splitlines()[-1] == last
    assert "manifests' SHA-256" in boot("../x").stderr


@pytest.mark.parametrize(
    "behaviour",
    [
        lambda request: request.answer(b"evil"),
        lambda request: request.answer(b"good and more"),
        lambda request: request.answer(b"", 403),
        lambda request: request.hang_up(),
    ],
)
def test_a_bad_proxy_is_passed_over_and_not_asked_again(server, store, behaviour):
    with Server(behaviour) as proxy:
        files = store(proxies=[f"http://127.0.0.1:{free_port()}", proxy.url])
        assert [files.read(server.keep(data), 4, "f") for data in (b"good", b"next")] == [b"good", b"next"]
    assert [request.path for request in proxy.seen] == [f"{server.url}/pilot-files/{server.keep(b'good')}"]


@pytest.mark.parametrize("status", [429, 503])
def test_it_outlasts_an_outage_and_then_gives_up(server, store, status):
    pauses, sha256 = [], server.keep(b"good")
    with Server(lambda r: r.answer(b"good", 200 if len(pauses) == 2 else status)) as flaky:
        server.url = flaky.url
        assert store(pauses.append).read(sha256, 4, "f") == b"good"
        pauses.append(0)
        with pytest.raises(Unfetched, match=str(status)):
            store(pauses.append).read("0" * 64, 4, "f")
    assert sum(pauses[3:]) == 120


def test_it_waits_as_long_as_a_busy_server_asks(server, store):
    def answer(request):
        request.send_response(200 if pauses else 429)
        request.send_header("Retry-After", "9")
        request.send_header("Content-Length", "4")
        request.end_headers()
        request.wfile.write(b"good")

    pauses, sha256 = [], server.keep(b"good")
    with Server(answer) as busy:
        server.url = busy.url
        assert store(pauses.append).read(sha256, 4, "f") == b"good"
    assert len(pauses) == 1 and 9 <= pauses[0] <= 18


def test_the_cache_is_verified_and_pruned(server, store):
    files, hashes = store(), [server.keep(b"good"), server.keep(b"old")]
    good, old = (Path(files.folder, sha256) for sha256 in hashes)
    good.write_bytes(b"evil")
    assert [files.read(sha256, 4, "f") for sha256 in hashes] == [b"good", b"old"]
    os.utime(old, (0, 0))
    files.prune()
    assert (good.read_bytes(), old.exists()) == (b"good", False)


def test_a_cache_that_others_can_write_is_not_used(store, tmp_path):
    os.chmod(store().folder, 0o777)
    assert Path(store().folder).parent == tmp_path / "spare"


def test_the_spool_is_verified_too(server, store, tmp_path):
    sha256 = server.keep(b"good")
    (tmp_path / f"startup.{sha256}").write_bytes(b"evil")
    with pytest.raises(Unfetched, match="altered"):
        store(files_spool=str(tmp_path)).read(sha256, 4, "f")


def test_an_altered_file_of_a_set_fails_the_validation_so_that_the_slot_is_held(server, boot, tmp_path):
    site = server.publish(("check.sh", "exec", "true"))
    server.store[server.keep(b"true")] = f">{tmp_path}/ran".encode()
    assert "held its slot" in boot(site).stderr
    assert "it has been altered" in server.calls[0]["node"]["attributes"][FAULT_ATTRIBUTE]
    assert not (tmp_path / "ran").exists()


def test_a_cache_that_cant_be_written_is_done_without(server, store):
    files, sha256 = store(), server.keep(b"good")
    shutil.rmtree(files.folder)
    assert files.read(sha256, 4, "f") == Path(files.folder, sha256).read_bytes() == b"good"
