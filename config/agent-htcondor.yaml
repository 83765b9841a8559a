# An agent on an HTCondor access point: `dirac-wms agent --config FILE`. See docs/sites/batch/htcondor.md.
site: pool.example.org

ces:
  - type: htcondor

    # What each pilot asks for.
    slots: 8
    memory_mb: 16000
    disk_mb: 40000
    lifetime_seconds: 86400

    account: group_physics    # accounting_group
    queue: long               # HTCondor has no queues, so this only sets an attribute
    directives:               # more lines for the submit description
      - requirements = OpSysMajorVer == 9
      - +ProjectName = "calorimeter"

    python: python3           # on the worker nodes, 3.9 or newer
    max_queued_pilots: 20

    options:
      transfer_files: true          # worker nodes need no shared file system
      queue_attribute: BatchQueue   # the job attribute that holds `queue`
      max_log_kb: 16384             # the job event log is rotated at this size
