"""The shell script that runs a job's Prologue, Executable, Epilogue and ValidationCommand as one payload.

So its limits, its account, its sandbox and its container hold for all four.
"""

from __future__ import annotations

import re
import shlex

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.messages import Assignment, Step

VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
# In the payload's TMPDIR. It names the step that failed, or that is missing.
_FAILED = ".dirac-wms-step"
_MISSING = "missing "


def shell_line(program: Assignment | Step, workspace: Workspace) -> str:
    """It finds its program only when it runs, since an earlier step or a wrapper may provide that."""
    name = program["executable"]
    local = shlex.quote(workspace.path(name))
    if program.get("shipped"):
        word = local
    elif VARIABLE.search(name):
        parts = VARIABLE.sub(lambda found: f"\0{found[1] or found[2]}\0", name).split("\0")
        word = "".join(
            f'"${{{part}:?}}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts)
        )
    else:
        word = f'"$(if [ -f {local} ]; then printf %s {local}; else printf %s {shlex.quote(name)}; fi)"'
    return f"{word} {program.get('shell_arguments') or shlex.join(program.get('arguments', ()))}"


def script(job: Assignment, workspace: Workspace) -> str:
    """As in gLite, the Epilogue follows a failed Executable too. The first failure is the job's."""
    steps = {step["name"]: step for step in job.get("steps", ())}
    note = shlex.quote(f"{workspace.temporary}/{_FAILED}")
    lines = [
        # Signals go to every process. If this one ended first, the others would lose their grace period.
        "dirac_wms_code=0 dirac_wms_stopped=",
        "trap dirac_wms_stopped=143 TERM; trap dirac_wms_stopped=130 INT; trap dirac_wms_stopped=129 HUP",
        "trap : USR1",
        "dirac_wms_ended() {",
        f'  if [ "$1" != 0 ] && [ "$dirac_wms_code" = 0 ]; then dirac_wms_code=$1; echo "$2" >|{note}; fi',
        '  [ -z "$dirac_wms_stopped" ] || exit $((dirac_wms_code ? dirac_wms_code : dirac_wms_stopped))',
        "}",
    ]
    leave_if_failed = '[ "$dirac_wms_code" = 0 ] || exit "$dirac_wms_code"'

    def run(name: str) -> list[str]:
        # Standard input and output are the Executable's alone, since they may be data.
        line = f"{_subshell(steps[name], workspace)} </dev/null >&2"
        before = [] if name == "Prologue" else [workspace.await_logs()]
        return [*before, line, f"dirac_wms_ended $? {name}"]

    if "Prologue" in steps:
        lines += [*run("Prologue"), leave_if_failed]
    for name, step in steps.items():
        # Better to know now than after the computing.
        if (
            name != "Prologue"
            and step["executable"].startswith("/")
            and not VARIABLE.search(step["executable"])
        ):
            lines.append(
                f"[ -f {shlex.quote(step['executable'])} ] || dirac_wms_ended 127 '{_MISSING}{name}'"
            )
    lines += [leave_if_failed, *_executable(job, workspace)]
    if "Epilogue" in steps:
        lines += run("Epilogue")
    if "ValidationCommand" in steps:
        lines += [leave_if_failed, *_with_alien_logs(run("ValidationCommand"), workspace)]
    return "\n".join([*lines, 'exit "$dirac_wms_code"', ""])


def _executable(job: Assignment, workspace: Workspace) -> list[str]:
    """A checkpoint isn't the end of the job, so no step follows it."""
    line = _subshell(job, workspace)
    if not (checkpoint := job.get("checkpoint")):
        return [line, "dirac_wms_ended $? ''"]
    code = checkpoint["exit_code"]
    if "is_one_round" in checkpoint:
        return [line, "dirac_wms_ended $? ''", f'[ "$dirac_wms_code" != {code} ] || exit {code}']
    stdin = shlex.quote(workspace.path(job["stdin"]) if job.get("stdin") else "/dev/null")
    again = f'[ "$1" = {code} ] && [ -z "$dirac_wms_stopped" ]'
    return [f"while {line} <{stdin}; set -- $?; {again}; do :; done", "dirac_wms_ended $1 ''"]


def _subshell(program: Assignment | Step, workspace: Workspace) -> str:
    """It too waits for its program after a signal, and goes on only if that has caught the warning."""
    traps = "trap exit TERM INT HUP; trap 'set -- $?; [ $1 = 0 ] || exit $1' USR1"
    return f"({traps}; eval {shlex.quote(shell_line(program, workspace))})"


def _with_alien_logs(lines: list[str], workspace: Workspace) -> list[str]:
    """AliEn's validation scripts search the logs under the names `stdout` and `stderr`."""
    logs = workspace.log_names
    for kind, name in {"stdout": logs["stdout"], "stderr": logs.get("stderr", logs["stdout"])}.items():
        link, log = shlex.quote(workspace.path(kind)), shlex.quote(name)
        made = f"dirac_wms_{kind}"
        lines = [f"{made}=; [ -e {link} ] || {{ ln -s -- {log} {link} && {made}=1; }} 2>/dev/null", *lines]
        lines.append(f'[ -z "${made}" ] || rm -f {link}')
    return lines


def failure(job: Assignment, workspace: Workspace, code: int) -> Verdict | None:
    """Which step failed, unless it was the Executable."""
    said = workspace.read_note(_FAILED)
    for step in job["steps"]:
        if said == _MISSING + step["name"]:
            return Verdict("failed", f"No such {step['name']}: {step['executable']}")
        if said == step["name"]:
            return Verdict("failed", f"The {said} {step['executable']} exited with code {code}")
    return None
