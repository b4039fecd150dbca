"""The model backend's answers, settings and errors, in each provider's wire format."""

import base64
import dataclasses
import re
import subprocess
import sys
import threading

import pytest

from acp_host.backends.errors import SpecError
from acp_host.backends.model import backend, from_spec, providers
from acp_host.backends.model.resources import LOADER
from tests.support.client import text_block
from tests.support.model_provider import Reply
from tests.support.model_wires import OUTPUT_TOKENS
from tests.support.models import KEY, MODELS, error_of
from tests.support.needs import ROOT
from tests.support.waiting import PATIENCE

pytest_plugins = ["tests.support.models"]

PIXELS = base64.b64encode(b"some pixels").decode()
IMAGE = {"type": "image", "mimeType": "image/png", "data": PIXELS}


def embedded(uri, **fields):
    return {"type": "resource", "resource": {"uri": uri, **fields}}


def test_text_and_thoughts_stream_and_usage_is_reported(hosted, provider, model, version):
    client = hosted(model, version, context_window=9000)
    session = client.new_session()
    provider.script(Reply("Paris, of course.", thought="An easy one."))
    turn = client.start_prompt(session, "The capital of France?")

    assert turn.stop_reason() == "end_turn"
    view = client.view(session)
    assert view.messages[-2:] == [("thought", "An easy one."), ("agent", "Paris, of course.")]
    assert len(client.updates(kind="agent_message_chunk")) == 3
    tokens = provider.last.tokens
    assert (view.usage["used"], view.usage["size"]) == (tokens + OUTPUT_TOKENS, 9000)
    usage = turn.outcome()["usage"]
    assert (usage["inputTokens"], usage["outputTokens"]) == (tokens, OUTPUT_TOKENS)
    assert KEY in str(provider.last.headers)


def test_images_and_files_reach_the_model_in_this_turn_and_the_next(hosted, provider, model):
    client = hosted(model)
    session = client.new_session()
    pdf, notes = (base64.b64encode(data).decode() for data in (b"%PDF-1", b"\xef\xbb\xbfa,b"))
    client.prompt(
        session,
        IMAGE,
        embedded("file:///a.py", text="print(1)"),
        embedded("file:///b.pdf", blob=pdf, mimeType="application/pdf"),
        embedded("file:///c.csv", blob=notes),
        embedded("file:///d.zip", blob="/////w==", mimeType="application/zip"),
        {"type": "resource_link", "name": "e", "uri": "file:///e.txt"},
    )
    client.prompt(session, "And again?")

    assert len(provider.requests) == 2
    for request in provider.requests:
        (image,), (document,) = request.of("media")
        assert PIXELS in image and pdf in document
        for text in ("a.py", "print(1)", ">\na,b", "d.zip", "file:///e.txt"):
            assert any(text in said for _, said in request.said)
    (notice,) = client.view(session).notices
    assert "d.zip" in notice


def test_an_image_that_the_model_refuses_fails_only_its_own_turn(hosted, provider, model):
    client = hosted(model)
    session = client.new_session()
    provider.takes_media = False
    assert "not supported" in error_of(client.start_prompt(session, "Look", IMAGE))["message"]
    client.prompt(session, "Never mind")
    before = len(provider.requests)

    assert client.prompt(session, "Go on") == "ok"
    assert len(provider.requests) == before + 1
    assert len(client.view(session).notices) == 1


def test_the_token_limit_ends_the_turn_and_its_text_is_kept(hosted, provider, model):
    client = hosted(model)
    session = client.new_session()
    provider.script(Reply("Once upon", calls=[("write", {})], stop="length"))
    client.prompt(session, "A story", expect="max_tokens")
    client.prompt(session, "More")

    assert provider.last.items == [
        ("user", "A story"),
        ("assistant", "Once upon"),
        ("user", "More"),
    ]
    assert not client.view(session).of("tool_call")


@pytest.mark.parametrize("text", ["", "I will"])
def test_a_refused_turn_is_left_out_of_the_next(hosted, provider, model, text):
    client = hosted(model)
    session = client.new_session()
    provider.script("Hello", Reply(text, stop="refusal"))
    client.prompt(session, "Hi")
    client.prompt(session, "Something bad", expect="refusal")
    client.prompt(session, "Something good")

    assert [text for _, text in provider.last.said] == ["Hi", "Hello", "Something good"]


def test_the_system_prompt_is_added_or_replaces_the_default(hosted, provider, model):
    client = hosted(model)
    for mode in ("append", "override"):
        given = {"mode": mode, "content": [text_block("Speak like a pirate.")]}
        client.prompt(client.new_session(systemPrompt=given), "Hi")
    added, replaced = (request.system for request in provider.requests)

    assert client.cwd in added and added.endswith("Speak like a pirate.")
    assert replaced == "Speak like a pirate."


def test_the_thinking_option_reaches_the_provider(hosted, provider):
    client = hosted(MODELS["anthropic"])
    session = client.new_session()
    client.prompt(session, "Hi")
    assert "thinking" not in provider.last.body
    client.configure(session, "thinking", "high")
    client.prompt(session, "Hi")
    assert provider.last.body["thinking"]["type"] in ("enabled", "adaptive")


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, -32603, "_API_KEY"),
        (404, -32603, "Check its name"),
        (429, -32004, "Wait"),
        (500, -32603, "try again"),
    ],
)
def test_a_provider_error_says_what_to_do(hosted, provider, model, status, code, advice):
    client = hosted(model)
    session = client.new_session()
    provider.script(Reply(status=status, error=f"No such model for {KEY}"))
    error = error_of(client.start_prompt(session, "Hi"))

    assert error["code"] == code
    assert advice in error["message"] and KEY not in error["message"]
    provider.replies.clear()
    assert client.prompt(session, "Again") == "ok"


@pytest.mark.parametrize("cut", ["eof", "reset"])
def test_a_cut_stream_is_an_error_and_the_next_prompt_goes_on(hosted, provider, model, cut):
    client = hosted(model)
    session = client.new_session()
    provider.script(Reply("Half an ", thought="Hm.", cut=cut))

    assert "was cut" in error_of(client.start_prompt(session, "Hi"))["message"]
    client.prompt(session, "Go on")
    assert provider.last.items == [("user", "Hi"), ("assistant", "Half an "), ("user", "Go on")]


@pytest.mark.parametrize("name", ["anthropic", "openai"])
def test_without_a_key_prompts_fail_but_list_and_replay_work(hosted, provider, monkeypatch, name):
    client = hosted(f"{name}:tiny")
    session = client.new_session()
    client.prompt(session, "Hi")
    client.close()
    official = dataclasses.replace(providers.PROVIDERS[name], url=provider.url)
    monkeypatch.setitem(providers.PROVIDERS, name, official)
    monkeypatch.delenv(f"{name.upper()}_BASE_URL")
    monkeypatch.delenv(f"{name.upper()}_API_KEY")

    client = hosted(f"{name}:tiny")
    assert [row["sessionId"] for row in client.list_sessions()] == [session]
    assert client.load(session).texts() == ["ok"]
    assert f"Set {name.upper()}_API_KEY" in error_of(client.start_prompt(session, "Hi"))["message"]
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("name", "listed"),
    [("llamacpp", {"meta": {"n_ctx": 2048}}), ("vllm", {"max_model_len": 2048}), ("ollama", {})],
)
def test_a_local_server_needs_no_key_and_gets_no_other(hosted, provider, monkeypatch, name, listed):
    monkeypatch.delenv(f"{name.upper()}_API_KEY")
    monkeypatch.setenv(f"{name.upper()}_BASE_URL", f"{provider.url}/")
    provider.listed = listed
    client = hosted(f"{name}:tiny:8b")
    client.prompt(client.new_session(), "Hi")

    assert provider.last.body["model"] == "tiny:8b"
    assert KEY not in str(provider.last.headers)
    assert client.view().usage["size"] == (2048 if listed else 4096)


def test_a_spec_lists_models():
    models = from_spec("Ollama:qwen3:8b, llama3:1b,openai:gpt-5").models
    assert list(models) == ["ollama:qwen3:8b", "ollama:llama3:1b", "openai:gpt-5"]


@pytest.mark.parametrize("spec", ["", "gpt-5", "openai", "openai:", "acme:big", "openai:a,"])
def test_a_bad_spec_says_what_to_write(spec):
    with pytest.raises(SpecError, match="model:PROVIDER:NAME"):
        from_spec(spec)


def test_a_bad_window_or_a_missing_extra_says_what_to_do(monkeypatch):
    monkeypatch.setenv(backend.WINDOW_VARIABLE, "16,384")
    assert from_spec("openai:a").context_window == 16384
    monkeypatch.setenv(backend.WINDOW_VARIABLE, "big")
    with pytest.raises(SpecError, match="number of tokens"):
        from_spec("openai:a")
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    with pytest.raises(SpecError, match=r"acp-host\[model\]"):
        from_spec("openai:a")


def test_making_the_backend_imports_no_sdk():
    code = (
        "import sys; from acp_host.backends.spec import load_backend;"
        "load_backend('model:openai:a');"
        "print(*{'pydantic_ai', 'openai', 'anthropic', 'mcp', 'httpx2'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_the_host_answers_and_cancels_while_the_sdk_loads(hosted, provider):
    loaded = threading.Event()
    LOADER.submit(loaded.wait, PATIENCE)  # it has one thread, so the SDK's import waits
    client = hosted(MODELS["chat"])
    session = client.new_session()
    turn = client.start_prompt(session, "Hi")
    client.wait_update("state_update", state="running")
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"
    loaded.set()
    assert client.prompt(session, "Again") == "ok"


def test_the_specs_in_the_manual_answer(hosted, provider):
    specs = re.findall(r"^\| `model:(\S+)`", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    assert len(specs) == 6
    for spec in specs:
        client = hosted(from_spec(spec))
        assert client.prompt(client.new_session(), "Hi") == "ok"
