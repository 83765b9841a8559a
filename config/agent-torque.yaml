# An agent on a Torque login node: `dirac-wms agent --config FILE`.
# docs/sites/batch/torque.md describes this type of CE, and docs/reference/agent.md the settings that all types share.

site: cluster.example.org

ces:
  - type: torque
    queue: main               # or QUEUE@SERVER; default: the server's own
    account: physics          # -A

    # One pilot: -l nodes=1:ppn=8 -l mem=16000mb -l walltime=24:00:00
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400

    directives:               # without #PBS; one replaces ours for the same option or resource
      - -l file=50gb
    setup: module load python # runs before the pilot
    total_cpus: 2048          # behind the queue; default: its nodes in pbsnodes

  - name: parallel            # whole jobs, which may ask for groups of nodes
    type: torque
    mode: direct
    queue: long
    node_types:
      large: {nodes: 32, cores: 64, selector: "fast:bigmem"}  # node properties
      slow: {nodes: 4, cores: 32}                             # the property slow
