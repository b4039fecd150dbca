"""A conversation as the messages that chat APIs and most frameworks take."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from acp_host.codec import Json, dumps_text
from acp_host.conversation.events import objects
from acp_host.conversation.fold import Entity, from_summary, terminal_text
from acp_host.conversation.parts import as_text, block_parts, tool_content

NO_RESULT: Final = (
    "This call ended with no result, as when a turn is cancelled or the host stops. It may or may "
    "not have taken effect, so check before you repeat it."
)
_NAME_LENGTH: Final = 64


def messages(entities: Iterable[Entity]) -> list[Json]:
    """In the shape of OpenAI's Chat Completions. Every tool call is followed by its result."""
    kept, found = from_summary(entities), list[Json]()
    terminals = {entity.id: entity for entity in kept if entity.type == "terminal"}
    for entity in kept:
        if entity.type == "user_message":
            found.append({"role": "user", "content": content(entity.update.get("content"))})
        elif entity.type == "compaction":
            found.append(
                {"role": "user", "content": f"A summary of all before this:\n{entity.text}"}
            )
        elif entity.type == "agent_message" and entity.text.strip() and not entity.is_notice:
            found.append({"role": "assistant", "content": entity.text})
        elif entity.type == "tool_call":
            call_id = f"call_{entity.seq}"  # an agent's own may be too long, or used twice
            if not (found and found[-1]["role"] == "assistant"):
                found.append({"role": "assistant", "content": None})
            found[-1]["tool_calls"] = [
                {"id": call_id, "type": "function", "function": _function(entity)}
            ]
            result = _result(entity, terminals)
            found.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return found


def content(blocks: Any) -> str | list[Json]:
    """One text, unless there are images."""
    parts: list[Json] = []
    for part in block_parts(blocks):
        if part.form == "media" and part.label.startswith("image/"):
            address = f"data:{part.label};base64,{part.text}"
            parts.append({"type": "image_url", "image_url": {"url": address}})
        else:
            text = "(not included)" if part.form == "media" else part.text
            parts.append({"type": "text", "text": f"{part.label}:\n{text}" if part.label else text})
    texts = [part["text"] for part in parts if "text" in part]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _function(call: Entity) -> Json:
    fields, given = call.update, call.update.get("rawInput")
    arguments = given if isinstance(given, dict) else {"input": given} if given else {}
    if not (name := fields.get("name")):
        name, arguments = fields.get("kind") or "tool", {"title": fields.get("title"), **arguments}
    safe = "".join(c if c.isascii() and (c.isalnum() or c == "-") else "_" for c in str(name))
    return {"name": safe[:_NAME_LENGTH], "arguments": dumps_text(arguments)}


def _result(call: Entity, terminals: dict[str, Entity]) -> str:
    def texts() -> Iterator[str]:
        for item in objects(call.update.get("content")):
            if terminal := terminals.get(str(item.get("terminalId"))):
                yield terminal_text(terminal.update)
            else:
                yield from (part.text for part in tool_content(item) if part.form != "media")

    text = "\n".join(texts()) or as_text(call.update.get("rawOutput"))
    if call.audit.get("permission", "").startswith(("reject", "cancelled")):
        return "This call was not allowed."
    if call.status == "completed":
        return text or "(no output)"
    return f"Failed: {text}" if text and call.status == "failed" else NO_RESULT
