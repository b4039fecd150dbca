"""Sessions to look at. Every time in them is chosen, so that timelines have known answers."""

from acp_host.conversation.events import Fact, text_block
from tests.support.logs import Log, diff, output


def realistic(session_id="sess_7c41e09b2f6d58a3b1e4", owner="payments-dev"):
    """Two turns with a plan, tools, a diff, and a permission given and one refused."""
    log = Log(session_id, title="Fix rounding in partial refunds", owner=owner)
    log.add(Fact.SETTINGS, backend="my_agent:reply")
    log.prompt(
        "Three-way refunds of 100.00 come out a cent short. Find it and fix it.", actor=owner
    )
    log.wait(1.8)
    log.think("Each share is probably rounded on its own, so the remainder is lost.", 3.1)
    steps = ["Find where a refund is split", "Keep the remainder", "Run the tests"]
    log.plan(completed=steps[:1], in_progress=steps[1:2], pending=steps[2:])
    log.wait(1.4)
    call = log.start_tool("Hand out the leftover cents in split()", "edit")
    old = "def split(cents: int, parts: int) -> list[int]:\n    return [cents // parts] * parts\n"
    new = (
        "def split(cents: int, parts: int) -> list[int]:\n"
        "    share, left = divmod(cents, parts)\n"
        "    return [share + (i < left) for i in range(parts)]\n"
    )
    log.finish_tool(call, 0.3, content=diff("/srv/shop/billing/refunds.py", old, new))
    log.wait(0.9)
    call = log.start_tool("pytest tests/billing", rawInput={"command": "pytest tests/billing"})
    log.answer(log.ask("Run pytest tests/billing?"), "allow", owner, 6.4)
    log.finish_tool(call, 8.2, content=output("\x1b[32m48 passed\x1b[0m in 7.94s\n"))
    log.wait(1.1)
    log.say(
        "`split()` dropped the remainder. It now returns **33.34, 33.33, 33.33**, "
        "and all 48 tests pass.",
        3.6,
    )
    log.end(tokens=(18_240, 612), cost=0.0639)
    log.wait(95)
    log.prompt("Which past refunds were short?", actor=owner)
    log.wait(2)
    call = log.start_tool("Query the production database")
    subject = {"type": "command", "command": "psql prod -f short.sql", "cwd": "/srv/shop"}
    log.answer(log.ask("Connect to production?", subject=subject), "reject", "on-call", 41)
    log.finish_tool(call, status="failed", content=output("Permission was refused."))
    log.wait(1)
    log.say(
        "## From last night's export\n\n| Month | Refunds | Short by |\n|---|--:|--:|\n"
        "| July | 212 | 2.61 |\n| August | 198 | 2.40 |\n\n"
        "1. Review the list.\n2. Then run:\n\n```sh\nshop refunds top-up --dry-run\n```\n\n"
        "See [the refund policy](https://example.com/refunds).",
        5,
    )
    log.end(tokens=(21_905, 344), cost=0.1348)
    return log


def long(session_id, turns, answers=1):
    log = Log(session_id, title="A long session")
    for turn in range(1, turns + 1):
        log.prompt(f"question {turn}")
        for answer in range(answers):
            log.wait(0.1)
            content = [text_block(f"answer {turn}.{answer}")]
            log.add("agent_message", messageId=f"m{turn}.{answer}", content=content)
        log.end()
    return log


# Addresses in these lead nowhere: the tests check that none is asked for.
MARKUP = (
    '</pre></title>"\'><script>document.title="ran"</script><img src=./stored onerror=alert(1)>'
    "{{7*7}}\x1b]0;title\x07\u202e"
)
MARKDOWN = (
    "![chart](./stored.png) [run](javascript:alert(1)) [up](./logout) [data](data:text/html,x) "
    '[ok](https://example.com/ "a\\" onclick=\\"x") &#x202e;\n\n[hidden]: aside\n\n'
    '```"><b>\ncode\n```\n\n| a |\n|:-:|\n| b |\n\n# Turn 9\n\n```\nnever closed'
)
PIXEL = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"


def full_of_markup():
    """Markup in every field that is shown."""
    x = MARKUP
    log = Log(f"../{x}?#&", title=x, owner=x, cwd=f"/{x}")
    log.new_id = lambda prefix: f"{x}{len(log.events)}"
    log.add(Fact.SETTINGS, backend=x)
    log.add("config_option_update", configOptions=[{"configId": x, "name": x, "currentValue": x}])
    log.prompt(
        f"needle {x}",
        {"type": "image", "mimeType": "image/gif", "data": PIXEL},
        {"type": "image", "mimeType": "image/svg+xml", "data": PIXEL},
        {"type": "image", "mimeType": x, "data": x, "uri": "./stored"},
        {"type": "resource_link", "uri": x, "name": x},
        {"type": "resource", "resource": {"uri": x, "text": f"```\n{x}"}},
        {"type": x},
        actor=x,
    )
    log.say(MARKDOWN, 1)
    log.think(x)
    log.plan(**{x: [x]})
    call = log.start_tool(x, x, rawInput={x: x, "lines": f"`\n{x}"}, locations=[{"path": x}])
    log.answer(log.ask(x, description=x, subject={"type": x}), "allow", x, 1)
    log.finish_tool(call, 1, x, content=output(x) + diff(x, x, f"+{x}"), rawOutput=[x])
    log.add("terminal_update", terminalId=x, command=x, exitStatus={"signal": x})
    log.add("compaction_update", compactionId=x, status=x, error=x)
    log.add("subagent_update", sessionId=x, title=x)
    child = {"sessionUpdate": "agent_message", "messageId": x, "content": [text_block(x)]}
    log.add(Fact.CHILD, sessionId=x, update=child)
    log.add(x, **{x: x})
    log.add(Fact.CANCELLED, x)
    log.add("usage_update", cost={"amount": 1, "currency": x})
    log.end(x, error={"message": x})
    return log
