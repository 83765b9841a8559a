# A site behind an HTCondor-CE. docs/sites/batch/htcondor-ce.md has the details.
site: example
ces:
  - type: htcondor-ce
    # What each pilot asks for.
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400
    python: python3             # on the worker nodes
    queue: grid                 # of the site's batch system, if its routes read it
    directives:                 # more lines for the submit description
      - +ProjectName = "calorimeter"
    # A CE doesn't say how large its site is. This decides how many pilots may wait there.
    total_cpus: 200
    options:
      host: ce.example.org:9619
      # A SciToken or an IDTOKEN. Whatever renews it can replace the file while the agent runs.
      token_file: ~/.config/dirac-wms/ce.token
      ca_folder: /etc/grid-security/certificates
