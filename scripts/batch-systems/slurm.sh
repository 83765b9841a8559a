# A one-node Slurm. Settings: PORT (and PORT+1), CPUS.
# shellcheck shell=bash
PACKAGES=(munge slurmctld slurmd slurm-client)
PORT=${PORT:-16817} CPUS=${CPUS:-16}

node_up() { [[ $(sinfo -hp main -o %t) =~ ^(idle|mix|alloc)$ ]]; }
queue_empty() { [[ -z $(squeue -h) ]]; }

start() {
    need_loopback_so
    mkdir -p state spool munge
    [[ -e munge/key ]] || (umask 077; head -c 128 /dev/urandom >munge/key)
    running slurmctld || cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$PORT
SlurmdPort=$((PORT + 1))
SlurmUser=root
# A private munged, so that the system's key and socket are left alone.
AuthInfo=socket=$DIR/munge/socket
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool
SlurmctldPidFile=$DIR/slurmctld.pid
SlurmdPidFile=$DIR/slurmd.pid
SlurmctldLogFile=$DIR/slurmctld.log
SlurmdLogFile=$DIR/slurmd.log
# One line per finished job. There is no slurmdbd: use sacct -c, which reads it.
JobCompType=jobcomp/filetxt
JobCompLoc=$DIR/jobcomp.log
# The cgroup plugins want systemd.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
# Hand out single CPUs, not the whole node, and believe NodeName's CPU count.
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
# By default a batch job waits up to 3 seconds for a scheduling pass.
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
KillWait=2
NodeName=node1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$CPUS RealMemory=16000 Features=fast,large
PartitionName=main Nodes=node1 Default=YES MaxTime=INFINITE State=UP
# It takes jobs, wide ones too, and never starts them: its nodes are powered down, and exist only here.
NodeName=fast[1-2] CPUs=8 RealMemory=16000 Features=fast State=CLOUD
NodeName=large[1-4] CPUs=36 RealMemory=16000 Features=large State=CLOUD
PrivateData=cloud
PartitionName=closed Nodes=fast[1-2],large[1-4] MaxTime=3:00:00 State=DOWN
CONF
    publish SLURM_CONF="$DIR/slurm.conf" SLURM_JOBCOMP_LOG="$DIR/jobcomp.log"

    spawn munged munged --foreground --key-file "$DIR/munge/key" --socket "$DIR/munge/socket" \
        --pid-file "$DIR/munge/pid" --seed-file "$DIR/munge/seed"
    wait_for 10 munge -n --socket "$DIR/munge/socket"
    # Slurm's own NoInAddrAny binds to the host name, which need not be loopback.
    # Note that srun listens too, on all addresses: give it the same preload.
    spawn slurmctld env LD_PRELOAD="$LOOPBACK_SO" slurmctld -D
    wait_for 20 listening "$PORT"
    spawn slurmd env LD_PRELOAD="$LOOPBACK_SO" slurmd -D -N node1
    wait_for 30 node_up
}

stop() {
    # Jobs outlive slurmd, so cancel them first.
    if running slurmctld; then
        export SLURM_CONF=$DIR/slurm.conf
        squeue -ho %A | xargs -r scancel || true
        (wait_for 15 queue_empty) || true
    fi
    halt slurmd; halt slurmctld; halt munged
}
