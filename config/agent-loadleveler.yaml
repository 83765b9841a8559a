# An agent on a LoadLeveler login node: `dirac-wms agent --config FILE`.
# docs/sites/batch/loadleveler.md describes this type of CE, and docs/reference/agent.md the settings that all types share.

site: cluster.example.org

ces:
  - type: loadleveler
    queue: main               # class
    account: physics          # account_no

    # One pilot: resources = ConsumableCpus(8) ConsumableMemory(16000 mb), wall_clock_limit = 24:00:00
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400

    directives:               # without "# @"; one replaces ours for the same keyword
      - node_usage = shared
      - "@group = lattice @comment = grid pilot"  # DRMAA's native form works too
    setup: module load python # runs before the pilot
    total_cpus: 2048          # behind the class; default: every machine in llstatus

    options:
      gpu_resource: GPUs      # the site's name for that consumable resource

  - name: parallel            # whole jobs, which may ask for one group of nodes
    type: loadleveler
    mode: direct
    queue: long
    node_types:
      large: {nodes: 32, cores: 64, selector: '(Feature == "fast") && (Feature == "bigmem")'}
      slow: {nodes: 4, cores: 32}  # (Feature == "slow")
