# An agent on a Grid Engine submit host: `dirac-wms agent --config FILE`. See docs/sites/batch/sge.md.
site: cluster.example.org

ces:
  - type: sge

    # What each pilot asks for.
    slots: 8
    memory_mb: 16000          # in all; Grid Engine is asked for 2000M a slot
    lifetime_seconds: 86400

    queue: long.q
    account: physics          # -A
    directives:               # more options for qsub
      - -P calorimeter

    python: python3           # on the worker nodes, 3.9 or newer
    environment:              # for qsub, qstat and qdel, if the agent's own lacks them
      SGE_ROOT: /opt/sge
      SGE_CELL: default

    node_types:               # what jobs on several nodes can ask for
      intel: {nodes: 16, cores: 32, selector: arch=lx-amd64}

    options:
      parallel_environment: smp             # keeps a job on one node; see `qconf -spl`
      node_environment: mpi-{processes}     # a fixed number of slots a node; leave out if there is none
      memory_resource: h_vmem               # see `qconf -sc`
      gpu_resource: gpu
