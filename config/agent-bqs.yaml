# An agent on a BQS login node: `dirac-wms agent --config FILE`.
# docs/batch/custom.md describes this type of CE, and docs/agent.md the settings that all types share.

site: cluster.example.org

ces:
  # This profile has never met a real BQS. Try it with `dirac-wms doctor` first.
  - type: bqs
    queue: main               # -q
    slots: 1                  # the profile can't ask for cores
    memory_mb: 2000           # -l M=2000MB
    lifetime_seconds: 86400   # the pilot leaves by then; BQS has no wall-time limit

    directives:               # without the prefix
      - -l T=2000000          # CPU time, in the site's own unit
      - -l platform=LINUX

    options:                  # any of the custom type's, each replacing the profile's
      running_states: [RUNNING]
