"""The commands' exit codes. Users' scripts depend on them."""

OK = 0
JOB_FAILED = 1
REFUSED = 2
UNREACHABLE = 3


def after_signal(number: int) -> int:
    """What a shell reports for a program that this signal ended."""
    return 128 + number
