# Pilots that run as jobs of another dirac-wms server. docs/sites/batch/grid.md has the details.
site: partner
ces:
  - type: grid
    # What each pilot asks for. It has to fit in a pilot of the other side.
    slots: 4
    memory_mb: 8000
    lifetime_seconds: 14400
    python: python3             # on the other side's worker nodes
    # One site of the other server. Without this, any.
    queue: north
    directives:
      - Tags = {"cvmfs"}
    # The share that was agreed, against which waiting pilots are counted.
    total_cpus: 200
    options:
      # What `dirac-wms token create NAME --login` printed there, with mode 0600.
      login_file: ~/.config/dirac-wms/partner.login
