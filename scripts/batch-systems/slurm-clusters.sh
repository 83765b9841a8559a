# Two Slurm clusters on one machine, with a slurmdbd that enforces limits. `home` is the local one, with a node of 4 CPUs, and
# `other` has one of 8. Both count their jobs from 1. Settings: PORT (and the five after it).
# shellcheck shell=bash
PORT=${PORT:-16917}
source "$RECIPES/slurm.sh"
PACKAGES+=(slurmdbd mariadb-server)

sql() { mariadb --no-defaults --socket "$DIR/db/socket" -e "$1"; }
node_up() { [[ $(sinfo -hM "$1" -o %t) == *idle* ]]; }
queues_empty() { [[ -z $(squeue -hM all) ]]; }

# start_cluster NAME PORT CPUS HOURS
start_cluster() {
    mkdir -p "$1/state" "$1/spool"
    cat >"$1/slurm.conf" <<CONF
$(shared_settings)
ClusterName=$1
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$2
SlurmdPort=$(($2 + 1))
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
MaxArraySize=1000001
MaxJobCount=2000000
NodeName=$1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$3 RealMemory=$(($3 * 1000))
PartitionName=main Nodes=$1 Default=YES MaxTime=$4:00:00 State=UP
CONF
    local daemon=(env SLURM_CONF="$DIR/$1/slurm.conf" LD_PRELOAD="$LOOPBACK_SO")
    spawn "slurmctld-$1" "${daemon[@]}" slurmctld -D
    wait_for listening "$2"
    spawn "slurmd-$1" "${daemon[@]}" slurmd -D -N "$1"
}

start() {
    need_loopback_so
    mkdir -p home
    install -d -o mysql db
    start_munged
    # Nothing in it is worth a wait for the disk.
    local database=(--no-defaults --user=mysql --datadir="$DIR/db/data" --innodb-log-file-size=8M --innodb-flush-method=nosync)
    [[ -d db/data ]] || mariadb-install-db "${database[@]}" --skip-test-db >db.log 2>&1
    spawn mariadbd mariadbd "${database[@]}" --socket="$DIR/db/socket" --bind-address=127.0.0.1 --port=$((PORT + 1)) \
        --skip-name-resolve --innodb-flush-log-at-trx-commit=0
    wait_for sql 'SELECT 1'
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
    spawn slurmdbd env LD_PRELOAD="$LOOPBACK_SO" slurmdbd -D
    wait_for listening "$PORT"
    start_cluster home $((PORT + 2)) 4 10
    start_cluster other $((PORT + 4)) 8 5
    wait_for node_up home
    wait_for node_up other
    sacctmgr -i add account physics
    sacctmgr -i add user "$JOB_USER" account=physics
}

stop() {
    export SLURM_CONF=$DIR/home/slurm.conf
    local name
    for name in home other; do
        # Jobs outlive slurmd, so cancel them first.
        ! running "slurmctld-$name" || squeue -hM $name -o %F | grep -xE '[0-9]+' | xargs -r scancel -M $name || true
    done
    ! running slurmctld-other || (WAIT_SECONDS=15 wait_for queues_empty) || true
    halt_slurm slurm{d,ctld}-{home,other}
    halt slurmdbd KILL
    halt mariadbd KILL
    halt munged
}
