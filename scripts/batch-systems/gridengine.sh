# A one-node Grid Engine cell, with its DRMAA library. Settings: PORT (and PORT+1), SLOTS.
# shellcheck shell=bash
PACKAGES=(gridengine-master gridengine-exec gridengine-client gridengine-drmaa1.0)
PORT=${PORT:-16444} SLOTS=${SLOTS:-16}
BIN=/usr/lib/gridengine SHARE=/usr/share/gridengine

cell() {
    "$1" SGE_ROOT="$DIR" SGE_CELL=default SGE_QMASTER_PORT="$PORT" SGE_EXECD_PORT=$((PORT + 1))
}
# A queue instance is usable once its state column is empty.
queue_up() { qstat -f | awk '/^main@/ && NF == 5 {up = 1} END {exit !up}'; }
queue_empty() { [[ -z $(qstat -u '*') ]]; }

create_cell() {
    mkdir -p default/common spool/{db,qmaster,execd}
    ln -sfn /var/lib/gridengine/{bin,lib,util,utilbin} .
    cat >default/common/bootstrap <<CONF
admin_user none
default_domain none
ignore_fqdn true
spooling_method berkeleydb
spooling_lib libspoolb
spooling_params $DIR/spool/db
binary_path $DIR/bin
qmaster_spool_dir $DIR/spool/qmaster
security_mode none
listener_threads 2
worker_threads 2
scheduler_threads 1
CONF
    # qmaster refuses a client whose own name differs from the reverse lookup
    # of its address. The alias makes both "localhost".
    echo localhost >default/common/act_qmaster
    # An agent follows this file only if it is there when the agent starts.
    touch default/common/accounting
    echo "localhost $(hostname)" >default/common/host_aliases
    # Allow root's jobs; keep sge_execd's environment out of jobs; no login
    # shell, no mail; write accounting at once.
    sed -e "s|^execd_spool_dir.*|execd_spool_dir $DIR/spool/execd|" \
        -e 's|^\(min_[ug]id\).*|\1 0|' \
        -e 's|^execd_params.*|execd_params INHERIT_ENV=false|' \
        -e 's|^login_shells.*|login_shells none|' \
        -e 's|^mailer.*|mailer /bin/true|' \
        -e 's|^load_report_time.*|load_report_time 00:00:01|' \
        -e 's|flush_time=[0-9:]*|flush_time=00:00:01 accounting_flush_time=00:00:00|' \
        $SHARE/default-configuration >global.conf
    $SHARE/scripts/init_cluster "$DIR" default "$DIR/spool/db" root >init.log 2>&1
    $BIN/spooldefaults configuration global.conf
}

# add_environment NAME ALLOCATION_RULE
add_environment() {
    printf '%s\n' "pe_name $1" 'slots 9999' "allocation_rule $2" {,x}user_lists\ NONE {start,stop}_proc_args\ NONE \
        {control_slaves,accounting_summary,job_is_first_task}\ FALSE 'urgency_slots min' 'qsort_args NONE' >pe.conf
    qconf -Ap pe.conf
}

create_queue() {
    qconf -as localhost
    # By default the scheduler runs every 15 seconds.
    qconf -ssconf | sed -e 's|^schedule_interval.*|schedule_interval 0:0:1|' \
        -e 's|^\(flush_[a-z]*_sec\).*|\1 1|' \
        -e 's|^job_load_adjustments.*|job_load_adjustments NONE|' >sched.conf
    qconf -Msconf sched.conf
    add_environment smp '$pe_slots'
    add_environment mpi-2 2
    # Two make-believe GPUs, which a job takes whatever its slots.
    { qconf -sc; echo 'gpu gpu INT <= YES JOB 0 0'; } >complexes.conf
    qconf -Mc complexes.conf
    # No load threshold, or a busy test machine closes the queue. unix_behavior
    # honours a script's #! line instead of handing it to csh.
    qconf -sq | sed -e 's|^qname.*|qname main|' -e 's|^hostlist.*|hostlist localhost|' \
        -e "s|^slots.*|slots $SLOTS|" -e 's|^load_thresholds.*|load_thresholds NONE|' \
        -e 's|^complex_values.*|complex_values gpu=2|' -e 's|^notify.*|notify 00:00:05|' \
        -e 's|^pe_list.*|pe_list smp mpi-2|' -e 's|^shell  *.*|shell /bin/sh|' \
        -e 's|^shell_start_mode.*|shell_start_mode unix_behavior|' >queue.conf
    qconf -Aq queue.conf
}

start() {
    need_loopback_so
    cell publish
    publish DRMAA_LIBRARY_PATH=/usr/lib/gridengine-drmaa/lib/libdrmaa.so.1.0
    [[ -e spool/db/sge ]] || create_cell
    # SGE_ND keeps a daemon in the foreground.
    spawn qmaster env SGE_ND=1 LD_PRELOAD="$LOOPBACK_SO" $BIN/sge_qmaster
    wait_for listening "$PORT"
    wait_for qconf -sh
    qconf -sq main &>/dev/null || create_queue
    spawn execd env SGE_ND=1 LD_PRELOAD="$LOOPBACK_SO" $BIN/sge_execd
    wait_for queue_up
    echo "$PORT" >port
}

stop() {
    # Jobs outlive sge_execd, so delete them first.
    if running execd && [[ -s port ]]; then
        PORT=$(<port); cell export
        qdel -u '*' &>/dev/null || true
        (WAIT_SECONDS=15 wait_for queue_empty) || true
    fi
    halt execd
    halt qmaster KILL  # an orderly shutdown takes 10 seconds
}
