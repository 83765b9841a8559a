# A Slurm cluster, for `dirac-wms agent --config FILE`. Only `type` is needed. docs/reference/agent.md describes each
# setting, and agent.yaml has those that a local CE shares.
site: cluster.example.org

ces:
  - name: short
    type: slurm
    mode: pilot
    queue: short                  # the partition; default: Slurm's default one
    account: physics              # the one that is charged
    directives: [--qos=normal]    # each becomes an #SBATCH line

    # One pilot.
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 14400       # its wall time; default: a day, or Slurm's limit if that is less
    max_idle_seconds: 300

    shell: /bin/bash -l           # a login shell has `module`
    setup: |
      module load python/3.11
      export TMPDIR=/scratch/$SLURM_JOB_ID
    python: python3
    relay: false                  # true, HOST or HOST:PORT if workers reach only this machine; see docs/sites/relay.md

    # How hard to push.
    max_queued_ratio: 0.3         # unavailable once queued jobs / total CPUs reaches this
    total_cpus: 0                 # 0 asks Slurm
    max_queued_pilots: 50
    max_pilots: 1000              # queued and running
    submissions_per_minute: 60
    max_commands: 4
    command_timeout_seconds: 60
    poll_seconds: 30
    event_log: /var/log/slurm/jobcomp.log  # default: JobCompLoc, if it is a text file that can be read here

  # Another shape of pilot, on a cluster that shares no disk with the agent.
  - name: gpu
    type: slurm
    queue: gpu
    gpus: 1
    ssh: ana@login.example.org    # with a key that needs no prompt
    ssh_options: [Port=2222]
    # ssh_socket: ~/.ssh/cluster.sock  # where logins need a second factor: a connection that you open
    work_folder: ~/.dirac-wms/jobs  # over there, and visible to the workers
    environment:                  # for Slurm's commands, and not for jobs
      SLURM_CONF: /etc/slurm/slurm.conf
    # run_as: pilots              # run the commands as this account, through sudo
    # options: {}                 # those of one type only; Slurm has none
    # node_types:                 # for direct mode; a selector is a --constraint
    #   fast: {nodes: 16, cores: 64, selector: epyc}
