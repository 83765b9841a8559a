# A site behind a Globus GRAM5 gatekeeper. docs/sites/batch/gram.md has the details.
site: example
ces:
  - type: gram
    # What each pilot asks for.
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400
    python: python3             # on the worker nodes
    queue: long
    account: physics            # RSL's project
    directives:
      - (host_count = 1)        # says how `slots` are granted: this queue gives whole nodes
    # GRAM doesn't tell how large the cluster is.
    total_cpus: 400
    options:
      contact: gatekeeper.example.org:2119/jobmanager-pbs
      proxy: ~/.globus/pilot.proxy
      ca_folder: /etc/grid-security/certificates
      # The gatekeeper fetches each pilot from here, so a firewall must let it in.
      stage_host: agent.example.org
      stage_ports: [20000, 20010]
