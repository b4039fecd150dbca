"""How the terminal, the viewer and the exports word stored text, times and outcomes."""

import re
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.audit import ALWAYS, MODE
from acp_host.conversation.events import UNREPORTED_END, known_time, member
from acp_host.conversation.fold import REFUSALS

UNDATED: Final = "adopted, time unknown"

# DEL, C1, line separators and the controls that reorder text. JSON leaves these unescaped.
CONTROLS_BEYOND_C0: Final = "\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
_UNSEEN: Final = re.compile(f"[\x00-\x08\x0b-\x1f{CONTROLS_BEYOND_C0}\ud800-\udfff]")
_ENDINGS: Final = {
    None: "Ended",
    "end_turn": "Finished",
    "max_tokens": "Reached the token limit",
    "max_turn_requests": "Reached the request limit",
    "refusal": "Refused",
    "cancelled": "Cancelled",
    "error": "Failed",
    UNREPORTED_END: "Went quiet",
}
_OUTCOMES: Final = {
    "allow_once": ("allowed", "Allowed once"),
    "allow_always": ("allowed", "Allowed always"),
    "reject_once": ("rejected", "Rejected once"),
    "reject_always": ("rejected", "Rejected always"),
    "accept": ("allowed", "Answered"),
    "decline": ("rejected", "Declined"),
    "cancelled": ("cancelled", "Not answered"),
    "waiting": ("waiting", "Waiting for an answer"),
    None: ("waiting", "Waiting for an answer"),
}


def visible(text: str) -> str:
    r"""Text with its controls spelled out, as in `\x1b`, but for newline and tab."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def moment(at: int) -> str:
    time = known_time(at)
    return f"{time:%Y-%m-%d %H:%M:%S} UTC" if time else UNDATED


def duration(milliseconds: int) -> str:
    if milliseconds < 1000:
        return f"{milliseconds} ms"
    if milliseconds < 59_950:
        return f"{milliseconds / 1000:.1f} s"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def money(amount: float, currency: str | None) -> str:
    return f"{amount:,.{2 if abs(amount) >= 1 else 4}f} {currency or ''}".rstrip()


def ending(stop_reason: str | None, ended: bool = True, interrupted: bool = False) -> str:
    if interrupted:
        return "Interrupted"
    return _ENDINGS.get(stop_reason, f"Stopped ({stop_reason})") if ended else "Not ended yet"


def verdict(outcome: str | None) -> tuple[str, str]:
    """The status of a permission request or a question, and the words for it."""
    return _OUTCOMES.get(outcome, ("answered", f"Answered ({outcome})"))


def permission(audit: Json) -> str:
    """Why a tool call could run, or could not. Who decided that, and when, can follow."""
    mode = f" in mode {audit['mode']}" if "mode" in audit else ""
    if (outcome := audit.get("permission")) == ALWAYS:
        return f"Not asked{mode}, after an “always allow”"
    if outcome == MODE:
        return f"Not asked{mode}" + ", which was set" * ("by" in audit)
    words = verdict(outcome)[1] if outcome else ""
    return (
        f"Allowed at first. Then: {words}" if "allowed" in audit and outcome in REFUSALS else words
    )


def lines_changed(counts: tuple[int, int]) -> str:
    return "+{:,} −{:,}".format(*counts)


def subagent_status(update: Json) -> str:
    stage = str(member(update, "state", "stopReason") or member(update, "state", "state") or "")
    return {"error": "failed", "end_turn": "completed", "running": "in_progress"}.get(stage, stage)
