"""Lets a payload's filters finish.

A shell doesn't wait for the `tee` of `exec > >(tee log)` or the `gzip` of `prog > >(gzip >out.gz)`. Killing
them with its other leftovers would cut a log or an output short.

A filter's standard input is a pipe, or is closed because it has read to the end. One that has only just
been forked still has its pipe under a higher number, and hasn't come to rest.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from dirac_wms.pilot.host import procfs

# Filters may rest for so long in all, and work for so long. Some leftovers only look like one, and never end.
REST_SECONDS, WORK_SECONDS = 5, 600
LOOK_SECONDS = 0.05

# Runs `$0 $1` where all processes go when this one does, and says nothing of its own. It waits only in
# such a namespace, where every process that it sees is the payload's.
NAMESPACE_INIT = f"""trap : TERM INT HUP USR1; exec 3>&2 2>/dev/null; (exec "$0" "$1" 2>&3 3>&-); code=$?
is_filter() {{
  case $known in *"$1 "*) return ;; esac
  case $state in R | D) for input in $1/fd/[3-9]*; do [ -p $input ] && return; done ;; esac
  [ -p $1/fd/0 ] || {{ [ -r $1/fd ] && [ ! -e $1/fd/0 ]; }}
}}
known= rests={round(REST_SECONDS / LOOK_SECONDS)} tries={round(WORK_SECONDS / LOOK_SECONDS)}
while [ $PPID -le 1 ] && [ $rests -gt 0 ] && [ $tries -gt 0 ]; do
  found= rest=1 tries=$((tries - 1))
  for process in /proc/[0-9]*; do
    case $process in /proc/1 | /proc/$$) continue ;; esac
    read -r _ _ state _ <$process/stat && [ "$state" != Z ] && is_filter $process && found="$found$process "
  done
  for process in $found; do
    for thread in $process/task/*; do
      read -r _ _ state _ <$thread/stat && case $state in R | D) rest=0 ;; esac
    done
  done
  known=$found rests=$((rests - rest))
  [ "$found" ] && sleep {LOOK_SECONDS} || break
done
exit $code"""


class Filters:
    """Those of one payload. What has once been seen to be a filter stays one."""

    def __init__(self) -> None:
        self._known: set[int] = set()
        self._began = self._looked_at = self._rested_seconds = 0.0

    def among(self, pids: Iterable[int]) -> set[int]:
        """Those that may go on for now. Once the payload has ended, ask at least every LOOK_SECONDS."""
        self._known = {pid for pid in pids if pid in self._known or _is_filter(pid)}
        now = time.monotonic()
        if not self._began:
            self._began = now
        elif not any(map(_is_working, self._known)):
            self._rested_seconds += now - self._looked_at
        self._looked_at = now
        is_over = self._rested_seconds >= REST_SECONDS or now >= self._began + WORK_SECONDS
        return set() if is_over else self._known


def _state(folder: str) -> bytes:
    return procfs.read(f"{folder}/stat").rpartition(b") ")[2][:1]


def _is_working(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    return any(_state(f"/proc/{pid}/task/{thread}") in (b"R", b"D") for thread in threads)


def _is_filter(pid: int) -> bool:
    state = _state(f"/proc/{pid}")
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
