# Sourced by the scripts beside it. It sets ROOT and VENV, and defines `install_project [EXTRAS]`.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
VENV=$ROOT/.venv

die() {
    echo "${0##*/}: $*" >&2
    exit 2
}

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' &>/dev/null; }

# Prints the interpreters that are recent enough: $PYTHON if it is set, else those on PATH.
recent_pythons() {
    local name path
    for name in ${PYTHON:+"$PYTHON"} $([[ ${PYTHON:-} ]] || echo python3 python3.{11..16} python); do
        while read -r path; do
            if is_recent "$path"; then echo "$path"; fi
        done < <(type -aP "$name")
    done
}

# Debian and Ubuntu ship ensurepip apart from Python. Any recent pip can stand in for it.
make_venv_with() {
    if "$1" -c 'import ensurepip' &>/dev/null; then
        "$1" -m venv --clear "$VENV"
    else
        "$1" -m pip --version &>/dev/null && "$1" -m venv --clear --without-pip "$VENV" &&
            "$1" -m pip --quiet --python "$VENV/bin/python" install pip
    fi
}

make_venv() {
    local python found=
    while read -r python; do
        found=$python
        make_venv_with "$python" </dev/null >&2 && return
    done < <(recent_pythons)
    [[ $found ]] || die "Python 3.11 or newer is needed, and ${PYTHON:-python3} is" \
        "$("${PYTHON:-python3}" --version 2>/dev/null || echo missing). Set PYTHON to the path of one."
    die "$found can't make a virtual environment, which takes ensurepip or pip." \
        "Install one (python3-venv on Debian and Ubuntu), or set PYTHON to another Python."
}

# An editable install follows the source, so only setup.cfg or a moved checkout calls for a new one.
install_project() {
    local extras=${1:-} stamp=$VENV/installed-${1:-project} wanted
    wanted=$ROOT$'\n'$(<"$ROOT/setup.cfg")
    if ! is_recent "$VENV/bin/python" || [[ ! -f $VENV/checkout || $(<"$VENV/checkout") != "$ROOT" ]]; then
        make_venv
        echo "$ROOT" >"$VENV/checkout"
    fi
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    echo "Installing dirac-wms${extras:+[$extras]} in $VENV" >&2
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check \
        --editable "$ROOT${extras:+[$extras]}" >&2 || die "the installation failed"
    echo "$wanted" >"$stamp"
}
