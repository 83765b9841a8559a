"""Lists the files that a payload's leftovers were still writing when they were killed.

A script that forgets to wait for `gzip big.txt &` exits with 0, and half of `big.txt.gz` would be published.
Whoever kills the leftovers makes the list. The pilot, which knows the outputs, then looks for them in it.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable

from dirac_wms.pilot.host import procfs

# A helper leaves the list in this file of the TMPDIR. A program's name and a path take a line each.
NOTE, MOST_BYTES = ".dirac-wms-cut-short", 30_000
# A process that the script has itself told to end has that signal pending until it has gone.
_SIGNALLED = re.compile(rb"^ShdPnd:\s*0*[1-9a-f]", re.MULTILINE)

# The same for a shell in a container, whose `$1` is a process's folder in /proc.
SHELL_FUNCTION = """list_written() {
  while read -r key value; do case $key$value in ShdPnd:*[!0]*) return ;; esac; done <$1/status
  read -r name <$1/comm
  for output in $1/fd/*; do
    [ -f $output ] && case $(ls -ld $output) in lr-*) ;; *) printf '%s\\n' "$name"; readlink $output ;; esac
  done
}"""


def listed(pids: Iterable[int]) -> bytes:
    """The files that these processes have open for writing."""
    lines = []
    for pid in pids:
        paths = [
            path
            for link, path, writes in procfs.descriptors(pid)
            if writes and procfs.kind_of(link) == stat.S_IFREG and "\n" not in path
        ]
        if paths and not _SIGNALLED.search(procfs.read(f"/proc/{pid}/status")):
            name = b" ".join(procfs.read(f"/proc/{pid}/comm").split())
            lines += [b"%s\n%s\n" % (name, os.fsencode(path)) for path in paths]
    return b"".join(lines)
