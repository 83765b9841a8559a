"""Turns an assignment into a command line and an environment."""

from __future__ import annotations

import base64
import functools
import os
import pwd
import shlex
import shutil
import stat
import zlib
from collections.abc import Mapping

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host import gpus as devices
from dirac_wms.pilot.host.procfs import MARKER
from dirac_wms.pilot.host.spawn import DEFAULT_PATH, MALFORMED
from dirac_wms.pilot.host.spawn import SHELL as SHELL
from dirac_wms.pilot.host.spawn import Command as Command
from dirac_wms.pilot.host.spawn import as_script as as_script
from dirac_wms.pilot.payload import steps
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.messages import Assignment, Step

INPUT_LIST = "DIRAC_WMS_INPUT_LIST"
# The environment before the site's set-up script ran, as /proc gives it, gzipped and in base64.
BEFORE_SETUP = "DIRAC_WMS_BEFORE_SETUP"

_GZIP = 31
_SHELLS_OWN = {BEFORE_SETUP, "PWD", "OLDPWD", "SHLVL", "_"}
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
_INHERITED = {"PATH", "HOME", "LANG", "LANGUAGE", *_PROXIES, *map(str.upper, _PROXIES)}
# Without these, a library starts a thread for each core of the node.
_THREADS = (
    *("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "JULIA_NUM_THREADS", "RAYON_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "ROOT_MAX_THREADS", "GOMAXPROCS", "PYTHON_CPU_COUNT"),
)
# Their libraries follow OMP_NUM_THREADS, which a script may set itself, only while these are absent.
_ABOVE_OPENMP = frozenset(
    f"{library}_NUM_THREADS" for library in ("OPENBLAS", "GOTO", "MKL", "BLIS", "NUMEXPR")
)
_BOM = b"\xef\xbb\xbf"
# Linux takes at most 128 kB in one argument, and a character may have four bytes.
_LONGEST_LINE_CHARACTERS = 32_000
_LARGEST_SCRIPT_BYTES = 4 * 1024 * 1024


def base_environment(own: Mapping[str, str], site: str) -> dict[str, str]:
    """The little that every payload gets from the pilot's environment."""
    kept = {name: value for name, value in own.items() if name in _INHERITED or name.startswith("LC_")}
    return {"PATH": DEFAULT_PATH, **kept, **_from_setup(own), "DIRAC_WMS_SITE": site}


def _from_setup(own: Mapping[str, str]) -> dict[str, str]:
    if not own.get(BEFORE_SETUP):
        return {}
    before = set(os.fsdecode(zlib.decompress(base64.b64decode(own[BEFORE_SETUP]), _GZIP)).split("\0"))
    return {
        name: value
        for name, value in own.items()
        if f"{name}={value}" not in before and name not in _SHELLS_OWN
    }


def build(
    job: Assignment, workspace: Workspace, base: Mapping[str, str], gpus: list[str], look_up: bool = True
) -> Command:
    """The JDL's Environment overrides what is inherited, but not what says which job and GPUs these are.

    Without `look_up`, a program from outside the job's folder is left for the payload's own shell to find.
    """
    job_id, attempt = job.get("stands_for") or (job["job"], job["attempt"])
    account = account_name(os.geteuid() if workspace.uid is None else workspace.uid)
    environment = {
        **{name: value for name, value in base.items() if name not in _ABOVE_OPENMP},
        "TMPDIR": workspace.short_temporary,
        "USER": account,
        "LOGNAME": account,
        # What DIRAC's jobs read.
        "JOBID": str(job_id),
        "DIRACJOBID": str(job_id),
        "DIRACSITE": base["DIRAC_WMS_SITE"],
        "DIRAC_PROCESSORS": str(job["cores"]),
        "DIRAC_WHOLENODE": "False",
        # A job on several nodes has a process for each of its cores.
        **dict.fromkeys(_THREADS, "1" if job.get("node_groups") else str(job["cores"])),
        **job.get("environment", {}),
        **devices.own().variables(gpus),
        "DIRAC_WMS_JOB_ID": str(job_id),
        "DIRAC_WMS_ATTEMPT": str(attempt),
        "DIRAC_WMS_SITE": base["DIRAC_WMS_SITE"],
        "DIRAC_WMS_CORES": str(job["cores"]),
        MARKER: workspace.folder,
    }
    if "steps" in job or ("checkpoint" in job and "is_one_round" not in job["checkpoint"]):
        return _by_script(steps.script(job, workspace), workspace, environment)
    name = job["executable"]
    if "$" in name and steps.VARIABLE.search(name) and not os.path.isfile(workspace.path(name)):
        if not look_up:
            return _by_shell(steps.shell_line(job, workspace), workspace, environment)
        name = _expanded(name, environment)
    program = _find(
        name, job.get("shipped", False), workspace.folder, environment["PATH"] if look_up else None
    )
    if job.get("shell_arguments"):
        return _by_shell(f"{shlex.quote(program)} {job['shell_arguments']}", workspace, environment)
    return Command(program, [program, *job.get("arguments", ())], environment)


@functools.cache
def account_name(uid: int) -> str:
    """Its number, on a node that has no name for it."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _by_shell(line: str, workspace: Workspace, environment: dict[str, str]) -> Command:
    if len(line) > _LONGEST_LINE_CHARACTERS:
        return _by_script(line, workspace, environment)
    return Command(SHELL, ["sh", "-c", line], environment)


def _by_script(text: str, workspace: Workspace, environment: dict[str, str]) -> Command:
    if "\0" in text:
        raise Verdict("failed", MALFORMED)
    with open(path := f"{workspace.post()}/command", "wb") as file:
        file.write(os.fsencode(text))
        os.fchmod(file.fileno(), 0o644)
    return Command(SHELL, ["sh", path], environment)


def _expanded(name: str, environment: Mapping[str, str]) -> str:
    for plain, braced in steps.VARIABLE.findall(name):
        if not environment.get(plain or braced):
            raise Verdict("failed", f"No such executable: {name}, since {plain or braced} isn't set")
    return steps.VARIABLE.sub(lambda found: environment[found[1] or found[2]], name)


def make_runnable(program: Assignment | Step, workspace: Workspace) -> None:
    """If this program came with the inputs, mends what Windows or a missing `chmod` did to it."""
    name = program["executable"]
    if not workspace.holds(name):
        return
    # A tar file may have brought links.
    path = os.path.realpath(workspace.path(name))
    if not (path.startswith(f"{os.path.realpath(workspace.folder)}/") and os.path.isfile(path)):
        return
    os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) | 0o700)
    with open(path, "r+b") as file:
        first = file.readline(4096)
        if b"\0" in first or not (first.endswith(b"\r\n") or first.startswith(_BOM)):
            return
        rest = file.read(_LARGEST_SCRIPT_BYTES)
        mended = first.removeprefix(_BOM).replace(b"\r\n", b"\n")
        is_text = b"\0" not in rest and len(rest) < _LARGEST_SCRIPT_BYTES
        file.seek(0)
        if is_text:
            file.write(mended + rest.replace(b"\r\n", b"\n"))
            file.truncate()
        else:
            # Data follows, and must keep its bytes and its place. Blanks end a `#!` line harmlessly.
            file.write(mended.rstrip(b"\n").ljust(len(first) - 1) + first[-1:].replace(b"\r", b" "))


def _find(name: str, shipped: bool, folder: str, search_path: str | None) -> str:
    local = os.path.join(folder, name)
    if os.path.isfile(local):
        return local
    if search_path is None and not shipped:
        return name
    if search_path is None or "/" in name or shipped:
        raise Verdict("failed", f"No such executable: {name}")
    folders = (os.path.join(folder, entry) for entry in search_path.split(os.pathsep))
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise Verdict("failed", f"No such executable: {name} is not in the sandbox or on the worker's PATH")
    return found
