# Settings for `dirac-wms serve --config FILE`. docs/reference/server.md describes each, and none is required.
# Those in force here are the defaults, and those behind a `#` are examples.

# MySQL or MariaDB. Here, unlike with --db, the passwords stay off the command line.
# database_url: mysql+pymysql://wms:PASSWORD@db.example.org/jobs
# Without this, the archive lies in the Job DB's database.
# provenance_url: mysql+pymysql://wms:PASSWORD@db.example.org/provenance
ignore_lost_archive: false

# The address that goes into login strings, if it isn't the one that the server listens on.
# public_url: https://wms.example.org
# Behind a proxy that has a certificate from a CA.
# public_fingerprint: none

# For several servers on one database; see docs/operators/scaling.md.
# shared_folder: /shared/dirac-wms
# services: [receiver, matchmaker, monitoring]
duty_lease_seconds: 4
ignore_stopped_servers: false

# Refuse plain HTTP on loopback too.
tls: false

# A certificate from a CA, for browsers. SIGHUP reads these two settings and their files again.
# tls_certificate: /etc/dirac-wms/fullchain.pem
# tls_key: /etc/dirac-wms/key.pem

# What delegated credentials are encrypted with. Servers that share a database need the same key.
# credential_key_file: /etc/dirac-wms/credential.key

# A second port, in plain HTTP so that proxies can cache the pilots' public files.
# files_listen: 0.0.0.0:8643
# files_url: http://wms.example.org:8643

# Or json, which also logs every change of a job.
log_format: text

# How long a sign-in to the portal lasts, unless its token ends sooner.
portal_session_seconds: 43200

# Single sign-on; see docs/operators/sign-on.md.
# issuers:
#   - name: iam
#     url: https://iam.example.org/
#     profile: wlcg
#     audiences: [https://wms.example.org]
#     groups:
#       /atlas/production: production
#       /atlas: atlas

# A pilot that is silent for this long loses its jobs.
lease_seconds: 300

# How often the services look at the database when nothing has woken them.
poll_seconds: 1

# The wait before a job's first retry. It doubles each time.
retry_backoff_seconds: 2

# A job stopped for memory or time is retried with up to this many times what it asked for.
limit_growth: 4

# A campaign is held when this many of its jobs have failed and none has succeeded.
campaign_failure_limit: 10

# A node is quarantined after failing this many jobs in a row, and probed after this long.
quarantine_failures: 5
quarantine_seconds: 600

# Match on cores, memory, disk, GPUs and time alone.
ignore_placement: false

# For fair share, past use counts half as much after this long.
share_half_life_seconds: 86400
# Somebody who was idle is owed their share of the slots for at most this long.
share_catch_up_seconds: 2

# By name, the JDL that a DRMAA template's jobCategory stands for; see docs/users/drmaa.md.
# job_categories:
#   big: Memory = "16GB"; NumberOfProcessors = 8;

# By file pattern or by JobType, a shell command that merges one output; see docs/users/campaigns.md.
# merge_recipes:
#   "*.yoda": xargs -d '\n' yodamerge -o "$DIRAC_WMS_OUTPUT" < "$DIRAC_WMS_INPUT_LIST"

# The sandbox store: a folder, or a storage element with that folder as its spool.
# sandbox_folder: /data/wms/sandboxes
# sandbox_element: north-disk

# For one job's input sandbox, and for its output sandbox.
max_sandbox_mb: 1024

# For each user's stored sandboxes, where 0 is no limit, and exceptions by owner.
sandbox_quota_mb: 102400
# sandbox_quotas_mb:
#   ana: 50000

# How long after its end a job moves to the Provenance DB, and how long its output is kept once it has been fetched.
archive_after_seconds: 604800
sandbox_retention_seconds: 2592000

# Where catalogue files are kept, besides the state folder; see docs/operators/storage.md.
# storage_elements:
#   - name: north-disk
#     url: /data/wms/north
#     sites: [north]
#   - name: grid-disk
#     type: webdav
#     url: davs://webdav.example.org:2880/data/wms
#     token_file: /etc/dirac-wms/storage.token
#     trust_macaroons: false    # true lets pilots reach an XRootD themselves; read the manual first

# For one catalogue file.
max_file_gb: 100

# How many copies of files are made at once, and how long a job waits for a busy site before its data is copied.
max_transfers: 4
replicate_after_seconds: 60

# Beyond these limits, callers are told to come back later; docs/operators/overload.md has them all.
# overload:
#   user_threads: 16
#   user_rate: 5000
#   body_mb: 256

# The servers' Jabber account; docs/operators/jabber.md has the rest.
# jabber:
#   address: wms@chat.example.org
#   password_file: /etc/dirac-wms/jabber.password
