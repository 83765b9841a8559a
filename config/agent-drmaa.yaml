# An agent that submits through a DRMAA 1.0 library: `dirac-wms agent --config FILE`.
# It needs `pip install 'dirac-wms[drmaa]'`. See docs/sites/batch/drmaa.md.
site: cluster.example.org

ces:
  - type: drmaa

    # What each pilot asks for.
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400

    queue: long.q
    account: physics
    directives:               # added to the native specification
      - -P calorimeter

    python: python3           # on the worker nodes, 3.9 or newer
    total_cpus: 512           # DRMAA can't count them
    environment:              # for the library
      SGE_ROOT: /opt/sge

    options:
      library: /opt/sge/lib/lx-amd64/libdrmaa.so

      # Parts of the native specification. These are the defaults, for Grid Engine; `none` leaves one out.
      always: -r n
      cores: -pe smp {cores}
      memory: -l h_vmem={memory_per_core_mb}M     # or {memory_mb}
      gpus: -l gpu={gpus}
      queue: -q {queue}
      account: -A {account}
      wall_time: -l h_rt={seconds}                # or {minutes} or {hms}; `none` uses DRMAA's own attribute
