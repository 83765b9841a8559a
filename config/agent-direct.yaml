# An agent for a cluster whose workers have no network: `dirac-wms agent --config FILE`. See docs/sites/direct.md.
site: cluster.example.org

ces:
  - type: slurm
    mode: direct

    # On a file system that the workers see under the same path. Only the agent may write in it.
    spool: /shared/dirac-wms/spool

    # The most that one job may have. Each batch job asks only for what its own job needs.
    slots: 64
    memory_mb: 256000
    lifetime_seconds: 172800

    queue: long
    python: python3           # on the worker nodes, 3.9 or newer

    node_types:               # what a job's NodeGroups can ask for
      fat: {nodes: 4, cores: 64, selector: bigmem}
      thin: {nodes: 120, cores: 32}

    # Runs each owner's jobs as their own Unix account, through sudo, and takes no one else's.
    # account_map: /etc/dirac-wms/accounts

    # The agent may be away for this long before its jobs are given to other sites.
    lease_seconds: 86400
