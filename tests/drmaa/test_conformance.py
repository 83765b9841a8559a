"""One suite, on this module with and without a shared file system, and on PyPI's with a real Grid Engine."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.drmaa import conformance
from tests.drmaa.conftest import start_site
from tests.support.batch import PYTHON, REAL, real_system
from tests.support.cluster import Cluster, until
from tests.support.needs import ROOT

GRID_ENGINE, TRANSFER = "Grid Engine", "By transfer"
# What is seen instead of what the case expects. In place there is no difference.
DIFFERENCES = {
    GRID_ENGINE: {
        "bad_contact": "InvalidArgument",
        "bad_format": ["DeniedByDrm", "InvalidArgument"],
        "unset_attributes": ["InvalidAttributeValue"] * 3,
        "no_output_path": ["true.e", "true.o"],
        "index_in_the_working_directory": [None, None],
        "control_of_an_ended_job": ["InvalidJob", "InvalidJob"],
        "terminate_a_running_job": "failed aborted",
        "terminate_a_queued_job": "Exception",
        "reconnecting_after_the_end": "InvalidJob",
        "time_limits": "InvalidArgument",
        "deadline": "InvalidArgument",
        "transfer_files": "InvalidArgument",
    },
    TRANSFER: {
        "works_in_the_working_directory": [False, None],
        "missing_working_directory": "done exit 0",
    },
}
# Debian's libdrmaa can be loaded only with spare thread-local storage.
SPARE_TLS = {"GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=16384"}


def python(environment, *words):
    done = subprocess.run([sys.executable, "-P", *words], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check(module, environment, folder, differences, *names):
    observed = python(environment, conformance.__file__, module, folder, *names)
    expected = {name: conformance.CASES[name][1] for name in names or conformance.CASES}
    assert observed == expected | differences


def on_the_real_thing(test):
    for mark in REAL:
        test = mark(test)
    return test


@pytest.fixture(scope="module")
def grid_engine():
    with real_system("gridengine") as system:
        yield system


@pytest.mark.e2e
@pytest.mark.parametrize("shared", [True, False], ids=["in place", "by transfer"])
def test_this_module_conforms(tmp_path, shared):
    with Cluster(tmp_path) as cluster:
        start_site(cluster, *(() if shared else ("--set", "ces.0.shared_file_systems=[]")))
        check("dirac_wms.drmaa", cluster.env, cluster.work, {} if shared else DIFFERENCES[TRANSFER])


@on_the_real_thing
def test_grid_engine_conforms(grid_engine, tmp_path):
    check("drmaa", os.environ | grid_engine.environment | SPARE_TLS, tmp_path, DIFFERENCES[GRID_ENGINE])


@on_the_real_thing
def test_direct_mode_works_in_place(grid_engine, tmp_path):
    names = "works_in_the_working_directory", "bulk_jobs", "exit_status_and_signal", "time_limits"
    spool = str(grid_engine.folder / "spool-direct")
    with Cluster(tmp_path) as cluster:
        ce = {"type": "sge", "mode": "direct", "spool": spool, "python": PYTHON, "poll_seconds": 1}
        ce |= {"environment": grid_engine.environment, "total_cpus": 100, "submissions_per_minute": 6000}
        ce["shared_file_systems"] = [{"name": "lab", "paths": [str(cluster.work)]}]
        cluster.start_server()
        config = cluster.write("agent.yaml", json.dumps({"site": "here", "ces": [ce]}))
        cluster.spawn("agent", "--config", config, "--state", tmp_path / "agent")
        until(cluster.client.sites, "the agent to register")
        check("dirac_wms.drmaa", cluster.env, cluster.work, {}, *names)


SURFACE = """
import importlib, inspect, json, sys

def described(value):
    if not inspect.isclass(value):
        return str(inspect.signature(value).replace(return_annotation=inspect.Signature.empty, parameters=[
            each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()
        ])) if inspect.isfunction(value) else repr(value)
    if issubclass(value, Exception):
        return [base.__name__ for base in value.__mro__]
    members = {name: inspect.getattr_static(value, name) for name in dir(value)}
    return {
        name: described(getattr(value, name)) if isinstance(member, (str, bytes, int, staticmethod))
        or inspect.isfunction(member) else getattr(member, "name", b"").decode()
        for name, member in members.items()
        if not name.startswith("_") or name in ("__init__", "__enter__", "__exit__")
    } | {"fields": getattr(value, "_fields", None)}

top = importlib.import_module(sys.argv[1])
found = {name: described(getattr(top, name)) for name in [*top.__all__, "VERSION", "__version__"]}
for part in ("const", "errors"):
    found |= {
        f"{part}.{name}": described(value) for name, value in vars(getattr(top, part)).items()
        if name[0].isupper() and name != "ERROR_STRING_BUFFER" or name.endswith(("state", "string", "action"))
    }
found["session"] = [hasattr(top.session, name) for name in ("Session", "JobTemplate", "JobInfo")]
found["Version"] = [top.helpers.Version._fields, str(top.Session.version), top.version.VERSION]
found["codes"] = [[top.job_state(n) for n in (0, 16, 17, 18, 19, 32, 33, 34, 35, 48, 64)],
    [top.control_action_to_string(n) for n in range(5)], [top.submission_state(n) for n in range(2)]]
found["Session"]["drmaaImplementation"] = type(top.Session.drmaaImplementation).__name__
print(json.dumps(found))
"""


@on_the_real_thing
def test_the_two_modules_have_one_surface(grid_engine):
    environment = os.environ | grid_engine.environment | SPARE_TLS
    ours, theirs = (python(environment, "-c", SURFACE, name) for name in ("dirac_wms.drmaa", "drmaa"))
    assert ours.pop("DrmaaException") == theirs["errors.DrmaaException"]
    assert len(theirs) > 100 and ours == theirs


def test_the_manual_lists_just_these_differences():
    manual = (ROOT / "docs/users/drmaa.md").read_text()
    for side, differences in DIFFERENCES.items():
        table = re.search(rf"\| Case \| In place \| {side} \|\n.*?\n\n", manual, re.DOTALL)[0]
        cells = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
        assert sorted(re.findall(r"\w+", " ".join(cells))) == sorted(differences)
        assert all(seen != conformance.CASES[name][1] for name, seen in differences.items())
