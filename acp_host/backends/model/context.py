"""The model's context, rebuilt from the log.

The conversation itself is the record: its messages, tool calls and compactions, whichever backend
made them. After each model response, one note adds what only the provider cares about: which
entities made up that response, and their signatures and IDs. A note is this module's own JSON, so
no change in pydantic-ai makes it unreadable, and without notes the context is still valid.

    {"format": 1, "provider_name": ..., "model_name": ..., "tokens": context size, "refused": bool,
     "spent": {the turn's usage so far},
     "messages": [the IDs of the messages and thoughts that were streamed],
     "parts": [{"kind": "text" | "thinking" | "tool-call", "entity": ID, "signature": ...}]}
"""

from collections.abc import Container, Iterable, Mapping
from typing import Any, Final

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.usage import RequestUsage
from pydantic_core import to_jsonable_python

from acp_host.backends.model.content import Item, identifier, simplest, to_model
from acp_host.toolkit import (
    NO_RESULT,
    REDACTED,
    Entity,
    Json,
    dumps_text,
    from_summary,
    objects,
    terminal_text,
    typed,
)

RESPONSE_NOTE: Final = "model/response/"
LINKED_NOTE: Final = "model/linked/"  # the files that a prompt linked to, as they were then
_FORMAT: Final = 1
_OF_RESPONSE: Final = ("provider_name", "model_name", "canonical_system")
_OF_PART: Final = ("id", "provider_name", "provider_details")
_ENTITY_TYPES: Final = {"text": "agent_message", "thinking": "agent_thought"}

_SUMMARY: Final = (
    "This summary stands for the conversation so far, including any work already done on the "
    "request that follows it.\n\n<summary>\n{}\n</summary>"
)


def response_note(
    response: ModelResponse, streamed: Mapping[str, tuple[str, str]], calls: Mapping[str, str]
) -> Json:
    """`streamed` has the kind and text of each message ID; `calls`, our ID for the provider's."""
    by_content = {content: message_id for message_id, content in streamed.items()}
    parts = []
    for part in response.parts:
        if isinstance(part, TextPart | ThinkingPart):
            entity = by_content.get((part.part_kind, part.content))
            own = {"entity": entity} if entity else {"text": part.content}
        elif isinstance(part, ToolCallPart) and part.tool_call_id in calls:
            own = {"entity": calls[part.tool_call_id], "call": part.tool_call_id}
        else:
            continue
        parts.append({"kind": part.part_kind, **own, **_present(part, (*_OF_PART, "signature"))})
    note = {"format": _FORMAT, "messages": list(streamed), "parts": parts}
    if response.usage.input_tokens:
        note["tokens"] = response.usage.total_tokens
    if response.finish_reason == "content_filter":
        note["refused"] = True
    return note | _present(response, _OF_RESPONSE)


def _present(source: object, names: Iterable[str]) -> Json:
    values = {name: value for name in names if (value := getattr(source, name, None))}
    jsonable: Json = to_jsonable_python(values, bytes_mode="base64", fallback=str)
    return jsonable


def _picked(source: Json, names: Iterable[str]) -> Json:
    return {name: source[name] for name in names if name in source}


def note_in(entity: Entity) -> Json | None:
    if entity.type != "note" or not entity.id.startswith(RESPONSE_NOTE):
        return None
    note = entity.update.get("value")
    return note if isinstance(note, dict) and note.get("format") == _FORMAT else None


def provider_id(call: Entity, noted: Json, taken: Container[str] = ()) -> str:
    given: str = noted.get("call", "")
    return f"call_{call.seq}" if given in taken or identifier(given) != given else given


def in_context(entities: Iterable[Entity]) -> list[Entity]:
    """What the model is to see."""
    kept: list[Entity] = []
    for entity in from_summary(entities):
        if (note := note_in(entity)) and note.get("refused"):
            # The protocol promises that a refused turn is not part of the next prompt.
            while kept and kept[-1].turn == entity.turn and kept[-1].type != "compaction":
                kept.pop()
        else:
            kept.append(entity)
    return kept


def rebuild(entities: list[Entity], media_after: int = 0) -> list[ModelMessage]:
    """Messages in which every tool call has its result. Earlier media are left out."""
    builder = _Builder(entities, media_after)
    for entity in entities:
        builder.add(entity)
    return builder.messages


class _Builder:
    def __init__(self, entities: list[Entity], media_after: int) -> None:
        self.messages: list[ModelMessage] = []
        self._media_after = media_after
        self._entities = {(entity.type, entity.id): entity for entity in entities}
        self._call_ids: set[str] = set()
        self._in_notes: set[str] = set()
        for note in filter(None, map(note_in, entities)):
            self._in_notes.update(note["messages"], (p.get("entity") for p in note["parts"]))

    def add(self, entity: Entity) -> None:
        if note := note_in(entity):
            self._add_noted(note)
        elif entity.type == "compaction":
            self.messages.append(ModelRequest([UserPromptPart(_SUMMARY.format(entity.text))]))
        elif entity.type == "user_message":
            items = self._content(entity, entity.update.get("content"))
            if linked := self._entities.get(("note", LINKED_NOTE + entity.id)):
                items += to_model(linked.update.get("value"))
            self.messages.append(ModelRequest([UserPromptPart(simplest(items) or "(empty)")]))
        elif entity.id in self._in_notes:
            return
        # The rest was cut short, or made by another backend. Its thoughts have no signature.
        elif entity.type == "agent_message":
            self._add_response([TextPart(entity.text)], [])
        elif entity.type == "plan" and "plan" in entity.update:
            self._add_response([TextPart(f"My plan: {dumps_text(entity.update['plan'])}")], [])
        elif entity.type == "tool_call":
            call, result = self._call(entity, {})
            self._add_response([call], [result])

    def _add_noted(self, note: Json) -> None:
        parts: list[ModelResponsePart] = []
        results = []
        for part in note["parts"]:
            kind, extra = part["kind"], _picked(part, _OF_PART)
            entity = self._entities.get((_ENTITY_TYPES.get(kind, "tool_call"), part.get("entity")))
            text = entity.text if entity else part.get("text", "")
            if kind == "text":
                parts.append(TextPart(text, **extra))
            elif kind == "thinking":
                if REDACTED not in text:  # or its provider would refuse the signature
                    parts.append(ThinkingPart(text, signature=part.get("signature"), **extra))
            elif kind == "tool-call" and entity:
                call, result = self._call(entity, part)
                parts.append(call)
                results.append(result)
        usage = RequestUsage(input_tokens=note.get("tokens", 0))
        self._add_response(parts, results, usage=usage, **_picked(note, _OF_RESPONSE))

    def _add_response(
        self, parts: list[ModelResponsePart], results: list[ToolReturnPart], **fields: Any
    ) -> None:
        # Providers refuse blank text, a response that is only thought, and one before any request.
        parts = [part for part in parts if not isinstance(part, TextPart) or part.content.strip()]
        if all(isinstance(part, ThinkingPart) for part in parts):
            return
        if not self.messages:
            self.messages.append(ModelRequest([UserPromptPart("(The session begins.)")]))
        self.messages.append(ModelResponse(parts, **fields))
        if results:
            self.messages.append(ModelRequest(results))

    def _call(self, entity: Entity, noted: Json) -> tuple[ToolCallPart, ToolReturnPart]:
        fields = entity.update
        name = identifier(str(fields.get("name") or fields.get("kind") or "tool"))
        call_id = provider_id(entity, noted, self._call_ids)
        self._call_ids.add(call_id)
        given = fields.get("rawInput")
        args = given if isinstance(given, dict) else {"input": given} if given else {}
        if not noted:
            args = {"title": fields.get("title"), **args}
        call = ToolCallPart(name, args, call_id, **_picked(noted, _OF_PART))
        # Our own tools show the user a diff or a terminal, and give the model a shorter text.
        is_shown = any(item.get("type") != "content" for item in objects(fields.get("content")))
        told = noted and is_shown and (typed(fields, "rawOutput", str) or NO_RESULT)
        output = told or simplest(self._output(entity))
        if entity.status == "completed":
            return call, ToolReturnPart(name, output or "(no output)", call_id)
        return call, ToolReturnPart(name, output or NO_RESULT, call_id, outcome="failed")

    def _output(self, call: Entity) -> list[Item]:
        items: list[Item] = []
        for item in objects(call.update.get("content")):
            terminal = self._entities.get(("terminal", str(item.get("terminalId"))))
            if terminal:
                items.append(terminal_text(terminal.update))
            else:
                items += self._content(call, [item.get("content", item)])
        raw = call.update.get("rawOutput")
        return items or ([] if raw is None else [raw if isinstance(raw, str) else dumps_text(raw)])

    def _content(self, entity: Entity, blocks: Any) -> list[Item]:
        return to_model(blocks, media=entity.seq > self._media_after)
