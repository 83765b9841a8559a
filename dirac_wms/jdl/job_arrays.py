"""Finds a batch system's job array in a script, which would otherwise run once and with no task id."""

import posixpath
import re
from collections.abc import Callable

from dirac_wms.jdl.description import Description

HEAD_BYTES = 64 * 1024
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh")
_TASKS = r"""["']?(?P<tasks>[0-9][0-9,:%-]{0,2000})"""
# Each directive, with the variable that has the task's id.
_DIRECTIVES = tuple(
    (re.compile(pattern), variable)
    for pattern, variable in (
        (rf"#SBATCH\b[^#]*?\s(?:--array[=\s]|-a)\s*{_TASKS}", "SLURM_ARRAY_TASK_ID"),
        (rf"#PBS\b[^#]*?\s-J\s*{_TASKS}", "PBS_ARRAY_INDEX"),
        (rf"#PBS\b[^#]*?\s-t\s*{_TASKS}", "PBS_ARRAYID"),
        (rf"#\$[^#]*?\s-t\s+{_TASKS}", "SGE_TASK_ID"),
        (rf"#BSUB\b[^#]*?\s-J\s*[^\s\[]{{0,255}}\[{_TASKS}", "LSB_JOBINDEX"),
    )
)
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")
_MOST_LISTED = 1000


def refusal(description: Description, head_of: Callable[[str], bytes]) -> str:
    """Why the one job of this JDL can't run its script, if it can't.

    `head_of` gives up to HEAD_BYTES of the shipped file that has a name in the job's folder, or nothing.
    """
    if description.kind != "job" or description.needs_args:
        return ""
    payload = description.payload(0, 0)
    script = posixpath.basename(payload.executable)
    if script in _SHELLS:
        words = payload.arguments or payload.shell_arguments.split(maxsplit=1)
        script = posixpath.basename(next((word for word in words if not word.startswith("-")), ""))
    for line in map(str.strip, head_of(script).decode(errors="replace").splitlines()):
        if line and not line.startswith("#"):
            break
        for pattern, variable in _DIRECTIVES:
            if (found := pattern.match(line)) and variable not in dict(payload.environment):
                return (
                    f"{script} asks for a job array with `{line[:100]}`, but this JDL makes one job. "
                    f'Add {_parameters(found["tasks"])} Environment = {{"{variable}=%s"}};'
                )
    return ""


def _parameters(tasks: str) -> str:
    listed, _, limit = tasks.partition("%")
    ranges = [
        range(int(first), int(last or first) + 1, int(step or 1))
        for first, last, step in _RANGE.findall(listed)
    ]
    most = f" MaxRunning = {limit};" if limit.isdigit() else ""
    if len(ranges) == 1:
        only = ranges[0]
        return f"Parameters = {len(only)}; ParameterStart = {only.start}; ParameterStep = {only.step};{most}"
    if sum(map(len, ranges)) > _MOST_LISTED:
        return f"Parameters with a list of the tasks' ids;{most}"
    return f"Parameters = {{{', '.join(str(task) for each in ranges for task in each)}}};{most}"
