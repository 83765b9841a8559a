"""Shell text that runs a CE's `setup`, and ends the batch job in the set-up's own words if any line fails.

Plain `set -e` won't do. Scripts that are made to be sourced, such as ROOT's and conda's, let commands fail
on their way to success, so only what they return counts.
"""

import re
import shlex

from dirac_wms.pilot.payload.command import BEFORE_SETUP

FAILURE = "The CE's setup failed"

# From this the pilot can tell what the set-up has changed, which is all that payloads should get.
_NOTE_ENVIRONMENT = f"{BEFORE_SETUP}=$(cat /proc/self/environ | gzip | base64)\n"
# Descriptors 6 and 7 keep the job's own streams, and 5 reads back what the set-up has printed.
# A failure's last line is what `sites` and `why` show. Modules 3 prints `:ERROR:105:`, and returns 0.
_CATCH_OUTPUT = r"""dw_log=$(mktemp 2>/dev/null) || dw_log=$PWD/setup.log
exec 6>&1 7>&2 >"$dw_log" 2>&1 5<"$dw_log"
rm -f "$dw_log"
dw_end() {
  [ -z "${dw_ended-}" ] || return 0
  dw_ended=1; set +eu
  exec >&6 2>&7 6>&- 7>&-
  dw_said=$(command -p cat <&5); exec 5<&-
  [ -z "$dw_said" ] || printf '%s\n' "$dw_said" >&2
  case $1:$dw_said in done:*:ERROR:[0-9]*) set -- 1 ;; done:*) return 0 ;; esac
  PATH=/usr/bin:/bin:$PATH
  dw_cause=$(printf '%s\n' "$dw_said" | grep -iE -A3 'error|not found|no such' | tail -n 4)
  [ -n "$dw_cause" ] || dw_cause=$(printf '%s\n' "$dw_said" | tail -n 3)
  dw_cause=$(printf %s "${dw_cause:-it printed nothing}" | tr -s '\n\t ' '   ' | cut -c-240)
  printf '%s\n' "FAILURE with code $1: $dw_cause" >&2
  exit $(($1 ? $1 : 1))
}
trap 'dw_end $?' EXIT
""".replace("FAILURE", FAILURE)
# bash has a trap for failures, which can tell how deep in functions and sourced files it is.
# In other shells, `.` becomes a function that turns `set -e` off meanwhile. zsh skips the EXIT trap after it.
# A sourced script sees the function's arguments, so its own name is taken off them.
_STOP_AT_A_FAILURE = r"""if [ -n "${BASH_VERSION-}" ]; then
  eval 'dw_top=${#BASH_SOURCE[@]}'
  trap 'dw_code=$?; [ ${#BASH_SOURCE[@]} -gt $dw_top ] || dw_end $dw_code' ERR
else
  dw_source() {
    dw_flags=$-; set +e; unalias . source
    dw_file=$1; shift; . "$dw_file" "$@"
    dw_code=$?; alias .=dw_source source=dw_source
    case $dw_flags in *e*) set -e ;; esac
    return $dw_code
  }
  alias .=dw_source source=dw_source; set -e
  [ -z "${ZSH_VERSION-}" ] || trap 'dw_code=$?; case $- in *e*) dw_end $dw_code ;; esac' ERR
fi
"""
_CARRY_ON = f"""[ -z "${{BASH_VERSION-}}${{ZSH_VERSION-}}" ] || trap - ERR
unalias . source 2>/dev/null || :
dw_end done; trap - EXIT
export {BEFORE_SETUP}
cd "$job_folder" || exit 1
"""
# No shell counts a failure before `&&`, since that is usually a test. After these commands it isn't.
_CHAIN = re.compile(
    r"""^[ \t]*(?:\.|source|module|ml|conda|spack|cd|mkdir)[ \t][^;#|\n]*&&[^;#|(){}\n]*[\w"'/]$""",
    re.MULTILINE,
)


def before_the_job(setup: str) -> str:
    """What follows it runs in the same shell and folder, and only after a success."""
    if "<<" not in setup:
        setup = _CHAIN.sub(r"\g<0>; (exit $?)", setup)
    # With `eval`, the alias holds even where an adapter puts all this in brackets. The `:` keeps a test
    # that is false on the last line from being its result.
    run = "eval " + shlex.quote(f"{setup}\n:") + "\n"
    return "".join(
        ("job_folder=$PWD\n", _NOTE_ENVIRONMENT, _CATCH_OUTPUT, _STOP_AT_A_FAILURE, run, _CARRY_ON)
    )
