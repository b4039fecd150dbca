"""What the model is given after restarts, forks, other backends and compaction."""

import sqlite3
from contextlib import closing

from tests.support.backends import scripted
from tests.support.client import emit, text_block
from tests.support.model_provider import Reply, sign
from tests.support.models import KIT, MODELS, error_of, unasked
from tests.support.waiting import eventually

pytest_plugins = ["tests.support.models"]

NOTE_SIZES = "SELECT sum(length(body)) FROM entities WHERE type = 'note' GROUP BY turn"


def test_a_kill_mid_tool_keeps_the_context_and_the_options(spawn, provider, db, tmp_path):
    backend = "model:openai:tiny,anthropic:claude-sonnet-5-5"
    client = spawn(db, backend=backend)
    session = unasked(client, mcpServers=[KIT])
    client.configure(session, "model", MODELS["anthropic"])
    calls = [("kit__add", {"a": 1, "b": 2}), ("kit__hang", {})]
    provider.script(Reply("Hello", thought="Greet."), Reply(thought="Use both.", calls=calls))
    client.prompt(session, "Hi")
    client.start_prompt(session, "Work")
    client.wait_update("tool_call_update", status="completed")
    eventually((tmp_path / "hung").exists)
    client.kill()

    client = spawn(db, backend=backend)
    client.load(session, mcpServers=[KIT])
    values = {each["configId"]: each["currentValue"] for each in client.setup["configOptions"]}
    assert values == {"mode": "auto", "model": MODELS["anthropic"], "thinking": "default"}
    provider.script(Reply(calls=[("kit__add", {"a": 3, "b": 4})]))
    client.prompt(session, "Go on")

    assert provider.last.body["model"] == "claude-sonnet-5-5"
    assert [text for _, text in provider.last.said] == ["Hi", "Hello", "Work", "Go on"]
    assert provider.last.of("thought") == [(text, sign(text)) for text in ("Greet.", "Use both.")]
    done, interrupted, later = provider.last.results
    assert (done, later) == ("sum 3", "sum 7") and "may or may not" in interrupted
    assert (tmp_path / "runs").read_text() == "1+2\n3+4\n"
    assert (tmp_path / "hung").read_text() == "x"


def test_a_new_host_sends_what_the_old_one_would_have(hosted, provider, model):
    client = hosted(model)
    session = unasked(client, mcpServers=[KIT])
    calls = [("kit__add", {"a": 1, "b": 2}), ("kit__fail", {}), ("kit__picture", {})]
    provider.script(Reply("Let me see.", thought="Tools\nhelp.", calls=calls), "Three")
    client.prompt(session, "Add")
    live = provider.last
    client.close()

    client = hosted(model)
    client.load(session, mcpServers=[KIT])
    client.prompt(session, "Thanks")
    assert provider.last.items == [*live.items, ("assistant", "Three"), ("user", "Thanks")]
    if model == MODELS["anthropic"]:  # its cache and its signatures need the very same prefix
        before = live.body["messages"]
        assert provider.last.body["messages"][: len(before)] == before
        assert provider.last.body["system"] == live.body["system"]
    assert len(live.of("media")) == 1
    assert model == MODELS["chat"] or live.of("thought") == [("Tools\nhelp.", sign("Tools\nhelp."))]


def test_a_cancel_mid_stream_keeps_what_was_said(hosted, provider, model):
    client = hosted(model)
    session = client.new_session()
    provider.script(Reply("One two ", thought="Count.", cut="hang"))
    turn = client.start_prompt(session, "Count")
    client.wait_text("One two")
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"

    client.prompt(session, "Go on")
    assert provider.last.items == [("user", "Count"), ("assistant", "One two "), ("user", "Go on")]


def test_a_change_of_provider_carries_the_conversation_but_no_signature(hosted, provider):
    client = hosted(",".join(MODELS.values()))
    session = client.new_session()
    for name in MODELS.values():
        client.configure(session, "model", name)
        provider.script(Reply(f"I am {name}", thought=f"{name} thinks"))
        client.prompt(session, "Who?")
        assert not provider.last.of("thought")

    assert len({request.path for request in provider.requests}) == 3
    assert all(f"I am {name}" in str(provider.last.said) for name in list(MODELS.values())[:2])


def test_another_backends_turns_are_context_and_the_user_is_told(hosted, provider, model):
    client = hosted(model)
    session = client.new_session()
    client.prompt(session, "First")
    client.close()
    client = hosted(scripted)
    client.load(session)
    call = {"toolCallId": "a b/c", "title": "Read it", "kind": "read", "status": "completed"}
    output = [{"type": "content", "content": text_block("the file's text")}]
    client.prompt(
        session,
        emit("agent_thought_chunk", content=text_block("unsigned")),
        emit("tool_call_update", **call, rawInput="f.txt", content=output),
        emit("tool_call_update", toolCallId="unfinished", title="Run"),
        ("say", "I read it"),
    )
    client.close()

    client = hosted(model)
    client.load(session)
    client.prompt(session, "Third")
    said = [text for _, text in provider.last.said]
    assert said[:2] == ["First", "ok"] and said[3:] == ["I read it", "Third"]
    assert provider.last.of("call")[0][1:] == ("read", {"title": "Read it", "input": "f.txt"})
    assert provider.last.results[0] == "the file's text"
    assert "goes on from its history" in client.view(session).notices[-1]


def test_notes_of_an_unknown_format_are_passed_over(hosted, provider):
    async def later_release(turn):
        await turn.say("From the future")
        await turn.remember("model/response/r", {"format": 2, "parts": 7})

    client = hosted(later_release)
    session = client.new_session()
    client.prompt(session, "Hi")
    client.close()
    client = hosted(MODELS["chat"])
    client.load(session)
    client.prompt(session, "Back")
    assert [text for _, text in provider.last.said] == ["Hi", "From the future", "Back"]


def fork(client, session, **extra):
    return client.request("session/fork", client.setup_params(session, **extra))["sessionId"]


def test_compaction_outlasts_a_kill_and_hides_nothing_from_the_client(spawn, provider, sqlite_db):
    start = {"backend": f"model:{MODELS['chat']}", "env": {"ACP_HOST_CONTEXT_WINDOW": "2000"}}
    provider.window = 2000
    client = spawn(sqlite_db, **start)
    session = client.new_session()
    prompts = [f"prompt {number} " + "x" * 1700 for number in range(4)]
    for prompt in prompts:
        client.prompt(session, prompt)
    assert all(request.tokens <= 2000 for request in provider.requests)
    summary = f"SUMMARY-{len(provider.summaries)}"
    summarised = str([request.items for request in provider.summaries])
    assert all(prompt in summarised for prompt in prompts[:3])
    client.kill()

    client = spawn(sqlite_db, **start)
    view = client.load(session)
    assert view.texts("user") == prompts and view.texts() == ["ok"] * 4
    (compaction,) = view.of("compaction")
    assert (compaction["status"], compaction["summary"]) == ("completed", [text_block(summary)])
    for each in (fork(client, session), session):
        client.prompt(each, "Next")
        first, *rest = (text for _, text in provider.last.said)
        assert summary in first and rest == [prompts[3], "ok", "Next"]

    client.prompt(fork(client, session, cursorId=view.of("user")[1]["id"]), "Instead")
    assert [text for _, text in provider.last.said] == [prompts[0], "ok", "Instead"]


def test_a_window_smaller_than_believed_is_met_by_compacting(hosted, provider, model):
    provider.window = 1000
    client = hosted(model, 1)
    session = client.new_session()
    for letter in "abc":
        client.prompt(session, letter * 1500)

    first, second = (text for _, text in provider.last.said)
    assert "SUMMARY-" in first and second == "c" * 1500
    assert "summary" in client.view(session).notices[0]


def test_a_prompt_that_can_never_fit_fails_alone(hosted, provider):
    provider.window = 1000
    client = hosted(MODELS["chat"], context_window=1000)
    session = client.new_session()
    assert "shorter prompt" in error_of(client.start_prompt(session, "x" * 500_000))["message"]
    assert client.prompt(session, "A short one") == "ok"
    assert len(provider.requests) < 6


def test_notes_repeat_neither_the_answer_nor_earlier_turns(hosted, provider, sqlite_db):
    client = hosted(MODELS["anthropic"])
    session = client.new_session()
    for _ in range(10):
        provider.script(Reply("answer" * 500, thought="thought" * 500))
        client.prompt(session, "question")
    with closing(sqlite3.connect(sqlite_db)) as conn:
        sizes = [size for (size,) in conn.execute(NOTE_SIZES)]
    assert len(sizes) == 10 and max(sizes) < 800


def test_a_rewind_takes_the_model_back_to_before_a_compaction(hosted, provider):
    provider.window = 2000
    client = hosted(MODELS["chat"], context_window=2000)
    session = client.new_session()
    prompts = [f"prompt {number} " + "x" * 1700 for number in range(8)]
    for prompt in prompts:
        client.prompt(session, prompt)
    assert len(client.view(session).of("compaction")) > 1
    client.rewind(session, back=4)
    client.prompt(session, "Next")
    assert [text for _, text in provider.last.said][1:] == [prompts[3], "ok", "Next"]
    client.rewind(session, back=4)
    client.prompt(session, "Again")
    assert [text for _, text in provider.last.said] == [prompts[0], "ok", "Again"]
