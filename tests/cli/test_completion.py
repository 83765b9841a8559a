"""The scripts are installed as the manual says, and Tab is pressed in the real shells."""

import os
import pty
import re
import subprocess
from pathlib import Path

import pytest

from dirac_wms.cli.command_table import COMMANDS
from dirac_wms.cli.commands.completion import whole_parser
from dirac_wms.cli.main import main
from tests.support.needs import program

# What is typed before Tab, and what that adds.
CASES = {
    "resch": "edule",
    "logging-": "info",
    "peek --fo": "llow",
    "help acc": "ounting",
    "data regi": "ster",
    "token create ana --role op": "erator",
    "sites dr": "ain",
    "sites --js": "on",
    "sites ban --rea": "son",
    "pilots --sit": "e",
    "limits se": "t",
    "submit --hold --dialect gl": "ite",
    "submit sc": "an.jdl",
    "submit --hold scan.jdl sc": "an.jdl",
    "run scan.jdl --sl": "ots",
    "output 7 -D re": "sults",
    "status -f sc": "an.jdl",
    "status sc": "",
    "status 1 2 --gr": "oup",
    "agent --ce slu": "rm",
    "policy set --j": "son",
    "completion z": "sh",
}
_SET_UP = {
    "bash": (["--norc", "-i"], "source ../_dirac-wms"),
    "zsh": (["-f", "-i"], "fpath=(.. $fpath); fpath=(${fpath:A}); autoload -U compinit; compinit -u -D"),
}


def press_tab(shell, folder, env):
    options, set_up = _SET_UP[shell]
    screen, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    command = ["setsid", "--ctty", program(shell, "run scripts/install-shells"), *options]
    with subprocess.Popen(command, cwd=folder, env=env, **streams) as child:
        os.close(terminal)

        def enter(keys):
            """Keys that come before the prompt may miss the line editor."""
            shown = b""
            os.write(screen, keys.encode())
            while not shown.rpartition(b"\n")[2].count(b"ready:"):
                shown += os.read(screen, 4096)
                shown = shown if b"\n" in shown else b""

        try:
            enter(f'{set_up}; dirac-wms() {{ echo "$*" >> ../ran; }}; PS1=rea"dy:"\n')
            for typed in CASES:
                enter(f"dirac-wms {typed}\t\n")
        finally:
            child.kill()
            os.close(screen)
    return (folder.parent / "ran").read_text().splitlines()


def ask_fish(folder, env):
    script = 'source ../_dirac-wms; for line in $argv; echo (complete -C "dirac-wms $line"); end'
    command = [program("fish", "run scripts/install-shells"), "--no-config", "-c", script, *CASES]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    offers = (line.partition("\t")[0] for line in result.stdout.splitlines())
    return [
        re.sub(r"\S+$", offer, typed) if offer else typed for typed, offer in zip(CASES, offers, strict=True)
    ]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_real_shell_completes(shell, tmp_path, capsys):
    folder = tmp_path / "work"
    (folder / "results").mkdir(parents=True)
    for name in ("scan.jdl", "readme"):
        (folder / name).touch()
    assert main(["completion", shell]) == 0
    (tmp_path / "_dirac-wms").write_text(capsys.readouterr().out)
    (tmp_path / "dirac-wms").touch(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "xterm"}
    lines = ask_fish(folder, env) if shell == "fish" else press_tab(shell, folder, env)
    assert [line.rstrip("/") for line in lines] == [typed + added for typed, added in CASES.items()]


def test_every_command_is_there_and_every_path_is_completed():
    root = whole_parser()
    for name in filter(None, (name for command in COMMANDS for name in (command.name, command.alias))):
        parser = root
        for word in name.split():
            parser = parser._subparsers._group_actions[-1].choices[word]
        assert len(parser._actions) > 1
        assert [a.dest for a in parser._actions if a.type is Path and not hasattr(a, "complete")] == []
