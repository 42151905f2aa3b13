"""Parses the times and durations of filters. Input with several readings raises ValueError instead of being guessed."""

import re
import unicodedata
from collections.abc import Callable
from datetime import date, datetime, time, timedelta

type TimeRange = tuple[float, float]  # the start times of the first and the last call
type TimeResolver = Callable[[TimeRange], float]

_SECONDS_BY_UNIT = {
    unit: seconds
    for units, seconds in (
        ("ms msec msecs millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for unit in units.split()
}
_NUMBER = r"(?:\d{1,15}(?:[.,]\d{1,15})?|\.\d{1,15})"
_DURATION_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+) ?", re.IGNORECASE)
_DURATION = re.compile(rf"(?:{_NUMBER} ?(?:{'|'.join(_SECONDS_BY_UNIT)}) ?)+", re.IGNORECASE)
_EPOCH = re.compile(r"@?(\d{10}(?:\.\d+)?)|(\d{13})")
_DATE = re.compile(r"(?:(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)|(?P<word>today|yesterday))(?:$|t|,? )")
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?::(?P<rest>\d\d(?::\d\d(?:[.,]\d+)?)?)|(?= ?[ap]\.?m))(?: ?(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>z|utc|gmt)? ?(?P<offset>[+-]\d\d(?::?\d\d)?)?"
)
_COMPACT_ISO = re.compile(r"\d{8}t\d{4}\S*")
_DAY_OR_MONTH_FIRST = re.compile(r"\d\d?[-/.]\d\d?(?:[-/.]\d{2,4})?\b")
_END_OF_DAY = time(23, 59, 59, 999_000)  # filters have a resolution of 1 ms
_TIME_EXAMPLES = "10:42, 15m, 2027-01-08 10:42 or 2027-01-08T10:42:00Z"


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, such as "2s", "500 ms" or "1h30m". A number without a unit is in seconds."""
    normalized = _normalize_text(text)
    if re.fullmatch(_NUMBER, normalized):
        normalized += "s"
    if not _DURATION.fullmatch(normalized):
        raise ValueError(f"{text!r} is not a duration; write it like 2s, 500ms or 1m30s")
    seconds = 0.0
    for number, unit in _DURATION_TERM.findall(normalized):
        if unit == "M":
            raise ValueError(f"{text!r} is ambiguous: M may be minutes or months; write m for minutes, or d for days")
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):
            raise ValueError(f"{text!r} is ambiguous: write {number.replace(',', '')} or {number.replace(',', '.')}")
        if unit.lower() not in _SECONDS_BY_UNIT:
            raise ValueError(f"{text!r} has the unknown unit {unit!r}")
        seconds += float(number.replace(",", ".")) * _SECONDS_BY_UNIT[unit.lower()]
    return seconds


def parse_time(text: str, now: float, *, is_end: bool = False) -> TimeResolver:
    """Return a function that gives the timestamp of `text`. Only a clock time without a date depends on the calls.

    is_end: a date without a clock time means the end of that day, not its start.
    """
    normalized = _normalize_text(text)
    age = re.sub(r"^-|(?i: ago)$", "", normalized)
    normalized = normalized.lower()
    if normalized == "now":
        return lambda _: now
    if _DURATION.fullmatch(age):
        timestamp = now - parse_duration(age)
    elif epoch := _EPOCH.fullmatch(normalized):
        timestamp = float(epoch[1]) if epoch[1] else int(epoch[2]) / 1000
    else:
        day, clock = _parse_date_and_clock(text, normalized, date.fromtimestamp(now))
        if day is None:
            assert clock is not None
            return lambda time_range: _find_clock_time(text, clock, time_range)
        if clock is None:
            timestamp = datetime.combine(day, _END_OF_DAY if is_end else time.min).timestamp()
        else:
            timestamp = _get_timestamp(text, datetime.combine(day, clock))
    return lambda _: timestamp


def format_local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(" ", "seconds")


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").split())


def _parse_date_and_clock(text: str, normalized: str, today: date) -> tuple[date | None, time | None]:
    """Return the date and the clock time in `normalized`. At most one of them is None."""
    date_match = _DATE.match(normalized)
    clock_text = normalized[date_match.end() :] if date_match else normalized
    clock_match = _CLOCK.fullmatch(clock_text)
    try:
        if _COMPACT_ISO.fullmatch(normalized):
            moment = datetime.fromisoformat(normalized.upper())
            return moment.date(), moment.timetz()
        if clock_match or (date_match and not clock_text):
            return date_match and _build_date(date_match, today), clock_match and _build_clock(clock_match)
    except ValueError as error:
        raise ValueError(f"{text!r} is not a valid time: {error}") from None
    if re.fullmatch(_NUMBER, normalized):
        cause = "is ambiguous: it may be a clock time, a date or an age"
    elif _DAY_OR_MONTH_FIRST.match(normalized):
        cause = "is ambiguous: a date must begin with the year, then the month"
    elif (clock_match := _CLOCK.match(clock_text)) and clock_text[clock_match.end() :].isalpha():
        cause = "has an ambiguous time zone name: use UTC or an offset such as +02:00"
    else:
        cause = "is not a time"
    raise ValueError(f"{text!r} {cause}; write it like {_TIME_EXAMPLES}")


def _build_date(match: re.Match[str], today: date) -> date:
    if match["word"]:
        return today - timedelta(days=match["word"] == "yesterday")
    if not 1900 < int(match["year"]) < 9999:
        raise ValueError(f"the year {match['year']} is out of range")
    return date(int(match["year"]), int(match["month"]), int(match["day"]))


def _build_clock(match: re.Match[str]) -> time:
    hour = int(match["hour"])
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be in 1..12")
        hour = hour % 12 + 12 * (match["half"] == "p")
    offset = match["offset"] or ("Z" if match["zone"] else "")
    if hour == 24 and not (match["rest"] or "").strip("0:."):  # fromisoformat would return the start of the day
        return time.fromisoformat(f"{_END_OF_DAY}{offset}")
    return time.fromisoformat(f"{hour:02}:{match['rest'] or '00'}{offset}")


def _get_timestamp(text: str, moment: datetime) -> float:
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise ValueError(
            f"{text!r} is ambiguous: daylight saving time repeats or skips it on {moment.date()}; "
            "add an offset such as +02:00"
        )
    return moment.timestamp()


def _find_clock_time(text: str, clock: time, time_range: TimeRange) -> float:
    """Return the only occurrence of `clock` in `time_range`, or else the nearest one on a day that has calls."""
    first, last = time_range
    first_day, last_day = (datetime.fromtimestamp(timestamp, clock.tzinfo).date() for timestamp in time_range)
    day_count = min((last_day - first_day).days + 1, 4)  # four days contain two occurrences
    moments = [datetime.combine(first_day + timedelta(days=index), clock) for index in range(day_count)]

    def get_distance(moment: datetime) -> float:
        return max(first - moment.timestamp(), moment.timestamp() - last, 0)

    if len(matches := [moment for moment in moments if not get_distance(moment)]) > 1:
        raise ValueError(
            f"{text!r} is ambiguous: the calls span {first_day} to {last_day}; "
            f"add the date, as in '{matches[0].date()} {text.strip()}'"
        )
    return _get_timestamp(text, min(moments, key=get_distance))
