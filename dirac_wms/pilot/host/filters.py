"""Lets a payload's filters finish, and fails the payload if one can't.

A shell doesn't wait for the `tee` of `exec > >(tee log)` or the `gzip` of `prog > >(gzip >out.gz)`. Killing
them with its other leftovers would cut a log or an output short.

A filter's standard input is a pipe, or is closed because it has read to the end. One that has only just
been forked still has its pipe under a higher number, and hasn't come to rest. A daemon may look the same,
but it rests with nothing in hand: no unread input, no file open for writing, and no child to wait for.
"""

from __future__ import annotations

import contextlib
import os
import select
import stat
import time
from collections.abc import Iterable, Iterator

from dirac_wms.pilot.host import cut_short, procfs, safe_fs

# Those with nothing in hand may rest for so long. The others must end within the second time.
REST_SECONDS, WORK_SECONDS = 5, 600
LOOK_SECONDS = 0.05
# A helper that can say no more names the filter in this file of the TMPDIR, and has this code for 0.
UNFINISHED_CODE, NOTE = 125, ".dirac-wms-filter"

# Runs `$1 $2` where all processes go when this one does, and says nothing of its own. It waits only in
# such a namespace, where every process that it sees is the payload's. `$0` is the note's path.
NAMESPACE_INIT = f"""trap : TERM INT HUP USR1; exec 3>&2 2>/dev/null; (exec "$1" "$2" 2>&3 3>&-); code=$?
look() {{ read -r state <$1/stat && state=${{state##*) }} && state=${{state%% *}} && [ $state != Z ]; }}
is_piped() {{
  case $piped in *"$1 "*) return ;; esac
  [ -p $1/fd/0 ] && piped="$piped$1 "
}}
is_filter() {{
  is_piped $1 && return
  for input in $1/fd/[3-9]*; do
    [ -p $input ] && [ ! $input -ef /proc/$$/fd/1 ] && [ ! $input -ef /proc/$$/fd/3 ] || continue
    case $(readlink $input) in
      /*) case $(ls -ld $input) in lr-*) piped="$piped$1 "; return ;; esac ;;
      *) case $state in R | D) [ $tries -gt $young ] && return ;; esac ;;
    esac
  done
  [ -r $1/fd ] && [ ! -e $1/fd/0 ]
}}
has_work() {{
  is_piped $1 || return
  read -r child <$1/task/${{1#/proc/}}/children; [ "$child" ] && return
  for output in $1/fd/*; do
    [ -f $output ] && case $(ls -ld $output) in *" (deleted)" | lr-*) ;; *) return ;; esac
  done
  return 1
}}
{cut_short.SHELL_FUNCTION}
leave() {{
  for process in $others; do list_written $process; done >>"${{0%/*}}/{cut_short.NOTE}"
  exit $code
}}
piped= rests=0 tries={round(WORK_SECONDS / LOOK_SECONDS)}
young=$((tries - {round(REST_SECONDS / LOOK_SECONDS)}))
while [ $PPID -le 1 ]; do
  found= others= busy= tries=$((tries - 1))
  for process in /proc/[0-9]*; do
    case $process in /proc/1 | /proc/$$) continue ;; esac
    look $process || continue
    if is_filter $process; then found="$found$process "; else others="$others$process "; fi
  done
  [ "$found$others" ] || exit $code
  [ "$found" ] || leave
  for process in $found; do
    for thread in $process/task/*; do look $thread && case $state in R | D) busy=$process ;; esac; done
    # A daemon that has inherited the pipe would keep the filter from ever seeing its end.
    for other in $others; do
      for end in $other/fd/*; do
        [ -p $end ] && [ $end -ef $process/fd/0 ] || continue
        case $(ls -ld $end) in
          l?w*) list_written $other >>"${{0%/*}}/{cut_short.NOTE}"; kill -9 ${{other#/proc/}} ;;
        esac
      done
    done
  done
  [ "$busy" ] || rests=$((rests + 1))
  if [ ! "$busy" ] && [ $rests -ge {round(REST_SECONDS / LOOK_SECONDS)} ]; then
    for process in $found; do has_work $process && busy=$process rests=0; done
    if [ ! "$busy" ]; then
      # A shell can only find unread input by taking it, so this one can't be waited for.
      for process in $found; do
        [ -p $process/fd/0 ] || continue
        unread=$({{ timeout 1 head -c 1 $process/fd/0 || [ $? = 124 ] || echo; }} | wc -c)
        [ "$unread" = 0 ] || busy=$process
      done
      [ "$busy" ] && break || leave
    fi
  fi
  [ $tries -gt 0 ] && sleep {LOOK_SECONDS} || break
done
read -r name <${{busy:-${{found%% *}}}}/comm; echo "$name" >"$0"
exit $((code ? code : {UNFINISHED_CODE}))"""


class Filters:
    """Those of one payload. What has once been seen to read a pipe stays one, and so do its children."""

    unfinished = ""  # the name of one that was given up
    written = b""  # what the leftovers that weren't spared were writing

    def __init__(self) -> None:
        self._piped: set[int] = set()
        self._doomed: set[int] = set()
        self._is_over = False
        self._began = self._looked_at = self._rested_seconds = 0.0

    def among(self, pids: Iterable[int]) -> set[int]:
        """Those that may go on for now. Once the payload has ended, ask at least every LOOK_SECONDS."""
        now = time.monotonic()
        if not self._began:
            self._began = self._looked_at = now
        is_young = now < self._began + REST_SECONDS
        living = [pid for pid in pids if _state(f"/proc/{pid}") not in (b"", b"Z") or _is_working(pid)]
        # Standard input comes last, since the pipe may be moved there meanwhile.
        likely = [pid for pid in living if (is_young and _may_be_new(pid)) or _has_no_input(pid)]
        self._piped = {pid for pid in living if pid in self._piped or any(_inputs(pid))}
        found = [] if self._is_over else procfs.with_descendants([*sorted(self._piped), *likely])
        busy = next(filter(_is_working, found), 0)
        self._rested_seconds += 0.0 if busy else now - self._looked_at
        self._looked_at = now
        is_late = now >= self._began + WORK_SECONDS
        if found and not busy and (is_late or self._rested_seconds >= REST_SECONDS):
            busy, self._rested_seconds = next(filter(_has_work, self._piped), 0), 0.0
            # One may have been woken by the end of another, just now.
            self._is_over = not (busy := busy or next(filter(_is_working, found), 0))
        if busy and is_late:
            self._is_over = True
            self.unfinished = os.fsdecode(procfs.read(f"/proc/{busy}/comm")).strip() or "?"
        spared = set() if self._is_over else set(found)
        doomed = set(living) - spared - self._doomed
        self._doomed |= doomed
        self.written = (self.written + cut_short.listed(sorted(doomed)))[: cut_short.MOST_BYTES]
        return spared

    def noted(self, status: int, temporary: str) -> int:
        """The wait status for a helper to end with."""
        for name, text in ((NOTE, os.fsencode(self.unfinished)), (cut_short.NOTE, self.written)):
            if text:
                with contextlib.suppress(OSError):
                    safe_fs.replace_file(temporary, name, text, 0o644)
        return status or (UNFINISHED_CODE << 8 if self.unfinished else 0)


def running_filter(pids: Iterable[int]) -> str:
    """The name of one that reads a pipe which another of them writes. A here-document has no such writer."""
    pipes = {pid: list(procfs.descriptors(pid)) for pid in pids}
    written = {(target, pid) for pid, links in pipes.items() for _, target, writes in links if writes}
    for pid, links in pipes.items():
        inputs = set(_inputs(pid))
        read = {target for link, target, _ in links if link in inputs}
        if read and any(target in read and writer != pid for target, writer in written):
            return os.fsdecode(procfs.read(f"/proc/{pid}/comm")).strip() or "?"
    return ""


def _state(folder: str) -> bytes:
    return procfs.read(f"{folder}/stat").rpartition(b") ")[2][:1]


def _is_working(pid: int) -> bool:
    return any(_state(thread) in (b"R", b"D") for thread in procfs.entries(f"/proc/{pid}/task"))


def _inputs(pid: int) -> Iterator[str]:
    """Its standard input if that is a pipe, and the named pipes that it only reads."""
    for link, target, writes in procfs.descriptors(pid):
        if (
            not writes
            and (link.endswith("/0") or target.startswith("/"))
            and procfs.kind_of(link) == stat.S_IFIFO
        ):
            yield link


def _may_be_new(pid: int) -> bool:
    return _is_working(pid) and any(target.startswith("pipe:") for _, target, _ in procfs.descriptors(pid))


def _has_no_input(pid: int) -> bool:
    return os.access(f"/proc/{pid}/fd", os.R_OK) and not procfs.open_path(pid, "fd/0")


def _has_work(pid: int) -> bool:
    """Whether killing it could lose something, though it rests."""
    files = (
        link
        for link, target, writes in procfs.descriptors(pid)
        if writes and not target.endswith(" (deleted)")
    )
    return (
        len(procfs.with_descendants([pid])) > 1
        or any(map(_is_unread, _inputs(pid)))
        or stat.S_IFREG in map(procfs.kind_of, files)
    )


def _is_unread(link: str) -> bool:
    try:
        descriptor = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    events = poller.poll(0)
    os.close(descriptor)
    return any(event & select.POLLIN for _, event in events)
