# An agent on a BQS login node: `dirac-wms agent --config FILE`.
# docs/sites/batch/custom.md describes this type of CE, and docs/reference/agent.md the settings that all types share.

site: cluster.example.org

ces:
  # This profile has never met a real BQS. Try it with `dirac-wms doctor` first.
  - type: bqs
    queue: main               # -q
    slots: 1                  # more make a parallel job: -l proc=N,machine=1
    memory_mb: 2000           # -l M=2000MB
    lifetime_seconds: 86400   # the pilot leaves by then, and -l T= follows from it

    directives:               # without the prefix
      - -l platform=LINUX

    options:                  # any of the custom type's, each replacing the profile's
      units_per_second: 35    # of CPU time, on the site's fastest workers
