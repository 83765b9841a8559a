# A NorduGrid ARC CE with its REST interface and the fork back end. Settings: PORT.
# It admits the proxy, and tokens for the subject `tester` from an issuer that you run at $ARC_TOKEN_ISSUER.
# shellcheck shell=bash
PORT=${PORT:-18443}
ISSUER=https://localhost:$((PORT + 1))
PACKAGES=(nordugrid-arc-arex curl globus-proxy-utils openssl procps)

rest_up() {
    curl -fsS -m 5 --noproxy '*' --cacert "$ARC_CA_FILE" --cert "$X509_USER_PROXY" "$ARC_REST_URL/jobs"
}

# The fork back end looks for ended jobs every 10 seconds or more, and sleeps for 5 in each cancellation.
hurry_back_end() {
    [[ -e arc ]] && return
    mkdir -p arc/share
    ln -s /usr/{bin,sbin,lib,libexec} arc/
    cp -rs /usr/share/arc arc/share/
    local script
    for script in {scan,cancel,submit}-fork-job; do
        rm "arc/share/arc/$script"
        sed -E -e 's/^for control_dir in /while [ -d "$1" ] \&\& sleep 0.5; do &/; s/^sleep 10$/done/' \
            -e 's/^( +sleep) [0-9]+$/\1 0.3/' "/usr/share/arc/$script" >"arc/share/arc/$script"
        chmod +x "arc/share/arc/$script"
    done
}

launch() {
    running "$1" && return
    # The survey that tells queued from running jobs comes once a minute, and arc.conf can't change that.
    local survey=600
    [[ $1 == arex-ws ]] || survey=3
    # The stock start scripts run a validator that queries a public NTP server,
    # and spend minutes of CPU on DH parameters. Use copies that do neither.
    sed -e "s|<arex:gmconfig>|<arex:InfoproviderWakeupPeriod>$survey</arex:InfoproviderWakeupPeriod>&|" \
        -e 's/^validate >>.*/true/' -e 's|DHPARAM_PATH="$CONTROLDIR.*|DHPARAM_PATH=|' \
        -e 's/.*openssl dhparam -out.*/true/' "/usr/share/arc/arc-$1-start" >"$1-start"
    if grep -q '^validate [^(]' "$1-start"; then die "cannot switch the validator off"; fi
    rm -f "run/$1.pid"
    # ARC looks for the CA of a token's issuer only in /etc/grid-security, so it gets a view of its own.
    local own_cas=()
    if [[ $1 == arex-ws ]] && unshare --mount true; then
        own_cas=(unshare --mount sh -c 'mount --bind pki /etc/grid-security && exec "$@"' sh)
        publish ARC_TOKEN_ISSUER="$ISSUER"
    fi
    # ARC listens on all addresses, whatever wsurl says.
    env -u X509_USER_PROXY ARC_LOCATION="$DIR/arc" ARC_CONFIG="$DIR/arc.conf" TMPDIR="$DIR/tmp" LD_PRELOAD="$LOOPBACK_SO" \
        "${own_cas[@]}" bash "$1-start" </dev/null >>"$1.out" 2>&1 3>&- || die "see $DIR/$1.out"
    wait_for test -s "run/$1.pid"
    remember "$1" "$(<"run/$1.pid")"
}

start() {
    need_proxy
    need_loopback_so
    hurry_back_end
    mkdir -p log run control session
    install -d -m 1777 tmp
    # Accounting reports and index registration are off, as their blocks are absent.
    running arex || cat >arc.conf <<CONF
[common]
hostname = localhost
x509_host_key = $DIR/pki/host.key
x509_host_cert = $DIR/pki/host.pem
x509_cert_dir = $X509_CERT_DIR
[authgroup:testers]
subject = $USER_DN
authtokens = tester $ISSUER * * *
[authtokens]
[mapping]
map_to_user = testers $JOB_USER:$(id -gn "$JOB_USER")
[lrms]
lrms = fork
[arex]
controldir = $DIR/control
sessiondir = $DIR/session
tmpdir = $DIR/tmp
pidfile = $DIR/run/arex.pid
logfile = $DIR/log/arex.log
joblog = $DIR/log/jobs.log
helperlog = $DIR/log/helper.log
# The default is 180 seconds.
wakeupperiod = 1
[arex/ws]
wsurl = https://localhost:$PORT/arex
logfile = $DIR/log/ws.log
pidfile = $DIR/run/arex-ws.pid
[arex/ws/jobs]
allowaccess = testers
[infosys]
logfile = $DIR/log/infoprovider.log
[infosys/glue2]
[infosys/cluster]
[queue:fork]
CONF
    publish ARC_REST_URL="https://localhost:$PORT/arex/rest/1.0" ARC_CA_FILE="$DIR/pki/ca.pem"
    launch arex  # processes jobs
    launch arex-ws  # serves HTTPS
    wait_for rest_up
}

stop() {
    # Jobs and scanners outlive their daemon but stay in its process group.
    local name pid _
    for name in arex-ws arex; do
        if running $name; then
            read -r pid _ <pids/$name
            kill -KILL -- "-$pid" || true
        fi
        halt $name
    done
}
