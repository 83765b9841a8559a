# A one-node HTCondor pool, whose schedd refuses root's jobs. Settings: PORT, CPUS, CONDOR_PREFIX.
# shellcheck shell=bash
PACKAGES=(patchelf debian-archive-keyring)
PORT=${PORT:-19618} CPUS=${CPUS:-16}
TREE=${CONDOR_PREFIX:-/opt/dirac-wms-test/htcondor}/debian13

# Debian 12 has no HTCondor, and conda-forge builds it without the daemons. So
# unpack Debian 13's package and the libraries it needs, glibc included, into
# $TREE and point the programs at them. The system's packages are not touched.
unpack() {
    local tmp=$TREE.download libs=$TREE/usr/lib/x86_64-linux-gnu mirror f
    mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
    mkdir -p "$tmp"/{lists,archives}/partial "$TREE"
    : >"$tmp/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$tmp/sources.list"
    local apt=(apt-get -qq -o Dir::Etc::SourceList="$tmp/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$tmp/lists" -o Dir::State::Status="$tmp/status"
        -o Dir::Cache="$tmp" -o Dir::Cache::Archives="$tmp/archives")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends libgssapi-krb5-2 libmunge2 \
        libscitokens0t64 libvomsapi1t64 libcurl4t64 libgomp1 libpcre2-8-0 libsqlite3-0 libuuid1
    (cd "$tmp/archives" && "${apt[@]}" download condor)
    for f in "$tmp"/archives/*.deb; do dpkg-deb -x "$f" "$TREE"; done
    for f in "$TREE"/usr/{bin,sbin}/condor* "$TREE"/usr/libexec/condor/*; do
        [[ ! -L $f ]] && patchelf --print-interpreter "$f" &>/dev/null || continue
        # An RPATH, unlike LD_LIBRARY_PATH, does not leak into jobs.
        patchelf --force-rpath --set-rpath "$TREE/usr/lib:$TREE/usr/lib/condor:$libs" "$f"
        patchelf --set-interpreter "$libs/ld-linux-x86-64.so.2" "$f"
    done
    # A library's own RUNPATH would hide the program's RPATH.
    find "$TREE"/usr/lib/{,condor/}lib{condor,classad}*.so* -type f -exec patchelf --remove-rpath {} \; 2>/dev/null || true
    mkdir -p "$TREE/bin"
    ln -sf "$TREE"/usr/{bin,sbin}/condor* "$TREE/bin/"
    rm -r "$tmp"
    touch "$TREE/complete"
}

is_unpacked() { [[ -e $TREE/complete ]]; }

pool_up() { [[ $(condor_status -af Name) && $(condor_status -schedd -af Name) && $(condor_status -negotiator -af Name) ]]; }

configure() {
    # Daemons start as root but keep their files under an account of their own.
    need_account condor --system --no-create-home --shell /usr/sbin/nologin
    install -d -o condor log spool execute lock
    running master || cat >condor_config <<CONF
RELEASE_DIR = $TREE/usr
LIBEXEC = $TREE/usr/libexec/condor
LOCAL_DIR = $DIR
LOG = $DIR/log
SPOOL = $DIR/spool
EXECUTE = $DIR/execute
LOCK = $DIR/lock
RUN = $DIR/lock
LOCAL_CONFIG_DIR =
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD

# Loopback only.
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:$PORT
SHARED_PORT_PORT = $PORT
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
ENABLE_IPV6 = False
# No usage reports, mail, GPU probes or start-up benchmarks.
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
STARTD_DETECT_GPUS = False
RUNBENCHMARKS = False

# FS authentication proves a local uid; no passwords or tokens are needed.
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
SEC_CLIENT_AUTHENTICATION_METHODS = FS
SEC_PASSWORD_DIRECTORY = $DIR/passwords.d
SEC_TOKEN_SYSTEM_DIRECTORY = $DIR/tokens.d
ALLOW_READ = 127.0.0.1
ALLOW_WRITE = 127.0.0.1
ALLOW_DAEMON = condor@*/127.0.0.1 root@*/127.0.0.1
ALLOW_NEGOTIATOR = \$(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = \$(ALLOW_DAEMON)
# Run jobs as their submitter, not as nobody.
UID_DOMAIN = localhost
FILESYSTEM_DOMAIN = localhost
TRUST_UID_DOMAIN = True

# One slot to divide among jobs, whatever the machine really has.
NUM_CPUS = $CPUS
MEMORY = $((CPUS * 4096))
DISK = $((CPUS * 8 * 1024 * 1024))
MACHINE_RESOURCE_GPUs = GPU-0, GPU-1
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_1 = 100%
SLOT_TYPE_1_PARTITIONABLE = True
# No cgroups, and no private /tmp for jobs (it could hide $DIR).
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
# By default a job can wait a minute for a match.
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 5
PERIODIC_EXPR_INTERVAL = 1
CONF
    publish CONDOR_CONFIG="$DIR/condor_config" PATH="$TREE/bin:${PATH#"$TREE/bin:"}"
}

start() {
    configure
    spawn master condor_master -f
    wait_for pool_up
}

# SIGQUIT is the fast shutdown; the master ends the other daemons and the jobs.
stop() { halt master QUIT; }
