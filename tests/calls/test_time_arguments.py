import time
from datetime import datetime

import pytest

from mcp_audit.history.time_arguments import parse_duration, parse_time


def to_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


NOW = to_timestamp("2027-01-10T12:00+01:00")


@pytest.fixture(autouse=True)
def central_european_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def resolve_time(text, first="2027-01-08T09:00", last="2027-01-08T11:00", **options):
    return parse_time(text, NOW, **options)((to_timestamp(first), to_timestamp(last)))


@pytest.mark.parametrize(
    "text",
    [
        *("10:42", " 10:42:00 ", "10:42\u202fAM", "10:42 a.m.", "9:42Z", "09:42 UTC", "11:42+02:00", "11:42 GMT+02"),
        *("2027-01-08 10:42", "2027/1/8 10:42", "2027-01-08T09:42:00.000Z", "2027-01-08 04:42:00 -0500"),
        *("20270108T094200Z", "1799401320", "1799401320000", "2d 1h 18m ago", "-49.3h"),
    ],
)
def test_spellings_of_one_time_give_one_timestamp(text):
    assert resolve_time(text) == pytest.approx(to_timestamp("2027-01-08T09:42Z"), abs=1e-3, rel=0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("15m", "2027-01-10T11:45"),
        ("now", "2027-01-10T12:00"),
        ("yesterday 3pm", "2027-01-09T15:00"),
        ("12am", "2027-01-08T00:00"),
        ("23:59", "2027-01-08T23:59"),
        ("24:00", "2027-01-08T23:59:59.999"),
        ("2027-01-08", "2027-01-08T00:00"),
    ],
)
def test_time_resolves_in_the_local_zone(text, expected):
    assert resolve_time(text) == to_timestamp(expected)


def test_date_as_upper_bound_includes_the_day():
    assert resolve_time("2027-01-08", is_end=True) == to_timestamp("2027-01-08T23:59:59.999")


@pytest.mark.parametrize(("text", "day"), [("22:00", "07"), ("23:30", "07"), ("0:30", "08"), ("2:00", "08")])
def test_clock_time_around_midnight_gets_the_nearest_day(text, day):
    timestamp = resolve_time(text, "2027-01-07T23:00", "2027-01-08T01:00")
    assert timestamp == to_timestamp(f"2027-01-{day}T{text:0>5}")


def test_clock_time_on_several_days_is_ambiguous():
    with pytest.raises(ValueError, match=r"ambiguous.*'2027-01-07 10:42'"):
        resolve_time("10:42", first="2027-01-07T09:00")


@pytest.mark.parametrize(
    "text", ["15", "1042", "10.42", "01/02/2027", "8.1.2027 10:42", "1M", "10:42 CST", "2027-10-31 02:30", "1,500s"]
)
def test_text_with_several_readings_is_rejected_as_ambiguous(text):
    with pytest.raises(ValueError, match="ambiguous"):
        resolve_time(text)


@pytest.mark.parametrize("text", ["", "soon", "25:00", "13:00pm", "2027-02-30", "0001-01-01", "10h42", "10:4"])
def test_invalid_time_is_rejected(text):
    with pytest.raises(ValueError, match="is not a"):
        resolve_time(text)


@pytest.mark.parametrize("text", ["1.5s", "1,5 s", "1500ms", "1.5", "1s 500ms", "0.025 min", "1.5 Seconds"])
def test_spellings_of_one_duration_give_one_value(text):
    assert parse_duration(text) == pytest.approx(1.5)
