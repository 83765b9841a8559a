# An agent on a batch system that has no adapter of its own: `dirac-wms agent --config FILE`.
# docs/sites/batch/custom.md describes this type of CE, and docs/reference/agent.md the settings that all types share.

site: cluster.example.org

ces:
  # This one describes LSF, as a pattern to follow.
  - type: custom
    queue: main
    account: physics
    slots: 8
    memory_mb: 16000
    lifetime_seconds: 86400
    node_types:
      bigmem: {nodes: 4, cores: 32}

    options:
      # Commands are lists of words, and no shell reads them. Without {script}, the script is on stdin.
      submit: [bsub]
      submit_pattern: '^Job <(?P<id>\d+)> is submitted'

      # Each template is a directive, and is left out when a value in it is empty or 0.
      prefix: "#BSUB"
      templates:
        - -J {name}
        - -o {log}
        - -rn
        - -env none
        - -q {queue}
        - -P {account}
        - -n {cores}
        - -R "{node_groups}"
        - -M {memory_mb}MB
        - -gpu num={gpus}
        - -W {minutes}
      # The pieces of one group of nodes, each left out in the same way. A literal brace is written twice.
      node_group: ["{cores}*{{", "select[{selector}] ", "span[ptile={processes}]", "}}"]
      node_group_separator: " + "

      # One command lists all jobs. A job that it leaves out is gone, and one in an unlisted state is alive.
      status: [bjobs, -a, -u, "{users}", -noheader, -o, "jobid job_name stat exit_code delimiter='|'"]
      status_pattern: '^(?P<id>\d+)\|(?P<name>.*)\|(?P<state>\w+)\|(?P<exit_code>.*)$'
      queued_states: [PEND, PSUSP]
      running_states: [RUN, USUSP, SSUSP]
      exited_states: [DONE, EXIT]           # ended, with an exit code to believe
      no_jobs_pattern: No (\w+ )?job found  # excuses an exit code other than 0
      failure_pattern: LSF is down          # a failure, whatever the exit code

      cancel: [bkill, "{ids}"]
      gone_pattern: already finished|No matching job

      # For availability: the number of matches, or the sum of the group `count`.
      queued: [bjobs, -u, all, -q, "{queue}", -noheader, -o, stat]
      queued_pattern: ^PEND
      cpus: [bhosts, -w]
      cpus_pattern: '^\S+ +(?:ok|closed_Full) +\S+ +(?P<count>\d+)'
