"""The line that is chosen from a failed payload's standard error."""

from pathlib import Path

import pytest

from dirac_wms.pilot.payload.error_line import error_line, read_error_line
from tests.pilot.attempts.test_live import amend_replies
from tests.pilot.scripted import python39, shell

# Each file is what a real program wrote, but for the names of folders.
RECORDED = Path(__file__).parent / "standard_errors"
CHOSEN = {
    "bash_notfound": "a.sh: line 1: simulat: command not found",
    "bash_syntax": "c.sh: line 2: syntax error near unexpected token `newline'",
    "bash_trace": "cp: cannot stat 'run_12.dat': No such file or directory",
    "bash_unbound": "d.sh: line 2: SEED: unbound variable",
    "cxx_a": "sim: p.cc:4: int main(int, char**): Assertion `n > 5' failed.",
    "cxx_f": "free(): double free detected in tcache 2",
    "cxx_i": "terminate called after throwing an instance of 'int'",
    "cxx_s": "s.sh: line 1: 1035405 Segmentation fault ./sim s",
    "cxx_t": "std::out_of_range: vector::_M_range_check: __n (which is 17) >= this->size() (which is 3)",
    "dash_notfound": "a.sh: 1: simulat: not found",
    "dash_segv": "Segmentation fault",
    "java_bare": "java.lang.IllegalStateException at A.main(A.java:1)",
    "java_caused": 'java.lang.NumberFormatException: For input string: "x7"',
    "ld": "l.c:(.text+0x5): undefined reference to `f'",
    "make_cc": "bad.c:1:21: error: \u2018x\u2019 undeclared (first use in this function)",
    "make_norule": "make: *** No rule to make target 'nothing'. Stop.",
    "make_recipe": "cat: missing_4.txt: No such file or directory",
    "node": "TypeError: Cannot read properties of null (reading 'x')",
    "perl_die": "no such run 17 at -e line 1.",
    "py_args": "py_args.py: error: the following arguments are required: --seed",
    "py_assert": "AssertionError at `assert n == 4`",
    "py_called": "ModuleNotFoundError: No module named 'nompy'",
    "py_chained": "RuntimeError: no calibration for run 1003",
    "py_fault": "Fatal Python error: Segmentation fault",
    "py_group": "KeyError: 'eta'",
    "py_handled": "error: no events pass the cuts",
    "py_multiline": "ValueError: bad configuration: beam: must be positive",
    "py_noise": "ZeroDivisionError: division by zero",
    "py_pool": "IndexError: list index out of range",
    "py_syntax": "SyntaxError: '(' was never closed",
    "root_break": "Error in <TTree::SetBranchAddress>: unknown branch -> pt",
    "root_compile": "/scratch/job/bad.C:1:14: error: use of undeclared identifier 'hist'",
    "root_hadd": 'Error in <hadd>: could not validate argument "nope_1.root" as input file',
    "root_nofile": "Error in <TFile::TFile>: file /scratch/job/run_12.root does not exist",
    "root_throw": 'std::runtime_error: Unknown column: "pt"',
    "rust_error": 'Error: Os { code: 2, kind: NotFound, message: "No such file or directory" }',
    "rust_panic": "panicked at m.rs:3:35: index out of bounds: the len is 1 but the index is 7",
    "rust_thread": "panicked at m.rs:2:36: no beam",
    "tar_missing": "tar: in_3.tar: Cannot open: No such file or directory",
    "tcsh_nf": "simulat: Command not found.",
    "zsh_nf": "a.sh:1: command not found: simulat",
}
TRACEBACK = b'Traceback (most recent call last):\n  File "a.py", line 2, in <module>\n    f()\nBadRun: 17\n'
BAR = b"\r 50%|\xe2\x96\x88\xe2\x96\x88\xe2\x96\x8c  | 5/10 [00:01<00:01,  4.10it/s, error=0.3]"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b""),
        (b"Error in <TCling>: no dictionary\nstarting\n" + BAR * 3000, b""),
        (b"", b"+ rm -rf work\nWARNING: 2 files left open\nCleaning up\nERROR: job 17 failed\n\n"),
    ],
    ids=["alone", "after noise", "before noise"],
)
def test_the_logs_of_real_programs(before, after):
    found = {path.stem: error_line(before + path.read_bytes() + after, 1) for path in RECORDED.iterdir()}
    assert found == CHOSEN


@pytest.mark.parametrize(
    ("log", "exit_code", "line"),
    [
        (b"", 1, ""),
        (b"\n \r\n", 1, ""),
        (bytes(range(128, 256)) * 9 + b"\n\x00\x01\x02", 1, ""),
        (b"can't read caf\xe9.txt\n\xff\xfe\x00\x9b", 1, "can't read caf\ufffd.txt"),
        (b"\x1b]0;title\x07\x1b[1;31mno beam\x1b[0m\r\n", 1, "no beam"),
        (BAR + b"\n" + b"\r[#####     ] 50%\r 60% done\r7/10", 1, ""),
        (b"INFO event 3 failed the cuts\na.py:1: UserWarning: cannot plot\n  warn(x)\n", 1, ""),
        (b"reading muons\nno events pass\n", 1, "no events pass"),
        (b"reading muons\n", 139, ""),
        (b"reading muons\n", 0, ""),
        (b"Error in <TFile::Write>: disk full\ndone, 0 failed\n", 0, "Error in <TFile::Write>: disk full"),
        (b"error: no display\n" + b"reading\n" * 20 + b"no events pass\n", 1, "no events pass"),
        (b"make: *** [Makefile:2: all] Error 1\n", 2, "make: *** [Makefile:2: all] Error 1"),
        (TRACEBACK + b"cp: cannot stat 'h.root': No such file or directory\n", 1, "BadRun: 17"),
        (b"WARNING:root:old API\n" + TRACEBACK + b"ERROR: the analysis went wrong\n", 1, "BadRun: 17"),
        (TRACEBACK + b"a summary line\n" * 500, 1, "BadRun: 17"),
        (TRACEBACK + b"reading\n" * 50 + b"fatal: no beam\n", 1, "fatal: no beam"),
        (b"".join(b"[rank3]: " + line for line in TRACEBACK.splitlines(True)), 1, "BadRun: 17"),
        (
            b"thread 'main' panicked at 'no beam', src/main.rs:2:5\n",
            101,
            "panicked at 'no beam', src/main.rs:2:5",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_odd_logs(log, exit_code, line):
    assert error_line(log, exit_code) == line


@pytest.mark.parametrize(
    ("size", "line"), [(10**6, f"BadRun: {'x' * 992}"), (10**7, "")], ids=["huge", "endless"]
)
def test_a_huge_line_gives_its_start_or_nothing(tmp_path, size, line):
    (tmp_path / "log").write_bytes(b"chatter\n" * 10**6 + TRACEBACK.replace(b"17", b"x" * size))
    with (tmp_path / "log").open("rb") as log:
        assert read_error_line(log.fileno(), 1) == line


def test_a_real_pilot_reports_the_line_of_a_failure_without_the_credential(server, start):
    start(python=python39())
    long = server.run(shell("seq 50000 >&2; echo fatal: no beam >&2; echo error: elsewhere; exit 3"))
    assert (long["message"], long["error_line"]) == ("Exited with code 3", "fatal: no beam")
    assert server.run(shell("echo no beam; exit 3", stdout="log", stderr="log"))["error_line"] == "no beam"
    assert "error_line" not in server.run(shell("echo error: harmless >&2"))
    stopped = server.run(shell("echo error: harmless >&2; sleep 600", wall_seconds=1))
    assert stopped["limit"] == "wall" and "error_line" not in stopped

    job = server.add(shell('echo "refused $(cat $BEARER_TOKEN_FILE)" >&2; exit 1'), credential=True)
    credentials = {"version": "1", "files": {"token": "an-opaque-token\n"}, "lack": ""}
    orders = {"job": job, "attempt": 1, "suspended": False, "windows": [], "credentials": credentials}
    server.lease_seconds = 0.6
    amend_replies(server, lambda: {"live": {"orders": [orders]}})
    assert server.result(job)["error_line"] == "refused (hidden)"
