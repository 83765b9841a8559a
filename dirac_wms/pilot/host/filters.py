"""Lets a payload's filters finish.

A shell doesn't wait for the `tee` of `exec > >(tee log)` or the `gzip` of `prog > >(gzip >out.gz)`. Killing
them with its other leftovers would cut a log or an output short.

A filter's standard input is a pipe, or is closed because it has read to the end. One that has only just
been forked still has its pipe under a higher number, and hasn't come to rest.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from dirac_wms.pilot.host import procfs

GRACE_SECONDS = 5

# Runs `$0 $1` where all processes go when this one does, and says nothing of its own. It waits only in
# such a namespace, where every process that it sees is the payload's.
NAMESPACE_INIT = f"""trap : TERM INT HUP USR1; exec 3>&2 2>/dev/null; (exec "$0" "$1" 2>&3 3>&-); code=$?
is_filter() {{
  case $known in *"$1 "*) return ;; esac
  case $state in R | D) for input in $1/fd/[3-9]*; do [ -p $input ] && return; done ;; esac
  [ -p $1/fd/0 ] || {{ [ -r $1/fd ] && [ ! -e $1/fd/0 ]; }}
}}
known= tries={20 * GRACE_SECONDS}
while [ $PPID -le 1 ] && [ $tries -gt 0 ]; do
  found= tries=$((tries - 1))
  for process in /proc/[0-9]*; do
    case $process in /proc/1 | /proc/$$) continue ;; esac
    read -r _ _ state _ <$process/stat && [ "$state" != Z ] && is_filter $process && found="$found$process "
  done
  known=$found
  [ "$found" ] && sleep 0.05 || break
done
exit $code"""


class Filters:
    """Those of one payload. What has once been seen to be a filter stays one."""

    def __init__(self) -> None:
        self._known: set[int] = set()

    def among(self, pids: Iterable[int]) -> set[int]:
        self._known = {pid for pid in pids if pid in self._known or _is_filter(pid)}
        return self._known


def _is_filter(pid: int) -> bool:
    state = procfs.read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1]
    try:
        numbers = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    higher = [number for number in numbers if int(number) > 2] if state in (b"R", b"D") else []
    if any(procfs.open_path(pid, f"fd/{number}").startswith("pipe:") for number in higher):
        return True
    # Standard input comes last, since the pipe may be moved there meanwhile.
    source = procfs.open_path(pid, "fd/0")
    return source.startswith("pipe:") or (not source and state != b"Z")
