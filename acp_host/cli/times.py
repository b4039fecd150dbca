"""Times and ages as people type them. A time without a zone is local."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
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
_CLOCK: Final = re.compile(
    r"(?:^|[ t])(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?$"
)
_DATE_FORMATS: Final = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
)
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
    except (ValueError, OverflowError, OSError):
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
    if clock := _CLOCK.search(words):
        return datetime.combine(_day(words[: clock.start()] or "today", today), _time(clock))
    if re.fullmatch(r"\d{8}t.+", words):
        return datetime.fromisoformat(words.upper())
    return datetime.combine(_day(words, today) + timedelta(days=end), time())


def _day(words: str, today: date) -> date:
    if words in ("today", "yesterday"):
        return today - timedelta(days=words == "yesterday")
    if re.fullmatch(r"\d{8}", words):
        return date.fromisoformat(words)
    readings = set()
    for spelling in _DATE_FORMATS:
        with suppress(ValueError):
            readings.add(
                datetime.strptime(re.sub(r"[-/., ]+", " ", words).strip(), spelling).date()
            )
    if len(readings) > 1:
        raise _AmbiguousError("could be {} or {}; write one of those".format(*sorted(readings)))
    (day,) = readings
    return day


def _time(clock: re.Match[str]) -> time:
    hour, zone = int(clock["hour"]), clock["zone"] or ""
    if clock["half"]:
        hour = datetime.strptime(f"{hour}{clock['half']}", "%I%p").hour
    return time.fromisoformat(f"{hour:02}{clock['rest']}{'Z' if zone.isalpha() else zone}")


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
