"""An agent's updates as the log records them, whether they come live or from its replay."""

from typing import Final

from acp_host.codec import Json, well_formed
from acp_host.conversation.events import ENVELOPE_META, FINAL_STATUSES, MESSAGE_CHUNKS, member
from acp_host.protocol import from_v1, meta_terminals
from acp_host.protocol.to_v1 import omit
from acp_host.toolkit import new_id
from acp_host.wrapping.ids import Ids

_NONE_OPEN: Final[tuple[str, dict[str, str]]] = ("", {})
_BEGINNING: Final = ("pending", "in_progress")


def with_envelope(params: Json) -> Json:
    """A notification's update. The log keeps only updates, so whatever was around it goes in."""
    update: Json = params["update"]
    if len(params) > 2:
        around = {ENVELOPE_META: omit(params, "sessionId", "update")}
        return update | {"_meta": (update.get("_meta") or {}) | around}
    return update


class Transcriber:
    def __init__(self, taken_ids: set[str], version: int) -> None:
        self.ids = Ids(taken_ids, version)
        self._version = version
        self._calls: dict[str, Json] = {}  # the title and status of each, by the log's ID
        self._halves: dict[str, str] = {}  # of emoji that the next piece of a text completes
        # By subagent: the kind of the last chunk, and the messages that can still be continued.
        self._open: dict[str, tuple[str, dict[str, str]]] = {}
        self._begun: dict[tuple[str, str], object] = {}  # messages' `_meta`, by kind and ID

    def begin_turn(self) -> None:
        self.ids.begin_turn()
        for memory in (self._halves, self._open, self._begun):
            memory.clear()

    def interrupt(self, child: str) -> None:
        """Something has come between the text so far and any that follows."""
        self._open.pop(child, None)

    def chunk(self, update: Json, child: str) -> Json:
        """Rewrites it in place."""
        kind, content = update["sessionUpdate"], update.get("content")
        text = content.get("text") if type(content) is dict else None
        if type(text) is str and (self._halves or not text.isascii()):
            update["content"]["text"] = self._whole(child + kind, text)
        last_kind, open_ids = self._open.get(child, _NONE_OPEN)
        given = update.get("messageId")
        if not given and kind != last_kind:
            self._open[child] = kind, {}
            given = "_meta" in update and new_id("msg")  # for `_message_meta` to name it by
        if given:
            logged = open_ids.get(given) if kind == last_kind else None
            update["messageId"] = logged or self._begin_message(child, kind, given)
        return update

    def updates(self, update: Json, child: str) -> list[Json]:
        kind = update["sessionUpdate"]
        if kind in MESSAGE_CHUNKS:
            return [*self._message_meta(self.chunk(update, child)), update]
        if kind not in ("tool_call", "tool_call_update"):
            return [self.ids.to_log(update)]
        if self._version > 1:
            return [self._call(update, child, announced=False)]
        call = self._call(from_v1.without_nulls(update), child, announced=kind == "tool_call")
        return meta_terminals.with_terminals(call)

    def permission(self, question: Json, child: str) -> Json:
        """A v1 permission request, in v2's shape."""
        call = from_v1.without_nulls(question["toolCall"])
        call = self._call(call, child, announced=bool(call.get("title")))
        asked = from_v1.permission(question | {"toolCall": call})
        return asked | {"title": self._calls[call["toolCallId"]].get("title") or asked["title"]}

    def _begin_message(self, child: str, kind: str, given: str) -> str:
        logged = self.ids.logged("message", given)
        # A v1 client shows text in the order that it came, so text after a tool call is a message
        # of its own, or a replay would move it up.
        if self._version == 1 and (kind, logged) in self._begun:
            logged = self.ids.renew("message", given)
        self._begun[kind, logged] = None
        if self._open.get(child, _NONE_OPEN)[0] != kind:
            self._open[child] = kind, {}
        self._open[child][1][given] = logged
        return logged

    def _message_meta(self, chunk: Json) -> list[Json]:
        """In v1 only chunks can carry a message's `_meta`, and folding keeps only their content."""
        key = chunk["sessionUpdate"], chunk.get("messageId", "")
        if (
            self._version > 1
            or key not in self._begun
            or self._begun[key]
            or not chunk.get("_meta")
        ):
            return []
        self._begun[key] = True
        kind = MESSAGE_CHUNKS[key[0]]
        return [{"sessionUpdate": kind, "messageId": key[1], "_meta": chunk["_meta"]}]

    def _call(self, call: Json, child: str, announced: bool) -> Json:
        given = call["toolCallId"]
        # In v1 an announcement in a later turn is always of a new call.
        this_turn = self.ids.call_this_turn(given)
        same = self.ids.known("tool_call", given) if self._version > 1 else this_turn
        earlier = self._calls.get(same or "")
        if _is_another(call, earlier, announced, self._version, not this_turn):
            self.ids.renew("tool_call", given)
        is_new = self.ids.logged("tool_call", given) not in self._calls
        if is_new and (announced or self._version > 1):
            self.interrupt(child)
        for name, report in meta_terminals.reports(call).items():
            terminal = report["terminal_id"]
            fresh = self.ids.renew if is_new and announced and name == "terminal_info" else None
            report["terminal_id"] = (fresh or self.ids.logged)("terminal", terminal)
            if isinstance(text := report.get("data"), str):
                report["data"] = self._whole(terminal, text)
        known = self._calls.setdefault(self.ids.to_log(call)["toolCallId"], {})
        known.update({name: call[name] for name in ("title", "status") if call.get(name)})
        return call

    def _whole(self, stream: str, text: str) -> str:
        """JavaScript may cut text between an emoji's halves. The first waits for the other."""
        text = self._halves.pop(stream, "") + text
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._halves[stream] = text[:-1], text[-1]
        return well_formed(text)


def _is_another(
    call: Json, earlier: Json | None, announced: bool, version: int, later: bool
) -> bool:
    """Whether an update begins a new call, not `earlier`. `later` is if a turn has begun since."""
    if earlier is None:
        return announced
    if earlier.get("status") not in FINAL_STATUSES:
        return False
    if version > 1:
        retitled = call.get("status") and call.get("title") != earlier.get("title")
        return bool(
            call.get("title") and (call.get("status") in _BEGINNING or (retitled and later))
        )
    # Some agents announce a finished call once more.
    return announced and any(
        member(call, name) != earlier.get(name) for name in ("title", "status")
    )
