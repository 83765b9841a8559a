"""Fixed limits on input. Each is far above real use, and input beyond one is refused at once."""

MB = 1024 * 1024

JDL_BYTES = 16 * MB
JDL_NESTING = 100
SUBJOBS = 1_000_000
# The values of a combined split, or the nodes of a collection or DAG in which one is split.
BLOCKS = 1000
# The default of MaxSubjobs. A campaign that grows takes so many ids at once.
GROWING_SUBJOBS = 100_000
# In one campaign, and the campaigns of one sample.
EVENTS = 10**15
SAMPLE_PARTS = 200
# The catalogue files that one job reads or writes, and that one campaign is split over.
JOB_FILES = 100_000
CAMPAIGN_FILES = 1_000_000
# The names and globs in one job's OutputData, which one transaction claims.
OUTPUT_ENTRIES = 1000
# A file's metadata. A text in it has at most NAME_CHARACTERS.
METADATA_KEYS = 100
METADATA_KEY_CHARACTERS = 64
# Files times keys, for one change of metadata or one job's output, and for one upload.
METADATA_VALUES = 200_000
UPLOAD_METADATA_VALUES = 5_000_000
# Patterns wait for an upload until its client has been silent for this long.
UPLOAD_SILENCE_SECONDS = 60
# The default for one job's input or output sandbox. The server's `max_sandbox_mb` changes it.
SANDBOX_BYTES = 1024 * MB
# A JSON or XML-RPC request, which has room for the largest JDL with its escapes.
REQUEST_BYTES = 64 * MB
# Owners, groups, sites, CEs, request ids, JobName, JobGroup and JobType.
NAME_CHARACTERS = 255
# All that `modify` has set on one job. It is in the job's row, and rows are read by the thousand.
CHANGES_BYTES = 16 * 1024
# The rows in one reply. Longer lists come in pages.
PAGE_ROWS = 10_000
# Cores, GPUs, megabytes, seconds and retry counts, so that each fits XML-RPC's integers.
QUANTITY = 2**31 - 1
# For one evaluation of a job's Requirements and Rank, or of one policy, and for the process that does it.
EXPRESSION_CPU_SECONDS = 0.1
EXPRESSION_BYTES = 1024 * MB
# What is kept of a pilot's or an agent's message.
MESSAGE_CHARACTERS = 1000
