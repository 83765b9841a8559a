# An agent on an LSF login node: `dirac-wms agent --config FILE`.
# docs/sites/batch/lsf.md describes this type of CE, and docs/reference/agent.md the settings that all types share.

site: cluster.example.org

ces:
  - type: lsf
    queue: main               # default: LSF's own
    account: physics          # -P

    # One pilot: -n 8 -R "span[hosts=1] rusage[mem=16000MB]" -M 16000MB -W 24:00
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400

    directives:               # without #BSUB; one replaces ours for the same option, but -R adds to ours
      - -L /bin/bash          # jobs inherit no variables, so a login shell provides `module`
    setup: module load python # runs before the pilot
    total_cpus: 2048          # behind the queue; default: its hosts in bhosts

    options:
      script_as_argument: false  # true where bsub wants a file name and reads its directives

  - name: parallel            # whole jobs, which may ask for groups of nodes
    type: lsf
    mode: direct
    queue: long
    node_types:
      fast: {nodes: 32, cores: 64, selector: model==Genoa}  # goes in select[...]
      bigmem: {nodes: 4, cores: 32}                         # the Boolean resource bigmem
