"""DRMAA's constants. Which are bytes and which are text is as in PyPI's `drmaa`."""

import locale

ENCODING = locale.getpreferredencoding()

# The C binding's buffers. No value is cut to them here.
ATTR_BUFFER = CONTACT_BUFFER = DRM_SYSTEM_BUFFER = DRMAA_IMPLEMENTATION_BUFFER = 1024
ERROR_STRING_BUFFER = JOBNAME_BUFFER = 1024
SIGNAL_BUFFER = 32
NO_MORE_ELEMENTS = 25

TIMEOUT_WAIT_FOREVER, TIMEOUT_NO_WAIT = -1, 0
JOB_IDS_SESSION_ALL, JOB_IDS_SESSION_ANY = b"DRMAA_JOB_IDS_SESSION_ALL", b"DRMAA_JOB_IDS_SESSION_ANY"
SUBMISSION_STATE_HOLD, SUBMISSION_STATE_ACTIVE = "drmaa_hold", "drmaa_active"
PLACEHOLDER_HD, PLACEHOLDER_WD, PLACEHOLDER_INCR = b"$drmaa_hd_ph$", b"$drmaa_wd_ph$", b"$drmaa_incr_ph$"

# What runs, and how it is placed
REMOTE_COMMAND, V_ARGV, V_ENV = b"drmaa_remote_command", b"drmaa_v_argv", b"drmaa_v_env"
JOB_NAME, JS_STATE = b"drmaa_job_name", b"drmaa_js_state"
JOB_CATEGORY, NATIVE_SPECIFICATION = b"drmaa_job_category", b"drmaa_native_specification"
V_EMAIL, BLOCK_EMAIL = b"drmaa_v_email", b"drmaa_block_email"
# Its files
WD, JOIN_FILES, TRANSFER_FILES = b"drmaa_wd", b"drmaa_join_files", b"drmaa_transfer_files"
INPUT_PATH, OUTPUT_PATH, ERROR_PATH = b"drmaa_input_path", b"drmaa_output_path", b"drmaa_error_path"
# Its times
START_TIME, DEADLINE_TIME = b"drmaa_start_time", b"drmaa_deadline_time"
WCT_HLIMIT, WCT_SLIMIT = b"drmaa_wct_hlimit", b"drmaa_wct_slimit"
DURATION_HLIMIT, DURATION_SLIMIT = b"drmaa_duration_hlimit", b"drmaa_duration_slimit"


class JobState:
    UNDETERMINED = "undetermined"
    QUEUED_ACTIVE, RUNNING, DONE, FAILED = "queued_active", "running", "done", "failed"
    USER_ON_HOLD, USER_SUSPENDED = "user_on_hold", "user_suspended"
    SYSTEM_ON_HOLD, SYSTEM_SUSPENDED = "system_on_hold", "system_suspended"
    USER_SYSTEM_ON_HOLD, USER_SYSTEM_SUSPENDED = "user_system_on_hold", "user_system_suspended"


class JobControlAction:
    SUSPEND, RESUME, HOLD, RELEASE, TERMINATE = "suspend", "resume", "hold", "release", "terminate"


class JobSubmissionState:
    HOLD_STATE, ACTIVE_STATE = SUBMISSION_STATE_HOLD, SUBMISSION_STATE_ACTIVE


# In the C binding, the high digit is the stage, and the low one says who keeps the job there.
_STAGES = (
    (JobState.UNDETERMINED,),
    (JobState.QUEUED_ACTIVE, JobState.SYSTEM_ON_HOLD, JobState.USER_ON_HOLD, JobState.USER_SYSTEM_ON_HOLD),
    (JobState.RUNNING, JobState.SYSTEM_SUSPENDED, JobState.USER_SUSPENDED, JobState.USER_SYSTEM_SUSPENDED),
    (JobState.DONE,),
    (JobState.FAILED,),
)
_STATES = {16 * high + low: state for high, stage in enumerate(_STAGES) for low, state in enumerate(stage)}
_ACTIONS = ("suspend", "resume", "hold", "release", "terminate")


def job_state(code: int) -> str:
    return _STATES[code]


def status_to_string(status: int) -> str:
    return job_state(status)


def control_action_to_string(code: int) -> str:
    return _ACTIONS[code]


def string_to_control_action(operation: str) -> int:
    return _ACTIONS.index(operation)


def submission_state(code: int) -> str:
    return (SUBMISSION_STATE_HOLD, SUBMISSION_STATE_ACTIVE)[code]
