"""The commands that need no server, and mistakes that are found before one is asked."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from itertools import takewhile

import pytest

from dirac_wms import __version__
from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.command_table import COMMANDS
from dirac_wms.cli.main import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("DIRAC_WMS_URL", raising=False)

    def run(*words, code=0):
        try:
            result = main(words)
        except SystemExit as stop:
            result = stop.code
        printed = capsys.readouterr()
        assert result == code, printed
        return printed

    return run


@pytest.mark.parametrize("printing", ["text.print_verbatim(b'x' * 10**6)", "print(end='x' * 10**6)"])
def test_a_command_that_is_stopped_and_continued_loses_no_output(printing):
    code = "from dirac_wms.cli import main; from dirac_wms.cli.display import text\n"
    code += f"main._dispatch = lambda _: {printing}; main.main()"
    with subprocess.Popen([sys.executable, "-u", "-c", code], stdout=subprocess.PIPE) as command:
        first = command.stdout.read(1)
        command.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, command.pid, os.WSTOPPED)
        command.send_signal(signal.SIGCONT)
        assert len(first + command.stdout.read()) == 10**6


def test_version_and_overview(cli):
    assert cli("--version").out == f"dirac-wms {__version__}\n"
    assert all(f"  {command.name} " in cli("--help").out for command in COMMANDS)
    assert cli(code=2).err == cli("help").out
    assert "token revoke" in cli("token", "--help").out
    assert cli("help", "peek").out == cli("logs", "-h").out


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_a_commands_examples_parse(cli, command, monkeypatch):
    text = cli(*command.name.split(), "--help").out
    assert ("--json" in text) == (command.name not in ("serve", "agent"))

    parse = CommandLine.parse
    monkeypatch.setattr(CommandLine, "parse", lambda line: (parse(line), line.exit(42)))
    examples = text.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        cli(*takewhile(lambda word: not word.startswith(("<", ">", "&")), shlex.split(example)[1:]), code=42)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("stauts 1", "did you mean `status`"),
        ("token", "create, list, revoke"),
        ("status", "no job is named"),
        ("status 1x", "'1x'"),
        ("status 5-3", "backwards"),
        ("status 1 --jsn", "--jsn"),
        ("status -f absent", "absent: No such file"),
        ("status -f /dev/null", "has no job ids"),
        ("status -f /dev/zero", "at most 32 MB"),
        ("status 1", "dirac-wms login"),
        ("wait 1 --timeout nan", "--timeout"),
        ("logs 1-3", "not an id"),
        ("jobs --limit 0", "--limit"),
        ("jobs --status Lost", "Outputready"),
        ("modify 1", "NAME=VALUE"),
        ("modify Memory=1", "no job is named"),
        ("token create ana --expires 0", "never expires"),
        ("data", "put, get, ls, rm"),
        ("data put only-one", "LFN"),
        ("data replicate /a", "--to"),
        ("data register /a --se b --path c --sha256 abc", "64 hexadecimal digits"),
        ("sites bna north", "bna"),
        ("sites allow north --now", "--now"),
        ("login nonsense", "not a login string"),
        ("run job.jdl --slots -1", "--slots"),
        ("check absent.jdl", "absent.jdl"),
        ("check job.jdl --dialect condor", "glite"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(cli, words, cause):
    printed = cli(*words.split(), code=2)
    assert cause in printed.err and printed.err.count("\n") == 1 and printed.out == ""


def test_a_closed_standard_input_reads_as_empty(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert "has no job ids" in cli("status", "-f", "-", code=2).err
    sys.stdin.close()


def test_check_expands_and_warns_of_missing_input(cli, tmp_path):
    text = 'Executable = "a.sh"; Arguments = "%s %j"; CPUTime = "60"; InputSandbox = "gone";'
    (tmp_path / "job.jdl").write_text(text + "Parameters = 10; ParameterStart = 1; ParameterStep = 2;")
    result = json.loads(cli("check", "job.jdl", "--json").out)
    assert (result["dialect"], result["jobs"], result["last"]["Arguments"]) == ("dirac", 10, "19 %j")
    expected = {"Executable": "a.sh", "Arguments": "1 %j", "CPUTime": 60, "InputSandbox": ["gone"]}
    assert result["first"] == expected
    assert len(result["warnings"]) == 1 and "gone" in result["warnings"][0]
    printed = cli("check", "job.jdl", "--dialect", "gLite")
    assert printed.out.startswith("job.jdl: 5 jobs, in the glite dialect") and "gone" in printed.err


def test_check_gives_null_for_a_count_that_waits_for_an_argument(cli, tmp_path):
    (tmp_path / "job.jdl").write_text('Executable = "a.sh"; Split = "production:1-$1"; TTL = 60;')
    assert json.loads(cli("check", "job.jdl", "--json").out)["jobs"] is None
    assert json.loads(cli("check", "job.jdl", "--json", "--arg", "4").out)["jobs"] == 4


def test_check_gives_the_place_of_a_mistake(cli, tmp_path):
    (tmp_path / "job.jdl").write_text('Executable = "a.sh";\nMemory = "lots";\n')
    assert re.match(r"dirac-wms: job.jdl:2:\d+: .*Memory", cli("check", "job.jdl", code=2).err)
