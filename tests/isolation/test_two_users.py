"""After the README's quick start and a token each for two users, nothing crosses between them."""

import contextlib
import itertools
import json
import os
import shlex

import pytest

from dirac_wms.client import live
from dirac_wms.pilot.host import procfs
from dirac_wms.pilot.isolation import methods
from tests.isolation.quick_start import quick_start
from tests.support.accounts import PILOT, mapped_accounts
from tests.support.batch import PYTHON, REAL, real_system
from tests.support.cluster import until
from tests.support.needs import missing

pytestmark = [*REAL, pytest.mark.e2e]

METHODS = ("auto", "namespaces", "bubblewrap", "landlock", "sudo")
# It says where its files are, and ends when its credential has been renewed.
ANAS = """#!/bin/sh
trap 'echo signalled >> result.txt' WINCH
cat input.txt > result.txt
dirac-wms-job status "$PWD $BEARER_TOKEN_FILE"
until grep -q renewed "$BEARER_TOKEN_FILE"; do sleep 0.1; done
"""
# It prints each attempt that succeeds, and changes nothing.
PROBE = """#!/bin/sh
while read -r what target; do
  case $what in
    read) cat "$target" ;;
    write) (: >> "$target") ;;
    signal) kill -s WINCH "$target" ;;
  esac >/dev/null 2>&1 && echo "$what $target"
done < targets.txt
echo finished
"""
_numbers = itertools.count()


@pytest.fixture(scope="module", params=["local", "slurm"])
def place(request):
    """Its `ce` is the words that choose the CE."""
    with contextlib.ExitStack() as stack:
        slurm = stack.enter_context(real_system("slurm")) if request.param == "slurm" else None
        user = slurm.user if slurm else PILOT
        accounts = stack.enter_context(mapped_accounts(user))
        made = stack.enter_context(quick_start(user, slurm.environment if slurm else ()))
        made.slurm, made.accounts = slurm, accounts
        made.ce = ["--ce", "slurm", "--set", "ces.0.poll_seconds=0.5"] if slurm else ["--slots", 4]
        made.write(made.home / "notes", "the account's own", 0o600)
        made.write(made.home / ".profile", "")
        yield made


@contextlib.contextmanager
def agent(place, *settings):
    """Yields its process, which has the name of its `site`."""
    site = f"site{next(_numbers)}"
    options = [word for setting in settings for word in ("--set", f"ces.0.{setting}")]
    try:
        with place.running("agent", "--site", site, *place.ce, *options) as process:
            process.site = site
            yield process
    finally:
        if place.slurm:
            place.slurm.run("scancel", "--user", place.slurm.user)
            until(lambda: not place.slurm.run("squeue", "-h"), "the pilots to leave")


def submit(client, folder, site, script, attributes="", **inputs):
    """Its files are in a folder of the test's, which the account can't read."""
    for name, text in {"job.sh": script, **{f"{name}.txt": text for name, text in inputs.items()}}.items():
        (folder / name).write_text(text)
    (folder / "job.sh").chmod(0o755)
    names = ", ".join(f'"{name}.txt"' for name in inputs)
    jdl = f'Executable = "job.sh"; Site = "{site}"; InputSandbox = {{{names}}}; {attributes}'
    (folder / "job.jdl").write_text(jdl)
    return client.submit(folder / "job.jdl")["JobID"]


def result(client, job, folder, name="std.out"):
    (record,) = client.wait(job, timeout_seconds=90)
    assert (record["Status"], record["Attempts"]) == ("Outputready", 1), record["MinorStatus"]
    client.output(job, folder)
    return (folder / str(job) / name).read_text()


def processes_in(folder):
    found = []
    for process in procfs.all_processes():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/cwd") == folder:
                found.append(process.pid)
    return found


def pilots_of(place):
    """With their guardians, which have the same command line."""
    lines = {process.pid: procfs.arguments(process.pid)[-3:] for process in procfs.all_processes()}
    return [pid for pid, words in lines.items() if any(w.startswith(f"{place.home}/") for w in words)]


def check_nothing_crosses(place, tmp_path, *settings, has_control=True):
    live.delegate(place.ana, "anas-credential")
    with agent(place, *settings) as process:
        asks = 'DelegatedCredential = true; OutputSandbox = "result.txt";'
        anas = submit(place.ana, tmp_path, process.site, ANAS, asks, input="anas-input\n")

        def whereabouts():
            (record,) = place.ana.status(anas)
            assert record["Status"] != "Failed", record["MinorStatus"]
            return record["ApplicationStatus"]

        folder, credential = until(whereabouts, "ana's job to run").split()
        state = place.project / "state"
        secrets = [
            *(state / name for name in ("operator.token", "operator.login", "credential.key", "jobs.db")),
            *(place.home / name for name in (".config/dirac-wms/login", "notes")),
            *place.home.glob(f".local/state/dirac-wms/agent-{process.site}/*/*/pilot.json"),
            *(f"{folder}/input.txt", f"{folder}/result.txt", credential),
        ]
        changeable = [*secrets, place.home / ".profile", place.package / "__init__.py", place.project / "new"]
        pilots, payloads = pilots_of(place), processes_in(folder)
        assert pilots and payloads and len(secrets) >= 10
        pids = [place.server.pid, process.pid, *pilots]
        harmless = [
            *(f"read {path}" for path in secrets),
            *(f"read /proc/{pid}/environ" for pid in pids),
            *(f"write {path}" for path in changeable),
            *(f"signal {pid}" for pid in pids),
        ]
        allowed = f"read {PYTHON}"
        targets = [*harmless, *(f"signal {pid}" for pid in payloads), allowed]
        bobs = submit(place.bob, tmp_path, process.site, PROBE, targets="\n".join([*targets, ""]))
        assert result(place.bob, bobs, tmp_path).splitlines() == [allowed, "finished"]
        if has_control:
            # The same probe finds everything in a job of the person who started the agent.
            reachable = [target for target in harmless if "/proc/" not in target]
            own = submit(place.operator, tmp_path, process.site, PROBE, targets="\n".join([*reachable, ""]))
            assert result(place.operator, own, tmp_path).splitlines() == [*reachable, "finished"]
        live.delegate(place.ana, "renewed")
        assert result(place.ana, anas, tmp_path, "result.txt") == "anas-input\n"
        return {pilot["Isolation"] for pilot in place.operator.pilots(site=process.site)} - {""}


@pytest.mark.parametrize("method", METHODS)
def test_nothing_crosses(place, tmp_path, method):
    used, fault = ("sudo", "") if method == "sudo" else methods.choose(method)
    if fault:
        missing(f"The method {method}", fault)
    settings = [] if method == "auto" else [f"isolation.method={method}"]
    if method == "sudo":
        settings = [
            f"isolation={json.dumps({'method': method, 'account_map': str(place.accounts.map_file)})}"
        ]
    assert check_nothing_crosses(place, tmp_path, *settings, has_control=method != "sudo") == {used}


@pytest.mark.parametrize("place", ["slurm"], indirect=True)
def test_nothing_crosses_in_direct_mode(place, tmp_path):
    check_nothing_crosses(place, tmp_path, "mode=direct")


def test_with_no_method_only_the_trusted_owners_jobs_run(place, tmp_path):
    with agent(place, "isolation.method=none") as process:
        script = f"#!/bin/sh\ncat {shlex.quote(str(place.home))}/notes\n"
        bobs, own = (submit(client, tmp_path, process.site, script) for client in (place.bob, place.operator))
        assert result(place.operator, own, tmp_path) == "the account's own"
        (record,) = place.bob.status(bobs)
        assert (record["Status"], record["Attempts"]) == ("Waiting", 0)
        why = " ".join(place.run("why", bobs).split())
        assert "bob is not in the CE's isolation.trusted_owners" in why and "isolation.method is none" in why
        assert len(place.operator.pilots(site=process.site)) == 1
