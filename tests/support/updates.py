"""Session updates for tests: a few builders, and a Hypothesis strategy."""

from base64 import b64encode

from hypothesis import strategies as st


def text(value):
    return {"type": "text", "text": value}


def update(kind, /, **fields):
    return {"sessionUpdate": kind, **fields}


def chunk(value, message_id=None, kind="agent_message_chunk", **fields):
    named = {"messageId": message_id} if message_id else {}
    return update(kind, **named, **fields, content=text(value))


def message(value, message_id, kind="agent_message"):
    return update(kind, messageId=message_id, content=[text(value)])


def user(value, message_id):
    return message(value, message_id, "user_message")


def tool(call_id="t1", output=None, **fields):
    if output is not None:
        fields["content"] = [{"type": "content", "content": text(output)}]
    return {"sessionUpdate": "tool_call_update", "toolCallId": call_id, **fields}


def state(name, **fields):
    return {"sessionUpdate": "state_update", "state": name, **fields}


def turn(prompt, *updates):
    asked = update("user_message", content=[text(prompt)])
    return [asked, state("running"), *updates, state("idle", stopReason="end_turn")]


texts = st.text(st.sampled_from('ab \n\0"\\%é漢😀'), max_size=6)
_ids = st.sampled_from("123")
_meta = st.none() | st.dictionaries(st.sampled_from("xy"), st.none() | st.integers(0, 2))
_blocks = st.builds(text, texts) | st.just({"type": "image", "data": "AA==", "mimeType": "i/p"})
_long = st.builds(lambda a, b, n: a + "line of output\n" * n + b, texts, texts, st.integers(40, 44))


def _update(kind, required, optional=None):
    return st.fixed_dictionaries({"sessionUpdate": kind, **required}, optional=optional)


_chunk_kinds = st.sampled_from(["agent_message_chunk", "agent_thought_chunk", "user_message_chunk"])
updates = st.one_of(
    st.builds(chunk, texts, _ids, _chunk_kinds),
    st.builds(chunk, texts, st.just("m1")),
    _update(_chunk_kinds, {"messageId": _ids, "content": _blocks}, {"_meta": _meta}),
    _update(
        st.sampled_from(["agent_message", "user_message"]),
        {"messageId": _ids},
        {"content": st.none() | st.lists(_blocks, max_size=3), "_meta": _meta},
    ),
    _update(
        st.just("tool_call_update"),
        {"toolCallId": _ids},
        {
            "title": st.none() | texts,
            "status": st.sampled_from([None, "pending", "in_progress", "completed", "cancelled"]),
            "rawOutput": _long,
            "_meta": _meta,
        },
    ),
    st.builds(tool, _ids, _long),
    _update(
        st.just("tool_call_content_chunk"),
        {"toolCallId": _ids, "content": _blocks.map(lambda b: {"type": "content", "content": b})},
    ),
    _update(
        st.just("terminal_output_chunk"),
        {"terminalId": _ids, "data": st.binary(max_size=4).map(lambda b: b64encode(b).decode())},
    ),
    _update(st.just("plan_removed"), {"planId": _ids}),
    _ids.map(
        lambda plan_id: {
            "sessionUpdate": "plan_update",
            "plan": {"type": "items", "planId": plan_id, "entries": []},
        }
    ),
    st.builds(state, st.sampled_from(["running", "idle"])),
    _update(st.just("session_info_update"), {}, {"title": st.none() | texts, "_meta": _meta}),
    _update(st.just("usage_update"), {}, {"used": st.integers(0, 2**63), "size": st.just(9)}),
    _update(st.just("_custom"), {"anything": texts}),
)
