# An agent on a PBS Pro or OpenPBS login node: `dirac-wms agent --config FILE`.
# docs/sites/batch/pbs.md describes this type of CE, and docs/reference/agent.md the settings that all types share.

site: cluster.example.org

ces:
  - type: pbs
    queue: main               # or QUEUE@SERVER; default: the server's own
    account: physics          # -A

    # One pilot: -l select=1:ncpus=8:mem=16000mb -l walltime=24:00:00
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400

    directives:               # without #PBS; one replaces ours for the same option or resource
      - -P lattice
    setup: module load python # runs before the pilot
    total_cpus: 2048          # behind the queue; default: its nodes in pbsnodes

  - name: parallel            # whole jobs, which may ask for groups of nodes
    type: pbs
    mode: direct
    queue: long
    node_types:
      fast: {nodes: 32, cores: 64, selector: model=genoa}  # resources for the chunk
      bigmem: {nodes: 4, cores: 32}                        # bigmem=true
