# Settings for `dirac-wms agent --config FILE`. All are optional, and docs/reference/agent.md describes them.
# `--set ces.0.slots=8` overrides one. The server's address and the token come from `dirac-wms login`.

# Jobs name it in Site and BannedSites. An agent's token must allow it. Default: the host name.
site: lab.example.org

# jabber: {address: north@chat.example.org, password_file: ~/jabber.password, server: wms@chat.example.org}
# pilot_files: pilot-files   # the site's start-up files, published when the agent starts; see docs/sites/startup.md
log_format: text            # or json

ces:
  - name: desktop           # a job reaches it as CEName = "lab.example.org/desktop"; default: the type
    type: local             # this machine

    # What the pilot shares out among jobs. Default: all that the agent's account may use.
    slots: 4                # cores
    memory_mb: 8000
    disk_mb: 50000          # default: what is free in `scratch`
    gpus: 0                 # default: those in CUDA_VISIBLE_DEVICES, else every NVIDIA device

    # What jobs can ask for.
    tags: [cvmfs]           # Tags = {"cvmfs"}
    platform: EL9           # Platform = "EL9"; default: such as Linux_x86_64
    attributes:             # Requirements = other.HasGeant4 && other.Floor == 2
      HasGeant4: true
      Floor: 2

    storage_elements: []    # the server's names of those that are close to this CE
    copy_commands:          # by URL scheme; these add to the usual ones
      davs: [gfal-copy, -f, "{source}", "{target}"]

    start: ImageSize <= 8000 * 1024   # which jobs may start here
    preempt: ImageSize > 8000 * 1024  # when a running one is evicted
    banned_users: []
    isolation: {trusted_owners: []}   # jobs are confined, except for theirs and your own; see docs/sites/isolation.md
    shared_file_systems:              # where jobs may work in place; default: this whole machine
      - {name: lab, paths: [/data, "/scratch/{owner}"], hosts: ["desk*"]}

    scratch: /var/tmp       # where jobs' folders go, best on a local disk; default: TMPDIR
    python: python3         # runs the pilot, and must be 3.9 or newer; default: the agent's own
    cache_mb: 2048          # input sandboxes kept for later jobs

    proxies: []             # that cache the start-up files, such as [http://squid.example.org:3128]
    files_cache: /var/tmp   # where a worker keeps those files between pilots; default: `scratch`
    script_timeout_seconds: 600  # for each validation script
    failure_hold_seconds: 1200   # a pilot that fails validation keeps its slot for this long

    max_idle_seconds: 1200  # a pilot with no work leaves after this
    lifetime_seconds: 0     # a pilot hands its jobs back and leaves by then; 0 is never
    job_max_seconds: 0      # it starts no job this close to the end of its life
    give_up_seconds: 14400  # a pilot that can't reach the server stops its jobs after this
    kill_grace_seconds: 5   # between TERM and KILL when a job is stopped
