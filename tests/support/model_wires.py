"""Each provider format: reading a request into plain items, and streaming a `Reply`.

Call IDs start again in every response, as with some local servers.
"""

import json
import re

OUTPUT_TOKENS = 7


def words(text):
    return re.findall(r"\s*\S+\s*", text)


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(content):
    return "".join(block.get("text", "") for block in _blocks(content))


def _said(role, content):
    return [
        (role, block["text"]) if "text" in block else ("media", json.dumps(block))
        for block in _blocks(content)
    ]


def read_anthropic(body):
    items = []
    for message in body["messages"]:
        for block in _blocks(message["content"]):
            if block["type"] == "thinking":
                items.append(("thought", block["thinking"], block["signature"]))
            elif block["type"] == "tool_use":
                items.append(("call", block["id"], block["name"], block["input"]))
            elif block["type"] == "tool_result":
                items.append(("result", block["tool_use_id"], _text(block["content"])))
                items += [item for item in _said("", block["content"]) if item[0] == "media"]
            else:
                items += _said(message["role"], [block])
    return _text(body.get("system")), items


def write_anthropic(reply, model, tokens, number):
    usage = {"input_tokens": tokens, "output_tokens": 0}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    blocks = []
    if reply.thought:
        deltas = [{"type": "thinking_delta", "thinking": word} for word in words(reply.thought)]
        deltas.append({"type": "signature_delta", "signature": reply.signature})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if reply.text:
        deltas = [{"type": "text_delta", "text": word} for word in words(reply.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for index, (name, arguments) in enumerate(reply.calls):
        start = {"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        blocks.append((start, [delta]))
    for index, (start, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    if not reply.cut:
        end = "tool_use" if reply.calls else "end_turn"
        delta = {"stop_reason": {"end": end, "length": "max_tokens"}.get(reply.stop, reply.stop)}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": OUTPUT_TOKENS}}
        yield {"type": "message_stop"}


def read_chat(body):
    system, items = "", []
    for message in body["messages"]:
        if message["role"] in ("system", "developer"):
            system += _text(message["content"])
        elif message["role"] == "tool":
            items.append(("result", message["tool_call_id"], _text(message["content"])))
        else:
            items += _said(message["role"], message.get("content") or None)
            for call in message.get("tool_calls", ()):
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                items.append(("call", call["id"], name, json.loads(arguments)))
    return system, items


def write_chat(reply, model, tokens, number):
    chunk = {"id": f"c{number}", "object": "chat.completion.chunk", "created": 1, "model": model}
    deltas = [{"reasoning_content": word} for word in words(reply.thought)]
    deltas += [{"content": word} for word in words(reply.text)]
    for index, (name, arguments) in enumerate(reply.calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": index, "id": f"c_{index}", "type": "function", "function": function}
        deltas.append({"tool_calls": [call]})
    for delta in deltas:
        yield {**chunk, "choices": [{"index": 0, "delta": delta}]}
    if not reply.cut:
        end = "tool_calls" if reply.calls else "stop"
        reason = {"end": end, "refusal": "content_filter"}.get(reply.stop, reply.stop)
        yield {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
        usage = {"prompt_tokens": tokens, "completion_tokens": OUTPUT_TOKENS}
        yield {**chunk, "choices": [], "usage": {**usage, "total_tokens": sum(usage.values())}}


def read_responses(body):
    system, items = body.get("instructions") or "", []
    for item in body["input"]:
        kind = item.get("type")
        if kind == "reasoning":
            items.append(("thought", _text(item["summary"]), item.get("encrypted_content")))
        elif kind == "function_call":
            items.append(("call", item["call_id"], item["name"], json.loads(item["arguments"])))
        elif kind == "function_call_output":
            items.append(("result", item["call_id"], _text(item["output"])))
            items += [each for each in _said("", item["output"]) if each[0] == "media"]
        elif item["role"] in ("system", "developer"):
            system += _text(item["content"])
        else:
            items += _said(item["role"], item["content"])
    return system, items


def write_responses(reply, model, tokens, number):
    for sequence, (kind, fields) in enumerate(_response_events(reply, model, tokens, number)):
        yield {"type": f"response.{kind}", "sequence_number": sequence, **fields}


def _response_events(reply, model, tokens, number):
    response = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model}
    yield "created", {"response": {**response, "status": "in_progress", "output": []}}
    output = []

    def item(start, kind, texts, end):
        place = {"output_index": len(output)}
        yield "output_item.added", {**place, "item": start}
        within = {**place, "item_id": start["id"], "content_index": 0, "summary_index": 0}
        if start["type"] == "reasoning":
            blank = {"type": "summary_text", "text": ""}
            yield "reasoning_summary_part.added", {**within, "part": blank}
        for text in texts:
            yield f"{kind}.delta", {**within, "delta": text, "logprobs": []}
        output.append(start | end)
        yield "output_item.done", {**place, "item": output[-1]}

    if reply.thought:
        start = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
        summary = [{"type": "summary_text", "text": reply.thought}]
        end = {"summary": summary, "encrypted_content": reply.signature}
        yield from item(start, "reasoning_summary_text", words(reply.thought), end)
    if reply.text:
        start = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": []}
        end = {"content": [{"type": "output_text", "text": reply.text, "annotations": []}]}
        yield from item(start, "output_text", words(reply.text), end)
    for index, (name, arguments) in enumerate(reply.calls):
        start = {"type": "function_call", "id": f"fc_{number}_{index}", "call_id": f"c_{index}"}
        start |= {"name": name, "arguments": ""}
        text = json.dumps(arguments)
        yield from item(start, "function_call_arguments", [text], {"arguments": text})
    if not reply.cut:
        usage = {"input_tokens": tokens, "output_tokens": OUTPUT_TOKENS}
        response |= {"output": output, "usage": {**usage, "total_tokens": sum(usage.values())}}
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.stop)
        status = "incomplete" if reason else "completed"
        details = {"reason": reason} if reason else None
        yield status, {"response": {**response, "status": status, "incomplete_details": details}}


BY_PATH = {
    "/v1/messages": (read_anthropic, write_anthropic),
    "/v1/chat/completions": (read_chat, write_chat),
    "/v1/responses": (read_responses, write_responses),
}
