# A site behind an ARC CE. docs/sites/batch/arc.md has the details.
site: example
ces:
  - type: arc
    # What each pilot asks for.
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400
    python: python3             # on the worker nodes
    queue: grid
    directives:
      - (runtimeenvironment = "ENV/LRMS-SCRATCH")
    # The CE surveys its queue only once a minute.
    poll_seconds: 60
    options:
      url: https://ce.example.org:443/arex
      ca_folder: /etc/grid-security/certificates
      # One of these two. Whatever renews it can replace the file while the agent runs.
      proxy: ~/.globus/pilot.proxy
      # token_file: ~/.config/dirac-wms/arc.token
