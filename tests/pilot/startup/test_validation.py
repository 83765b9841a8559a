"""Sets of files and their scripts, in a real pilot and in process."""

import io
import math
import os
import signal
import tarfile

import pytest

from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.startup.validation import validate
from dirac_wms.wire.startup import FAULT_ATTRIBUTE
from tests.pilot.scripted import is_alive, python39, shell, until, written_pids

GLIDEIN_STYLE = r"""#!/bin/bash
glidein_config=$1
add_config_line_source=`grep '^ADD_CONFIG_LINE_SOURCE ' $glidein_config | awk '{print $2}'`
source $add_config_line_source
condor_vars_file=`grep -i "^CONDOR_VARS_FILE " $glidein_config | awk '{print $2}'`
error_gen=`grep '^ERROR_GEN_PATH ' $glidein_config | awk '{print $2}'`
[ -f "$condor_vars_file" ] && [ "`type -t add_config_line`" = function ] || exit 1
list=$(cat "$(gconfig_get TOOLS)/current/releases")
add_config_line CMSSW_LIST "$list"
add_condor_vars_line CMSSW_LIST S - + Y Y -
add_config_line Release CMSSW_14
add_condor_vars_line Release S - NEWEST_RELEASE Y N @
"$error_gen" -ok check.sh
"""


def tar(*members):
    """Each is a name with its content, or with the target of a link."""
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


@pytest.fixture
def check(server, tmp_path):
    """What a site's scripts or files make of a node with the attributes Model and CPU."""

    def check(*files, first=(), **settings):
        files = [(f"{n}.sh", "exec", f) if isinstance(f, str) else f for n, f in enumerate(files)]
        manifests = [*first, server.publish(*files)]
        scratch = tmp_path / "scratch"
        scratch.mkdir()
        config = PilotConfig(server.url, "", "here", str(scratch), manifests=manifests, **settings)
        return validate(config, str(scratch), {"Model": "Z80", "CPU": 4}, 1, math.inf)

    return check


def test_a_script_in_the_glidein_style_works_on_python_39(server, start):
    tools = tar(("1.0/releases", b"CMSSW_13\nCMSSW_14\n"), ("current", "1.0"))
    collaboration = server.publish(
        ("tools.tar.gz", "untar", tools, "TOOLS"),
        ("check.sh", "exec", GLIDEIN_STYLE),
        ("wrap.sh", "wrapper", "export WRAPPED=first"),
        role="collaboration",
        expressions={"GLIDECLIENT_Start": 'Owner != "eve"'},
    )
    site = server.publish(("wrap.sh", "wrapper", 'export WRAPPED="$WRAPPED second"'))
    start(manifests=[collaboration, site], python=python39(), memory_mb=900)
    report = server.run(shell('echo "$NEWEST_RELEASE|$WRAPPED|$CMSSW_LIST"'))
    assert server.file(report) == b"CMSSW_14|first second|\n"
    node = server.calls[0]["node"]
    assert {"CMSSW_LIST": "CMSSW_13 CMSSW_14", "GLIDEIN_MaxMemMBs": 900}.items() <= node["attributes"].items()
    assert "NEWEST_RELEASE" not in node["attributes"]
    assert node["expressions"] == {"GLIDECLIENT_Start": 'Owner != "eve"'}
    assert "Ran the collaboration's check.sh" in until(lambda: server.logs)[0]


def test_scripts_add_change_and_delete_and_the_site_comes_last(server, check):
    constants = {"Floor": 1, "Kept": ["a", "b c"], "Ratio": 0.5, "Number": "7", "Old": True}
    first = server.publish(
        ("a", "exec", "add_config_line Floor 2"), role="collaboration", attributes=constants
    )
    found = check(
        'add_config_line floor $(($(gconfig_get Floor) + 1)); add_config_line Model "a  \\\\b*"',
        "del_config_line Old; del_config_line CPU; del_config_line Rack; add_config_line Room 9",
        "add_config_line GLIDEIN_Start true; add_condor_vars_line Big C 'Memory > 4' + N Y -",
        "add_condor_vars_line Absent S - + N Y +; add_condor_vars_line Late I - + Y Y LATE",
        "add_config_line Late 5; add_config_line_safe Late 6",
        first=[first],
        attributes={"Rack": "r1", "Room": 8, "Hall": "A", "odd name": 1},
    )
    assert found.fault == ""
    del constants["Old"]
    assert found.attributes == {**constants, "Floor": 3, "Model": "a  \\b*", "Room": 9, "Late": 5}
    assert found.expressions == {"GLIDEIN_Start": "true", "Big": "Memory > 4"}
    assert (found.withdrawn, found.environment) == (["Rack"], {"LATE": "5"})


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("echo looking; echo no CVMFS >&2; exit 3", "the site's 0.sh exited with code 3: no CVMFS"),
        ("error_gen -error 0.sh WN_Resource 'no\ndisk'; exit 1", "code 1: WN_Resource: no disk"),
        ("kill -SEGV $$", "was ended by signal 11"),
        ("#!/no/such/shell\n", "the program on its `#!` line is missing"),
        (r"printf '\033[2J\377\0'; exit 1", "code 1: ?[2J\ufffd?"),
        ("yes", "was stopped after printing over 16 MB: y"),
        (r"printf '\1\2\377 x\n' >>$1", "after the site's 0.sh, glidein_config has a line that is not"),
        ("yes A 1 | head -c 600000 >>$1", "glidein_config has grown beyond"),
        ("rm $1", "glidein_config is gone"),
        ("add_condor_vars_line X S", "the vars line 'X S' is not"),
        ("add_config_line GLIDEIN_Max_Idle soon", "'soon' is not an integer"),
        ("add_condor_vars_line X S - + Y Y -", "X is required, and has no value"),
        ("add_config_line 'a.*' 1", "'a.*' can't name an attribute"),
        (("t.tgz", "untar", b"text"), "the site's t.tgz is not a tar archive"),
        (("t.tgz", "untar", tar(("../x", b""))), "leads outside"),
        (("t.tgz", "untar", tar(("up", ".."), ("up/x", b""))), "leads outside"),
    ],
)
def test_what_goes_wrong_is_stated(check, tmp_path, file, cause):
    assert cause in check(file).fault
    assert not (tmp_path / "scratch/startup/site/x").exists()


def test_a_script_that_hangs_is_stopped_and_the_next_never_runs(check, tmp_path):
    found = check("sleep 600", f"touch {tmp_path}/ran", script_timeout_seconds=0.1)
    assert found.fault == "the site's 0.sh was stopped after running for 0.1 s"
    assert not (tmp_path / "ran").exists()


def test_a_child_that_holds_the_output_open_delays_nothing_and_is_killed(check, tmp_path):
    assert check(f"sleep 600 & echo $! >{tmp_path}/pid; head -c 9999 /dev/urandom").fault == ""
    (pid,) = written_pids(tmp_path / "pid", 1)
    until(lambda: not is_alive(pid))


def test_no_script_runs_if_a_later_file_is_altered(server, check, tmp_path):
    first = server.publish(("a", "exec", f"touch {tmp_path}/ran"), ("data", "regular", "good"))
    server.store[server.keep(b"good")] = b"evil"
    assert "data can't be fetched from" in (fault := check(first=[first]).fault) and "altered" in fault
    assert not (tmp_path / "ran").exists()


def test_a_pilot_that_fails_says_so_takes_no_job_and_holds_its_slot(server, start):
    server.add(shell("true"))
    pilot = start(manifests=[server.publish(("a", "exec", "echo no CVMFS; false"))], max_idle_seconds=0)
    until(lambda: len(server.calls) > 1)
    node, fault = server.calls[0]["node"], "Validation failed: the site's a exited with code 1: no CVMFS"
    assert (node["attributes"][FAULT_ATTRIBUTE], node["total"]["cores"]) == (fault, 0)
    assert fault in until(lambda: server.logs)[0]
    assert not any("free" in call or "leaving" in call for call in server.calls)
    pilot.terminate()
    assert (pilot.wait(), len(server.waiting)) == (1, 1)
    assert server.calls[-1]["leaving"] == f"{fault} (The pilot received SIGTERM)"


def test_an_expression_that_the_server_refuses_is_a_failed_validation(server, start):
    server.intercept = lambda r: b"((" in r.data and not r.refuse(400, "bad_input", "START doesn't parse")
    pilot = start(
        manifests=[server.publish(("a", "exec", "add_config_line START '(('"))], failure_hold_seconds=0
    )
    assert pilot.wait() == 1
    assert server.calls[-1]["leaving"].endswith("START doesn't parse (The pilot held its slot for 0 s)")


def test_a_signal_ends_a_pilot_whose_script_hangs(server, start, tmp_path):
    pilot = start(manifests=[server.publish(("a", "exec", f"echo $$ >{tmp_path}/pid; sleep 600"))])
    (script,) = written_pids(tmp_path / "pid", 1)
    pilot.send_signal(signal.SIGTERM)
    pilot.wait()
    assert "SIGTERM" in server.calls[-1]["leaving"]
    assert (is_alive(script), os.path.exists(pilot.scratch)) == (False, False)


def test_a_wish_for_isolation_and_a_preempt_need_no_vars_line(check):
    found = check("add_config_line GLIDEIN_Glexec_Use REQUIRED; add_config_line GLIDEIN_Preempt 'CPU < 1'")
    assert found.attributes["GLIDEIN_Glexec_Use"] == "REQUIRED"
    assert found.expressions == {"GLIDEIN_Preempt": "CPU < 1"}
