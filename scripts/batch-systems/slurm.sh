# A Slurm on one machine. Its default partition is one node with CPUS CPUs. The partition `nodes` has six more, of two
# types and with make-believe GPUs. Settings: PORT (and the seven after it), CPUS.
# With WORKER_NETNS, the path of a network namespace, the nodes and their jobs are in that. They are then at WORKER_ADDRESS,
# and reach this one at HEAD_ADDRESS. The daemons listen on every address, so start it in a namespace of your own.
# shellcheck shell=bash
PACKAGES=(munge slurmctld slurmd slurm-client)
PORT=${PORT:-16817} CPUS=${CPUS:-16} HEAD_ADDRESS=${HEAD_ADDRESS:-127.0.0.1} WORKER_ADDRESS=${WORKER_ADDRESS:-127.0.0.1}

NODES=(node1 fast{1,2} large{1..4})

nodes_up() { (($(sinfo -Nhp main,nodes -o %t | grep -cxE 'idle|mix|alloc') == ${#NODES[@]})); }

# A slurmstepd leaves its slurmd's session, and can hang on when that stops while a job ends. Ours are
# known by their working directory, which is that of the log.
end_steps() {
    local process
    for process in $(grep -slx slurmstepd /proc/[0-9]*/comm | cut -d/ -f3); do
        [[ $(readlink "/proc/$process/cwd")/ != "$DIR"/* ]] || kill -KILL "$process" 2>/dev/null || true
    done
}
queue_empty() { [[ -z $(squeue -h) ]]; }

# extra_node NAME NUMBER CPUS REST
extra_node() { echo "NodeName=$1 NodeHostname=$1 NodeAddr=$WORKER_ADDRESS Port=$((PORT + 1 + $2)) CPUs=$3 RealMemory=16000 $4"; }

shared_settings() {
    cat <<CONF
SlurmUser=root
AuthInfo=socket=$DIR/munge/socket
# The cgroup plugins want systemd.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
# Hand out single CPUs, not the whole node, and believe NodeName's CPU count.
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
# By default a batch job waits up to 3 seconds for a scheduling pass, and a heterogeneous one 30 for backfill.
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait=2
CONF
}

# A private one, so that the system's key and socket are left alone.
start_munged() {
    mkdir -p munge
    [[ -e munge/key ]] || (umask 077; head -c 128 /dev/urandom >munge/key)
    spawn munged munged --foreground --key-file "$DIR/munge/key" --socket "$DIR/munge/socket" \
        --pid-file "$DIR/munge/pid" --seed-file "$DIR/munge/seed"
    wait_for munge -n --socket "$DIR/munge/socket"
}

# halt_slurm NAME...: these daemons, all at once, and then the steps that they leave.
halt_slurm() {
    local name halting=()
    for name; do
        halt "$name" &
        halting+=($!)
    done
    wait "${halting[@]}"
    end_steps
}

start() {
    [[ -z ${WORKER_NETNS:-} || ! /proc/self/ns/net -ef /proc/1/ns/net ]] || die "WORKER_NETNS needs a namespace around it"
    need_loopback_so
    mkdir -p state "${NODES[@]/#/spool/}"
    # Slurm takes any device for a GPU.
    ln -sf /dev/null gpu0
    ln -sf /dev/zero gpu1
    echo "NodeName=fast[1-2] Name=gpu File=$DIR/gpu[0-1]" >gres.conf
    running slurmctld || cat >slurm.conf <<CONF
$(shared_settings)
ClusterName=test
SlurmctldHost=$(hostname -s)($HEAD_ADDRESS)
SlurmctldPort=$PORT
SlurmdPort=$((PORT + 1))
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool/%n
SlurmctldPidFile=$DIR/slurmctld.pid
SlurmdPidFile=$DIR/slurmd-%n.pid
SlurmctldLogFile=$DIR/slurmctld.log
SlurmdLogFile=$DIR/slurmd-%n.log
# One line per finished job. There is no slurmdbd: use sacct -c, which reads it.
JobCompType=jobcomp/filetxt
JobCompLoc=$DIR/jobcomp.log
NodeName=node1 NodeHostname=$(hostname -s) NodeAddr=$WORKER_ADDRESS CPUs=$CPUS RealMemory=16000 Features=fast,large
PartitionName=main Nodes=node1 Default=YES MaxTime=INFINITE State=UP
GresTypes=gpu
$(for n in 1 2; do extra_node fast$n $n 8 'Features=fast Gres=gpu:2'; done)
$(for n in 1 2 3 4; do extra_node large$n $((n + 2)) 36 Features=large; done)
PartitionName=nodes Nodes=fast[1-2],large[1-4] MaxTime=INFINITE State=UP
# As at many sites, an ordinary account sees only its own jobs.
PrivateData=jobs
# It takes jobs, wide ones too, and never starts them.
PartitionName=closed Nodes=fast[1-2],large[1-4] MaxTime=3:00:00 State=DOWN
CONF
    publish SLURM_CONF="$DIR/slurm.conf" SLURM_JOBCOMP_LOG="$DIR/jobcomp.log" LOOPBACK_SO="$LOOPBACK_SO"

    start_munged
    # Slurm's own NoInAddrAny binds to the host name, which need not be loopback.
    # Note that srun listens too, on all addresses: give it the same preload.
    local head=(env LD_PRELOAD="$LOOPBACK_SO") worker=(env LD_PRELOAD="$LOOPBACK_SO")
    [[ -z ${WORKER_NETNS:-} ]] || head=() worker=(nsenter --net="$WORKER_NETNS")
    spawn slurmctld "${head[@]}" slurmctld -D
    wait_for listening "$PORT"
    local node
    for node in "${NODES[@]}"; do
        spawn "slurmd-$node" "${worker[@]}" slurmd -D -N "$node"
    done
    wait_for nodes_up
}

stop() {
    # Jobs outlive slurmd, so cancel them first.
    if running slurmctld; then
        export SLURM_CONF=$DIR/slurm.conf
        squeue -ho %A | xargs -r scancel || true
        (WAIT_SECONDS=15 wait_for queue_empty) || true
    fi
    halt_slurm "${NODES[@]/#/slurmd-}" slurmctld
    halt munged
}
