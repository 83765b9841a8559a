# Two Slurm clusters on one machine, with a slurmdbd that enforces limits. `home` is the local one, with a node of 4 CPUs, and
# `other` has one of 8. Both count their jobs from 1. Settings: CLUSTERS_PORT (and the five after it).
# shellcheck shell=bash
source "$RECIPES/slurm.sh"
PACKAGES+=(slurmdbd mariadb-server)
PORT=${CLUSTERS_PORT:-16917}

sql() { mariadb --no-defaults --socket "$DIR/db/socket" -e "$1"; }
node_up() { [[ $(sinfo -hM "$1" -o %t) == *idle* ]]; }
queues_empty() { [[ -z $(squeue -hM all) ]]; }

# start_cluster NAME PORT CPUS HOURS
start_cluster() {
    mkdir -p "$1/state" "$1/spool"
    cat >"$1/slurm.conf" <<CONF
ClusterName=$1
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$2
SlurmdPort=$(($2 + 1))
SlurmUser=root
AuthInfo=socket=$DIR/munge/socket
StateSaveLocation=$DIR/$1/state
SlurmdSpoolDir=$DIR/$1/spool
SlurmctldPidFile=$DIR/$1/slurmctld.pid
SlurmdPidFile=$DIR/$1/slurmd.pid
SlurmctldLogFile=$DIR/$1/slurmctld.log
SlurmdLogFile=$DIR/$1/slurmd.log
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=$PORT
AccountingStoragePass=$DIR/munge/socket
AccountingStorageEnforce=limits,qos
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
MaxArraySize=1000001
MaxJobCount=2000000
ReturnToService=2
KillWait=2
NodeName=$1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$3 RealMemory=$(($3 * 1000))
PartitionName=main Nodes=$1 Default=YES MaxTime=$4:00:00 State=UP
CONF
    local daemon=(env SLURM_CONF="$DIR/$1/slurm.conf" LD_PRELOAD="$LOOPBACK_SO")
    spawn "slurmctld-$1" "${daemon[@]}" slurmctld -D
    wait_for 20 listening "$2"
    spawn "slurmd-$1" "${daemon[@]}" slurmd -D -N "$1"
}

start() {
    need_loopback_so
    mkdir -p munge home
    install -d -o mysql db
    [[ -e munge/key ]] || (umask 077; head -c 128 /dev/urandom >munge/key)
    spawn munged munged --foreground --key-file "$DIR/munge/key" --socket "$DIR/munge/socket" \
        --pid-file "$DIR/munge/pid" --seed-file "$DIR/munge/seed"
    # Nothing in it is worth a wait for the disk.
    local database=(--no-defaults --user=mysql --datadir="$DIR/db/data" --innodb-log-file-size=8M --innodb-flush-method=nosync)
    [[ -d db/data ]] || mariadb-install-db "${database[@]}" --skip-test-db >db.log 2>&1
    spawn mariadbd mariadbd "${database[@]}" --socket="$DIR/db/socket" --bind-address=127.0.0.1 --port=$((PORT + 1)) \
        --skip-name-resolve --innodb-flush-log-at-trx-commit=0
    wait_for 60 sql 'SELECT 1'
    local password
    password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
    sql "CREATE OR REPLACE USER slurm@'127.0.0.1' IDENTIFIED BY '$password'; GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1'"
    (umask 077; cat >home/slurmdbd.conf) <<CONF
AuthInfo=socket=$DIR/munge/socket
DbdHost=localhost
DbdPort=$PORT
SlurmUser=root
PidFile=$DIR/slurmdbd.pid
LogFile=$DIR/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=$((PORT + 1))
StorageUser=slurm
StoragePass=$password
CONF
    publish SLURM_CONF="$DIR/home/slurm.conf"
    wait_for 10 munge -n --socket "$DIR/munge/socket"
    spawn slurmdbd env LD_PRELOAD="$LOOPBACK_SO" slurmdbd -D
    wait_for 60 listening "$PORT"
    start_cluster home $((PORT + 2)) 4 10
    start_cluster other $((PORT + 4)) 8 5
    wait_for 30 node_up home
    wait_for 30 node_up other
    sacctmgr -i add account physics
    sacctmgr -i add user "$JOB_USER" account=physics
}

stop() {
    export SLURM_CONF=$DIR/home/slurm.conf
    local name halting=()
    for name in home other; do
        # Jobs outlive slurmd, so cancel them first.
        ! running "slurmctld-$name" || squeue -hM $name -o %F | grep -xE '[0-9]+' | xargs -r scancel -M $name || true
    done
    ! running slurmctld-other || (wait_for 15 queues_empty) || true
    for name in slurm{d,ctld}-{home,other}; do
        halt "$name" &
        halting+=($!)
    done
    wait "${halting[@]}"
    end_steps
    halt slurmdbd KILL
    halt mariadbd KILL
    halt munged
}
