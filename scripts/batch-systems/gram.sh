# A Globus GRAM5 gatekeeper with the fork job manager. Settings: PORT.
# shellcheck shell=bash
PORT=${PORT:-12119}
PACKAGES=(globus-gatekeeper globus-gram-job-manager globus-gram-job-manager-fork
    globus-gram-job-manager-fork-setup-poll libglobus-gram-client3 globus-proxy-utils openssl procps file)

start() {
    need_proxy
    need_loopback_so
    mkdir -p services
    # The fork back end sleeps for 5 seconds in each cancellation, so it gets a view of a copy that sleeps for one.
    local back_end=/usr/share/perl5/Globus/GRAM/JobManager/fork.pm own_view=()
    sed 's/sleep(5);/sleep(1);/' $back_end >fork.pm
    if unshare --mount true; then
        own_view=(unshare --mount sh -c 'mount --bind fork.pm "$0" && exec "$@"' $back_end)
    fi
    install -d -o "$JOB_USER" jm jm/{home,state,jobs}
    cat >jobmanager.conf <<CONF
-globus-toolkit-version 6.2
-log-pattern $DIR/jm/gram.log
-state-file-dir $DIR/jm/state
-globus-job-dir $DIR/jm/jobs
-cache-location $DIR/jm/cache
-x509-cert-dir $X509_CERT_DIR
-globus-gatekeeper-host localhost
-globus-gatekeeper-port $PORT
-disable-usagestats
CONF
    # The gatekeeper clears the environment, so a wrapper sets it again.
    cat >jobmanager <<SH
#!/bin/sh
export LD_PRELOAD=$LOOPBACK_SO GLOBUS_HOSTNAME=localhost HOME=$DIR/jm/home
exec /usr/sbin/globus-job-manager "\$@"
SH
    chmod +x jobmanager
    echo "stderr_log,local_cred - $DIR/jobmanager globus-job-manager -conf $DIR/jobmanager.conf -type fork" \
        >services/jobmanager-fork
    ln -sf jobmanager-fork services/jobmanager
    publish GLOBUS_HOSTNAME=localhost GRAM_CONTACT="localhost:$PORT/jobmanager-fork"
    spawn gatekeeper "${own_view[@]}" env -u X509_USER_PROXY LD_PRELOAD="$LOOPBACK_SO" \
        globus-gatekeeper -f -debug -port "$PORT" \
        -logfile "$DIR/gatekeeper.log" -grid_services "$DIR/services" -gridmap "$DIR/pki/grid-mapfile" \
        -x509_cert_dir "$X509_CERT_DIR" -x509_user_cert "$DIR/pki/host.pem" -x509_user_key "$DIR/pki/host.key"
    wait_for listening "$PORT"
}

stop() {
    halt gatekeeper
    # A job manager detaches from the gatekeeper and outlives it. Its pid file
    # leads to the process session that it shares with its jobs.
    local file pid
    for file in jm/jobs/*/*/*.pid; do
        [[ -s $file ]] && pid=$(<"$file") && grep -qsF "$DIR/jobmanager.conf" "/proc/$pid/cmdline" || continue
        kill -KILL $(ps -o pid= -s $(ps -o sid= -p "$pid")) 2>/dev/null || true
    done
}
