# A set of start-up files for `dirac-wms pilots publish`, or the agent's `pilot_files`. See docs/sites/startup.md.
files:
  - {path: check-node.sh, kind: exec}       # runs once, before the first job
  - {path: caches.sh, kind: wrapper}        # is sourced before each payload
attributes:
  GLIDEIN_Max_Idle: 600
