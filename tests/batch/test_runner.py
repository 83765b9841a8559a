from concurrent.futures import ThreadPoolExecutor

import pytest

from dirac_wms.agents.batch.errors import Rejected, Uncertain
from dirac_wms.agents.batch.event_log import EventLog
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.agents.settings import CeSettings
from tests.support.cluster import is_alive, until


def test_no_more_commands_run_at_once_than_allowed(tmp_path):
    runner = Runner(CeSettings(max_commands=1))
    alone = ["sh", "-c", "mkdir busy && sleep 0.02 && rmdir busy"]
    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(lambda _: runner.run(alone, cwd=str(tmp_path)).code, range(6))) == {0}


def test_closing_ends_a_command_and_its_children(tmp_path):
    runner, file = Runner(CeSettings()), tmp_path / "pid"
    with ThreadPoolExecutor() as threads:
        command = threads.submit(runner.run, ["sh", "-c", f"sleep 600 & echo $! > {file}; wait"])
        child = int(until(lambda: file.exists() and file.read_text(), "the child"))
        runner.close()
        assert isinstance(command.exception(), Uncertain)
    until(lambda: not is_alive(child), "its end")
    with pytest.raises(Rejected, match="stopping"):
        runner.run(["true"])


def test_a_missing_and_a_hanging_command_are_named():
    runner = Runner(CeSettings(command_timeout_seconds=0.1))
    with pytest.raises(Rejected, match="can't run no-such-command: it is not installed"):
        runner.run(["no-such-command"])
    with pytest.raises(Uncertain, match="sleep gave no answer in"):
        runner.run(["sleep", "600"])


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.fixture
def followed(tmp_path):
    path = tmp_path / "events"
    path.write_text("old\nhal")
    log = EventLog(Runner(CeSettings()), str(path))
    assert log.read() == []
    return path, log


def test_only_whole_new_records_are_read(followed):
    path, log = followed
    append(path, "f\none\ntw")
    assert (log.read(), log.read()) == (["half", "one"], [])
    append(path, "o\n")
    assert log.read() == ["two"]


@pytest.mark.parametrize("how", ["renamed", "copied", "truncated"])
def test_a_log_is_followed_through_rotation(followed, how):
    path, log = followed
    append(path, "f\n")
    if how == "renamed":
        path.rename(f"{path}.1")
    elif how == "copied":
        path.with_suffix(".old").write_text(path.read_text())
    path.write_text("longer than the old one\n")
    assert log.read() == ["half"] * (how != "truncated") + ["longer than the old one"]
    append(path, "next\n")
    assert log.read() == ["next"]


def test_a_log_may_appear_later(tmp_path):
    log = EventLog(Runner(CeSettings()), str(tmp_path / "events"), b"...\n")
    assert (log.read(), log.read()) == ([], [])
    append(tmp_path / "events", "a\nb\n...\n")
    assert log.read() == ["a\nb\n"]
