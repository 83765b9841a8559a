# Installs the Debian packages that are missing. The tests start their own servers, so no daemon may start.
install_packages() (
    missing=()
    for package; do
        status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) || true
        [[ $status == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || { echo "${0##*/}: must run as root, to install ${missing[*]}" >&2; exit 1; }
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' >$policy
        chmod +x $policy
    fi
    apt-get -qq update || echo "apt-get update failed; going on with the lists that are here" >&2
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 \
        install -qy --no-install-recommends "${missing[@]}"
)
