# What the recipes beside it share. scripts/batch-system sources it.
# shellcheck shell=bash

# An unprivileged account to submit jobs from, created if it is missing. It
# owns DIR/work.
JOB_USER=${JOB_USER:-gridtest}

die() { echo "${0##*/}: $*" >&2; exit 1; }

absent_packages() {
    local pkg
    for pkg; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$pkg" 2>/dev/null) == installed ]] || echo "$pkg"
    done
}

# Install the Debian packages that are missing, without starting their daemons.
apt_need() {
    local missing policy=/usr/sbin/policy-rc.d ours= rc=0
    mapfile -t missing < <(absent_packages "$@")
    ((${#missing[@]})) || return 0
    if [[ ! -e $policy ]]; then
        printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy && ours=1
    fi
    apt-get -qq update || true
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 \
        install -qy --no-install-recommends "${missing[@]}" || rc=$?
    [[ -z $ours ]] || rm $policy
    return $rc
}

# need_account NAME OPTION...: under a lock, since two systems may be starting at once.
need_account() { flock /run/lock/dirac-wms-accounts.lock sh -c 'id "$0" >/dev/null 2>&1 || useradd "$@" "$0"' "$@"; }

need_job_user() {
    need_account "$JOB_USER" --create-home --shell /bin/bash
    as_job_user test -x "$DIR" || die "$JOB_USER cannot reach $DIR"
    install -d -o "$JOB_USER" -g "$(id -g "$JOB_USER")" "$DIR/work"
}

# Unlike su and sudo, setpriv keeps the environment.
as_job_user() { setpriv --reuid "$JOB_USER" --regid "$(id -g "$JOB_USER")" --init-groups "$@"; }

# wait_for COMMAND...: the deadline only keeps a broken start from hanging, so it allows for a very busy machine.
wait_for() {
    local deadline=$((SECONDS + ${WAIT_SECONDS:-180}))
    until "$@" &>/dev/null; do
        if ((SECONDS >= deadline)); then
            tail -vn 5 "$DIR"/*.out >&2 || true
            die "timed out on '$*'; see the logs in $DIR"
        fi
        sleep 0.1
    done
}

listening() { [[ -n $(ss -Hltn "sport = :$1") ]]; }

# Start time of a live process, which tells it from a later one with its pid.
birth() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }

# remember NAME PID: write NAME's pid file.
remember() { mkdir -p "$DIR/pids"; echo "$2 $(birth "$2")" >"$DIR/pids/$1"; }

running() {
    local pid born
    [[ -s $DIR/pids/$1 ]] && read -r pid born <"$DIR/pids/$1" &&
        [[ -n $born && $(birth "$pid") == "$born" ]]
}

# spawn NAME COMMAND...: run a foreground daemon detached, unless it is running.
spawn() {
    local name=$1; shift
    running "$name" && return
    setsid "$@" </dev/null >>"$DIR/$name.out" 2>&1 3>&- &
    remember "$name" $!
}

# halt NAME [SIGNAL]: signal the recorded pid; SIGKILL it after 15 seconds.
halt() {
    local pid _ deadline=$((SECONDS + 15))
    if running "$1"; then
        read -r pid _ <"$DIR/pids/$1"
        kill "-${2:-TERM}" "$pid" 2>/dev/null || true
        while running "$1"; do
            ((SECONDS < deadline)) || kill -KILL "$pid" 2>/dev/null || true
            sleep 0.1
        done
    fi
    rm -f "$DIR/pids/$1"
}

# publish NAME=VALUE...: export here, and print for the caller.
publish() {
    local pair
    for pair; do
        export "${pair?}"
        printf 'export %s=%q\n' "${pair%%=*}" "${pair#*=}" >&3
    done
}

# Some daemons have no listen-address setting. Preloading $LOOPBACK_SO turns
# their wildcard bind() into a loopback one.
need_loopback_so() {
    LOOPBACK_SO=$DIR/loopback.so
    [[ -e $LOOPBACK_SO ]] && return
    cc -shared -fPIC -O -o "$LOOPBACK_SO" -x c - <<'C'
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>
int bind(int fd, const struct sockaddr *addr, socklen_t len) {
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    if (addr && addr->sa_family == AF_INET && len >= sizeof v4) {
        v4 = *(const struct sockaddr_in *)addr;
        if (v4.sin_addr.s_addr == htonl(INADDR_ANY))
            v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &v4, sizeof v4);
    }
    if (addr && addr->sa_family == AF_INET6 && len >= sizeof v6) {
        v6 = *(const struct sockaddr_in6 *)addr;
        if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) {
            int only = 1;
            socklen_t size = sizeof only;
            getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only, &size);
            if (only) {
                v6.sin6_addr = in6addr_loopback;
            } else { /* dual-stack socket: ::ffff:127.0.0.1 */
                v6.sin6_addr.s6_addr32[2] = htonl(0xffff);
                v6.sin6_addr.s6_addr32[3] = htonl(INADDR_LOOPBACK);
            }
        }
        return syscall(SYS_bind, fd, &v6, sizeof v6);
    }
    return syscall(SYS_bind, fd, addr, len);
}
C
}

# A throw-away CA under DIR/pki, with a host certificate for localhost and a
# user certificate owned by $JOB_USER. The CA names no revocation list. It needs openssl.
CA_DN=/O=Test/CN=TestCA HOST_DN=/O=Test/CN=localhost USER_DN=/O=Test/CN=TestUser
need_pki() {
    [[ -e pki/grid-mapfile ]] && return
    mkdir -p pki/certificates
    local new=(openssl req -x509 -newkey rsa:2048 -nodes -days 30 -config /dev/null) hash
    local leaf=(-CA pki/ca.pem -CAkey pki/ca.key -addext basicConstraints=critical,CA:FALSE
        -addext keyUsage=critical,digitalSignature,keyEncipherment)
    {
        "${new[@]}" -subj $CA_DN -keyout pki/ca.key -out pki/ca.pem \
            -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign,cRLSign
        "${new[@]}" "${leaf[@]}" -subj $HOST_DN -keyout pki/host.key -out pki/host.pem \
            -addext "subjectAltName=DNS:localhost,DNS:$(hostname),IP:127.0.0.1"
        "${new[@]}" "${leaf[@]}" -subj $USER_DN -keyout pki/user.key -out pki/user.pem
    } 2>pki/openssl.log
    chown "$JOB_USER" pki/user.*
    # Grid tools find a CA by its subject hash and want a signing policy with it.
    hash=$(openssl x509 -in pki/ca.pem -noout -hash)
    cp pki/ca.pem "pki/certificates/$hash.0"
    printf '%s\n' "access_id_CA X509 '$CA_DN'" "pos_rights globus CA:sign" \
        "cond_subjects globus '\"/O=Test/*\"'" >"pki/certificates/$hash.signing_policy"
    echo "\"$USER_DN\" $JOB_USER" >pki/grid-mapfile
}

# A fresh proxy certificate. Clients insist on owning it: run them as $JOB_USER.
# It needs globus-proxy-utils.
need_proxy() {
    need_pki
    publish X509_CERT_DIR="$DIR/pki/certificates" X509_USER_PROXY="$DIR/work/proxy.pem"
    as_job_user grid-proxy-init -q -bits 2048 -cert pki/user.pem -key pki/user.key -out "$X509_USER_PROXY"
}
