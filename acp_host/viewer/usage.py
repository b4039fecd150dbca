"""The page of usage: a table by one grouping, under a chart over time."""

from collections import Counter
from datetime import date, timedelta
from typing import Final, NamedTuple

from acp_host.render.usage import cost_phrase
from acp_host.render.wording import money
from acp_host.store.queries.spending import Spending
from acp_host.store.queries.usage import GROUPINGS, PERIODS, Report, report
from acp_host.viewer.rendering import link
from acp_host.viewer.visit import Visit

_BARS: Final = 120
_FEWEST_BARS: Final = 14
_ROWS: Final = 1000


class Bar(NamedTuple):
    address: str
    title: str
    reported: float  # as a part of the chart's height
    estimated: float


class Chart(NamedTuple):
    caption: str
    top: str  # what its full height stands for
    first: date
    last: date
    bars: list[Bar | None]  # None where nothing happened


def page(visit: Visit) -> str:
    by = visit.choice("by", GROUPINGS) or "day"
    groups, total = _report(visit, by)
    period = by if by in PERIODS else "day"
    over_time = groups if by in PERIODS else _report(visit, period).groups
    names = [*groups][:: -1 if by in PERIODS else 1]
    return visit.render_filtered(
        "usage.html",
        by=by,
        groupings=GROUPINGS,
        rows=[(name, name and _sessions(visit, by, name), groups[name]) for name in names[:_ROWS]],
        omitted=max(len(names) - _ROWS, 0),
        total=total,
        all_sessions=_sessions(visit, "", ""),
        chart=_chart(visit, period, over_time),
    )


def _report(visit: Visit, by: str) -> Report:
    return report(visit.conn, by, visit.wanted, owner=visit.owner, deleted=visit.may_see_deleted)


def _sessions(visit: Visit, by: str, name: str) -> str:
    """The address of the sessions behind a figure."""
    filters = visit.filters | {"deleted": 1 if visit.may_see_deleted else None, "state": None}
    if by in PERIODS:
        last = str(date.fromisoformat(name) + timedelta(6 * (by == "week")))
        filters["since"] = max(name, visit.text("since") or name)
        filters["until"] = min(last, visit.text("until") or last)
    elif by:
        filters["cwd" if by == "project" else by] = name
    return link("", **filters)


def _chart(visit: Visit, period: str, groups: dict[str, Spending]) -> Chart | None:
    """Of the cost in the chief currency, or of the tokens if no cost is known."""
    dated = {date.fromisoformat(name): spent for name, spent in groups.items() if name}
    if not dated:
        return None
    step, last = timedelta(7 if period == "week" else 1), max(dated)
    count = min(max((last - min(dated)) // step + 1, _FEWEST_BARS), _BARS)
    days = [last - step * back for back in range(count)][::-1]
    sums = sum(
        (Counter(s.cost) + Counter(s.estimated_cost) for s in dated.values()), Counter[str]()
    )
    currency = sums.most_common(1)[0][0] if sums else None

    def heights(spent: Spending) -> tuple[float, float]:
        if currency is None:
            return spent.tokens.get("total", 0), 0
        return spent.cost.get(currency, 0), spent.estimated_cost.get(currency, 0)

    def bar(day: date, spent: Spending) -> Bar:
        title = f"{day}: {cost_phrase(spent)}, {spent.tokens.get('total', 0):,} tokens"
        return Bar(_sessions(visit, period, str(day)), title, *(n / top for n in heights(spent)))

    if not (top := max(sum(heights(dated[day])) for day in days if day in dated)):
        return None
    return Chart(
        f"{'Tokens' if currency is None else 'Cost'} by {period}",
        f"{top:,}" if currency is None else money(top, currency),
        days[0],
        last,
        [bar(day, dated[day]) if day in dated else None for day in days],
    )
