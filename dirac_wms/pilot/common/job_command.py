"""`dirac-wms-job`, the command on every payload's PATH.

It is POSIX shell, since a container may have nothing else. It leaves files in its attempt's mailbox, which
`mailbox.py` reads, and names that attempt on a FIFO. So it holds no secret, and a false name costs one read.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable

from dirac_wms.wire import live
from dirac_wms.wire.messages import AttemptId

NAME = "dirac-wms-job"
MAILBOX = "DIRAC_WMS_MAILBOX"
# In the pilot's scratch. It holds the command, and the FIFO `bell`.
LIVE_FOLDER = "live"
MAX_TASKS = 10_000

_RING = re.compile(rb"([0-9]{1,18})\.([0-9]{1,9})\n")
_DEAF_SECONDS = 0.05

_SCRIPT = r"""#!/bin/sh
LC_ALL=C
export LC_ALL
PATH=$PATH:/usr/bin:/bin
# The pilot may be another account. The folder above the mailbox keeps everyone else out.
umask 0
newline='
'

usage() {
    cat <<END
usage: dirac-wms-job status TEXT...
       dirac-wms-job set NAME=VALUE...
       dirac-wms-job meet BARRIER [--message TEXT] [--timeout SECONDS] [--tasks N [--rank R]]

status  sets the job's ApplicationStatus
set     sets parameters, which \`dirac-wms parameters\` shows
meet    waits for every subjob of this job's parent, or for N tasks of this job,
        and prints each one's number, a tab and its message
Exit codes: 0 done, 2 refused, 3 timed out (by default after 600 seconds).
END
}

refuse() {
    printf 'dirac-wms-job: %s\n' "$1" >&2
    exit "${2:-2}"
}

need_name() {
    case $1 in
    '' | [.-]* | *[!A-Za-z0-9_.-]*) ;;
    *) [ ${#1} -gt 64 ] || return 0 ;;
    esac
    refuse "a name has 1 to 64 letters, digits and _.- and doesn't begin with . or -"
}

need_line() { # what, text, limit
    case $2 in *"$newline"*) refuse "$1 must be one line" ;; esac
    [ ${#2} -le "$3" ] || refuse "$1 may have at most $3 bytes"
}

need_number() { # what, text
    case $2 in '' | *[!0-9]* | 0?* | ??????????*) refuse "$1 must be a whole number" ;; esac
}

count() {
    [ -e "$1" ] && counted=$# || counted=0
}

need_room() { # kind, name, limit, what
    count "$box/$1".*
    [ -e "$box/$1.$2" ] || [ "$counted" -lt "$3" ] || refuse "a job may have at most $3 $4"
}

put() { # folder, name, text
    [ -d "$1" ] || mkdir -p "$1" || refuse "$1 can't be made"
    # A process id alone may be taken on another node.
    part=$1/.$2.${host:=$(uname -n)}.$$
    { printf '%s\n' "$3" >"$part" && mv -f "$part" "$1/$2"; } || refuse "$1/$2 can't be written"
}

ring() {
    # Opened for reading too, it doesn't block on another node, where no pilot listens.
    if [ -p "${0%/*}/../bell" ]; then
        (printf '%s\n' "$DIRAC_WMS_JOB_ID.$DIRAC_WMS_ATTEMPT" 1<>"${0%/*}/../bell") 2>/dev/null || :
    fi
}

await() { # a command that says whether the wait is over
    deadline=$(($(date +%s) + timeout)) looks=0
    until "$1"; do
        [ "$timeout" -gt 0 ] && [ "$(date +%s)" -le "$deadline" ] || return 1
        looks=$((looks + 1))
        { [ $looks -le 50 ] && sleep 0.1 2>/dev/null; } || sleep 1
    done
}

all_tasks_came() {
    # Listing the folder makes NFS look afresh, where asking for a missing name would not.
    count "$place"/*
    [ "$counted" -ge "$tasks" ]
}

meet_tasks() {
    need_number --tasks "$tasks"
    [ "$tasks" -ge 1 ] && [ "$tasks" -le @TASKS@ ] || refuse "--tasks must be from 1 to @TASKS@"
    : "${rank:=${OMPI_COMM_WORLD_RANK:-${PMIX_RANK:-${PMI_RANK:-$SLURM_PROCID}}}}"
    [ -n "$rank" ] || refuse "give --rank, since neither MPI nor Slurm has given this task one"
    need_number --rank "$rank"
    [ "$rank" -lt "$tasks" ] || refuse "the rank $rank is not below --tasks, $tasks"
    place=$box/tasks/$barrier.$tasks
    put "$place" "$rank" "$message"
    await all_tasks_came || refuse "only $counted of $tasks tasks reached $barrier in $timeout s" 3
    rank=0
    while [ $rank -lt "$tasks" ]; do
        IFS= read -r message <"$place/$rank" || refuse "the message of task $rank can't be read"
        printf '%s\t%s\n' $rank "$message"
        rank=$((rank + 1))
    done
}

answered() {
    for file in "$box"/answer.*; do [ "$file" != "$box/answer.$barrier" ] || return 0; done
    [ $((looks % 10)) -ne 9 ] || ring
    return 1
}

meet_subjobs() {
    [ -z "$rank" ] || refuse "--rank needs --tasks"
    need_room ask "$barrier" @OPEN@ "barriers that it still waits at"
    rm -f "$box/answer.$barrier"
    put "$box" "ask.$barrier" "$message"
    ring
    await answered || refuse "not every subjob reached $barrier in $timeout s" 3
    {
        IFS= read -r refusal
        [ -z "$refusal" ] || refuse "$refusal"
        cat
    } <"$box/answer.$barrier"
}

meet() {
    barrier='' message='' timeout=600 tasks='' rank=''
    while [ $# -gt 0 ]; do
        case $1 in
        --message=* | --timeout=* | --tasks=* | --rank=*) option=${1%%=*} value=${1#*=} ;;
        --message | --timeout | --tasks | --rank)
            [ $# -ge 2 ] || refuse "$1 needs a value"
            option=$1 value=$2
            shift ;;
        -*) refuse "unknown option $1; see dirac-wms-job --help" ;;
        *)
            [ -z "$barrier" ] || refuse "meet takes one barrier; a message follows --message"
            option='' barrier=$1 ;;
        esac
        shift
        case $option in
        --message) message=$value ;;
        --timeout) timeout=$value ;;
        --tasks) tasks=${value:-none} ;;
        --rank) rank=${value:-none} ;;
        esac
    done
    need_name "$barrier"
    need_line "a message" "$message" @MESSAGE@
    need_number --timeout "$timeout"
    if [ -n "$tasks" ]; then meet_tasks; else meet_subjobs; fi
}

set_parameters() {
    [ $# -gt 0 ] || refuse "set needs NAME=VALUE"
    for pair; do
        case $pair in *=*) ;; *) refuse "set needs NAME=VALUE, not $pair" ;; esac
        need_name "${pair%%=*}"
        need_line "a value" "${pair#*=}" @VALUE@
    done
    trap ring EXIT
    for pair; do
        need_room parameter "${pair%%=*}" @PARAMETERS@ parameters
        put "$box" "parameter.${pair%%=*}" "${pair#*=}"
    done
}

set_status() {
    [ $# -gt 0 ] || refuse "status needs a text"
    need_line "a status" "$*" @STATUS@
    put "$box" status "$*"
    ring
}

case $1 in
-h | --help | help) usage; exit ;;
status | set | meet) ;;
*) usage >&2; exit 2 ;;
esac
box=$DIRAC_WMS_MAILBOX action=$1
[ -n "$box" ] || refuse "it works only inside a job, where DIRAC_WMS_MAILBOX is set"
[ -d "${box%/*}" ] || refuse "this node can't reach ${box%/*}: the CE's scratch folder must be shared"
shift
case $action in
status) set_status "$@" ;;
set) set_parameters "$@" ;;
meet) meet "$@" ;;
esac
"""
_LIMITS = {
    "STATUS": live.STATUS_BYTES,
    "VALUE": live.VALUE_BYTES,
    "PARAMETERS": live.MAX_PARAMETERS,
    "MESSAGE": live.MESSAGE_BYTES,
    "OPEN": live.MAX_OPEN_BARRIERS,
    "TASKS": MAX_TASKS,
}


def install(folder: str) -> str:
    """Makes the folder, and returns the one in it that goes on PATH."""
    script = _SCRIPT
    for name, limit in _LIMITS.items():
        script = script.replace(f"@{name}@", str(limit))
    programs = f"{folder}/bin"
    os.makedirs(programs)
    with open(f"{programs}/{NAME}", "w", encoding="ascii") as file:
        file.write(script)
    for path in (folder, programs, file.name):
        os.chmod(path, 0o755)
    return programs


def listen(folder: str, on_ring: Callable[[set[AttemptId]], object]) -> bool:
    """`on_ring` runs in a thread of its own. False on a file system that has no FIFOs."""
    path = f"{folder}/bell"
    try:
        os.mkfifo(path)
        os.chmod(path, 0o666)
        # As its own writer too, it never reads an end of file.
        bell = os.open(path, os.O_RDWR)
    except OSError:
        return False

    def hear() -> None:
        while True:
            on_ring({(int(job), int(number)) for job, number in _RING.findall(os.read(bell, 65536))})
            time.sleep(_DEAF_SECONDS)

    threading.Thread(target=hear, daemon=True).start()
    return True
