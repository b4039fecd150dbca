"""Times and ages as people type them. A time without a zone is local."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Any, Final

import click

from acp_host.render.wording import UNDATED

_DAY: Final = 86400
_UNITS: Final = {
    name: seconds
    for names, seconds in {
        "s sec secs second seconds": 1,
        "min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": _DAY,
        "w wk wks week weeks": 7 * _DAY,
        "mo month months": 30 * _DAY,
        "y yr yrs year years": 365 * _DAY,
    }.items()
    for name in names.split()
}
_AGE_PART: Final = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+) ?")
_AGE: Final = re.compile(f"(?:{_AGE_PART.pattern})+")
# A part that the text leaves out comes from the default, and so differs between these.
_DEFAULTS: Final = (datetime(4, 1, 1, 0), datetime(8, 3, 3, 1))
_EXAMPLES: Final = "try 2027-01-02, 2027-01-02T15:04Z, yesterday, 30min or 7d"


def parse_time(text: str, *, end: bool = False, now: datetime | None = None) -> datetime:
    """The moment that a time or an age stands for, in UTC. Raises ValueError.

    A day stands for its first moment, or with `end` for the first moment after it.
    """
    now = now or datetime.now(UTC)
    words = " ".join(text.lower().split())
    try:
        return _moment(words, end, now).astimezone(UTC)
    except _AmbiguousError as error:
        raise ValueError(f"{text!r} {error}") from None
    except ValueError, OverflowError, OSError:
        raise ValueError(f"{text!r} is not a time or an age; {_EXAMPLES}") from None


class _AmbiguousError(Exception):
    pass


def _moment(words: str, end: bool, now: datetime) -> datetime:
    if words == "now":
        return now
    if _AGE.fullmatch(age := words.removesuffix(" ago")):
        parts = _AGE_PART.findall(age)
        if [unit for _, unit in parts] == ["m"]:
            raise _AmbiguousError("could be minutes or months; write min or mo")
        units = _UNITS | {"m": 60}  # as in 1h30m
        if all(unit in units for _, unit in parts):
            return now - timedelta(seconds=sum(float(n) * units[unit] for n, unit in parts))
    today = now.astimezone().date()
    for days, name in enumerate(("today", "yesterday")):
        words = words.replace(name, str(today - timedelta(days=days)))
    # dateutil would read 2027-01-02 day first too, if asked.
    orders = (False,) if re.match(r"\d{4}", words) else (False, True)
    readings = sorted({_on_calendar(words, dayfirst, today, end) for dayfirst in orders})
    if len(readings) > 1:
        days_meant = (each.date() - timedelta(days=end and ":" not in words) for each in readings)
        raise _AmbiguousError("could be {} or {}; write one of those".format(*days_meant))
    return readings[0]


def _on_calendar(words: str, dayfirst: bool, today: date, end: bool) -> datetime:
    """A whole date, a time of today, or both. Nothing is guessed: `purge` takes these too."""
    from dateutil.parser import parse

    # To dateutil, as to POSIX, UTC+2 is two hours behind.
    spelled = re.sub(r"(utc|gmt)(?=[+-])", "", words).upper()
    one, other = (parse(spelled, default=d, dayfirst=dayfirst, tzinfos=_zone) for d in _DEFAULTS)
    has_time = one.hour == other.hour
    if has_time and (one.date(), other.date()) == tuple(each.date() for each in _DEFAULTS):
        return datetime.combine(today, one.timetz())
    if one.date() != other.date() or f"{one.year:04}" not in words:
        raise ValueError("The date is incomplete")
    return one if has_time else one + timedelta(days=end)


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise _AmbiguousError(f"names the zone {name}; write its offset, such as -05:00")
    return offset


def local_time(moment: datetime | None, spelling: str = "%Y-%m-%d %H:%M") -> str:
    return moment.astimezone().strftime(spelling) if moment else UNDATED


class When(click.ParamType[datetime]):
    """An option that takes a time or an age, and gives a datetime in UTC."""

    name = "when"

    def __init__(self, *, end: bool = False) -> None:
        self._end = end

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime:
        try:
            return parse_time(value, end=self._end)
        except ValueError as error:
            self.fail(str(error), param, ctx)
