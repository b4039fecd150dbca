"""The commands that `chat` runs itself. Any other goes to the agent as a prompt."""

from collections.abc import Iterator
from typing import Final

from acp_host.cli.chat.session import ChatSession
from acp_host.codec import Json
from acp_host.conversation.config import choices
from acp_host.conversation.events import text_of
from acp_host.conversation.forms import boolean, pick
from acp_host.conversation.state import PREVIEW
from acp_host.protocol import requests
from acp_host.render.wording import visible

_OWN: Final = {
    "/help": "Show commands and keys",
    "/config": "Show the agent's options, or set one: /config NAME VALUE",
    "/title": "Rename this session: /title TEXT",
    "/steer": "Tell the running turn something now: /steer TEXT",
    "/queue": "Show the prompts that wait",
    "/withdraw": "Take back your last waiting prompt, or /withdraw NUMBER",
    "/rewind": "Drop the last turn and edit its prompt. Also /rewind list, and /rewind TURN",
    "/cancel": "Stop the running turn",
    "/quit": "Leave; the session is kept",
}
_KEYS: Final = {
    "Enter": "Send. While the agent works, the prompt waits for its turn",
    "Alt-Enter": "Begin a new line",
    "Up, Down": "Earlier prompts",
    "Tab": "Complete a command",
    "Ctrl-C": "Cancel the turn, or clear the line",
    "Ctrl-D": "Leave",
}


async def run(session: ChatSession, line: str) -> bool:
    """Run a line if it is one of our commands. Raises ValueError or RpcError if that fails."""
    name, _, rest = line.strip().partition(" ")
    match name.casefold():
        case "/help":
            _help(session)
        case "/config":
            await _config(session, rest.strip())
        case "/title":
            if not rest.strip():
                raise ValueError("Give the new title: /title TEXT")
            await session.request("session/set_title", title=rest.strip())
            session.console.say(f"The title is now {rest.strip()}")
        case "/steer":
            if not rest.strip():
                raise ValueError("Say what the agent should know: /steer TEXT")
            await session.steer(rest.strip())
        case "/queue":
            rows = {f"{n}.": queued(held) for n, held in enumerate(session.queue, 1)}
            _table(session, "Waiting", rows)
            if not rows:
                session.console.say("Nothing is waiting.")
        case "/withdraw":
            await _withdraw(session, rest.strip())
        case "/rewind":
            await _rewind(session, rest.strip())
        case "/cancel":
            session.cancel()
        case "/quit" | "/exit":
            session.leave()
        case _:
            return False
    return True


def queued(held: Json) -> str:
    sender = "" if held["own"] else f" from {held['actor']}"
    return f"{'steering' if held['steer'] else 'waiting'}{sender}: {_short(held['text'])}"


def _short(text: str) -> str:
    return " ".join(text.split())[:60]


async def _withdraw(session: ChatSession, typed: str) -> None:
    numbered = {str(number): held for number, held in enumerate(session.queue, 1)}
    typed_here = {prompt.text[:PREVIEW] for prompt in session.pending}
    own = [held for held in session.queue if held["own"]]
    own.sort(key=lambda held: held["text"] in typed_here)  # before those of another window
    if (held := numbered.get(typed) if typed else next(reversed(own), None)) is None:
        raise ValueError("There is no such waiting prompt. /queue lists them.")
    if not (await session.request(requests.WITHDRAW, promptId=held["promptId"]))["withdrawn"]:
        raise ValueError("The agent has that prompt already.")
    session.console.say(f"Withdrawn: {_short(held['text'])}")


async def _rewind(session: ChatSession, typed: str) -> None:
    prompts = {
        str(each["turn"]): each for each in (await session.request(requests.PROMPTS))["prompts"]
    }
    if not prompts:
        raise ValueError("There is no turn to rewind.")
    if typed.casefold() == "list":
        rows = {turn: _short(prompt["text"]) for turn, prompt in prompts.items()}
        _table(session, "Turns; /rewind TURN drops that one and all after it", rows)
        return
    if (turn := typed or next(reversed(prompts))) not in prompts:
        raise ValueError(f"There is no turn {typed[:20]!r} to rewind to. /rewind list shows them.")
    result = await session.request(requests.ADAPTERS_REWIND, cursorId=prompts[turn]["cursorId"])
    if not result["rewound"]:
        raise ValueError("The session is busy. /cancel stops its work, and then you can rewind.")
    session.console.say(
        f"Rewound to before turn {turn}. The agent has forgotten it, and all after it."
    )
    blocks = result["_meta"][requests.DROPPED_META]["prompt"]
    text = visible("\n".join(filter(None, (text_of([block]) for block in blocks))))
    is_ours = text.partition(" ")[0].casefold() in _OWN
    session.console.offer("/" * is_ours + text)


def as_prompt(line: str) -> str:
    """`//help` sends the agent its own `/help`."""
    return line[1:] if line.startswith("//") and line.split()[0][1:] in _OWN else line


def completions(session: ChatSession, typed: str) -> Iterator[tuple[str, str]]:
    if not typed.startswith("/"):
        return
    known = _agent_commands(session) | _OWN
    if " " in typed:
        known = {
            f"/config {option['configId']} {value}": title
            for option in session.config_options
            for value, title in _values(option).items()
        }
    yield from ((text, about) for text, about in known.items() if text.startswith(typed))


def _agent_commands(session: ChatSession) -> dict[str, str]:
    names = (f"/{command.get('name')}" for command in session.commands)
    return {
        f"/{name}" if name in _OWN else name: str(command.get("description") or "")
        for name, command in zip(names, session.commands, strict=True)
    }


def _help(session: ChatSession) -> None:
    sections = {"The agent's commands": _agent_commands(session), "Chat commands": _OWN}
    if session.console.echoes:
        sections["Keys"] = _KEYS
    for heading, rows in sections.items():
        _table(session, heading, rows)


def _table(session: ChatSession, heading: str, rows: dict[str, str]) -> None:
    if rows:
        session.console.renderer.note(heading, "bold")
        width = max(10, *map(len, rows))
        for name, about in rows.items():
            session.console.page.line((f"  {name:{width}}  ", "cyan"), (about, ""))


def _values(option: Json) -> dict[str, str]:
    if option.get("type") == "boolean":
        return {"on": "", "off": ""}
    return {str(each.get("value")): str(each.get("name")) for each in choices(option)}


def _current(option: Json) -> str:
    value = option.get("currentValue")
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


async def _config(session: ChatSession, arguments: str) -> None:
    options = {option["configId"]: option for option in session.config_options}
    if not options:
        if arguments:
            raise ValueError("This agent has no options.")
        session.console.say("This agent has no options.")
        return
    name, _, typed = arguments.replace("=", " ", 1 if " " not in arguments else 0).partition(" ")
    if name:
        name = pick(name, {key: str(option.get("name")) for key, option in options.items()})
        options = {name: options[name]}
    if not typed:
        rows = {
            key: "  ".join(f"[{v}]" if v == _current(option) else v for v in _values(option))
            for key, option in options.items()
        }
        _table(session, "Options; set one with /config NAME VALUE", rows)
        return
    is_boolean = options[name].get("type") == "boolean"
    value = boolean(typed) if is_boolean else pick(typed, _values(options[name]))
    await session.configure(name, value)
    session.console.say(f"{name} is now {_current({'currentValue': value})}")
