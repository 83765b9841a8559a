"""DRMAA's partial timestamps and time limits."""

import re
from datetime import UTC, datetime, timedelta, timezone

from dirac_wms.core.limits import QUANTITY
from dirac_wms.drmaa.errors import InvalidAttributeFormatException, InvalidAttributeValueException

_FORM = "[[[[CC]YY/]MM/]DD] hh:mm[:ss] [{-|+}UU:uu]"
_STAMP = re.compile(
    r"(?:(?:(?:(\d\d|\d{4})/)?(\d\d?)/)?(\d\d?) +)?(\d\d?):(\d\d)(?::(\d\d))?(?: *([-+])(\d\d?):([0-5]\d))?",
    re.ASCII,
)
_LIMIT = re.compile(r"\d{1,20}(?::\d{1,20}){0,2}", re.ASCII)
# The next 29 February may be eight years away.
_TRIES = 13
_LAST_SECOND = 2**33


def moment(name: str, text: str, now: float) -> int:
    """In seconds since 1970. A day, month or year that is left out is the first that hasn't passed."""
    found = _STAMP.fullmatch(text.strip())
    if not found:
        raise InvalidAttributeFormatException(f"{name} must have the form {_FORM}, unlike {text[:100]!r}")
    year, month, day, hour, minute, second, sign, zone_hours, zone_minutes = found.groups("")
    wrong = InvalidAttributeValueException(f"{name} is {text!r}, and there is no such time")
    offset = timedelta(hours=int(zone_hours or 0), minutes=int(zone_minutes or 0))
    if offset > timedelta(hours=14) or int(second or 0) > 61:
        raise wrong
    zone = timezone(-offset if sign == "-" else offset) if sign else None
    today = datetime.fromtimestamp(now, UTC).astimezone(zone).date()
    if year:
        dates = [(int(year) + (today.year // 100 * 100 if len(year) == 2 else 0), int(month), int(day))]
    elif month:
        dates = [(today.year + ahead, int(month), int(day)) for ahead in range(_TRIES)]
    elif day:
        months = (divmod(today.month - 1 + ahead, 12) for ahead in range(_TRIES))
        dates = [(today.year + years, number + 1, int(day)) for years, number in months]
    else:
        dates = [(today + timedelta(ahead)).timetuple()[:3] for ahead in range(2)]
    for date in dates:
        try:
            seconds = int(datetime(*date, int(hour), int(minute), tzinfo=zone).timestamp()) + int(second or 0)
        except ValueError:
            continue
        if (year or seconds >= int(now)) and seconds <= _LAST_SECOND:
            # In JDL, 0 is no setting.
            return max(1, seconds)
    raise wrong


def limit_seconds(name: str, value: object) -> int:
    """From a number, or from text of the form [[h:]m:]s."""
    if isinstance(value, str):
        if not _LIMIT.fullmatch(value.strip()):
            raise InvalidAttributeFormatException(f"{name} must be seconds or h:m:s, unlike {value[:100]!r}")
        value = sum(int(part) * 60**power for power, part in enumerate(reversed(value.split(":"))))
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= QUANTITY:
        raise InvalidAttributeValueException(f"{name} must be 0 to {QUANTITY} seconds, not {value!r:.100}")
    return -int(-value // 1)
