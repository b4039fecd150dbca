"""What the host has no model for passes, and is logged unless it carries a secret."""

import json
from pathlib import Path

from acp_host.protocol import held_back
from tests.support.client import emit, text_block
from tests.support.databases import sql
from tests.support.waiting import eventually

DOCS = Path(__file__).parents[2] / "docs" / "agents.md"
MODELS = {
    "currentModelId": "small",
    "availableModels": [{"modelId": name, "name": name} for name in ("small", "large")],
}
PROVIDER = {"providerId": "main", "apiType": "openai", "baseUrl": "http://127.0.0.1/"}
PROVIDER |= {"headers": {"X-Odd": "header-s3cret"}}


def relayed(puppet):
    rows = sql(
        puppet.db, "SELECT payload FROM acp_events WHERE kind = '_host/relayed' ORDER BY seq"
    )
    return [json.loads(payload) for (payload,) in rows]


def lenient(client):
    client.validates = False
    return client


def test_unknown_capabilities_pass_both_ways(puppet, connect, agent_version, version):
    offers = {"quota": {}, "futureThing": {"_meta": {"deep": 1}}}
    hello = {"_meta": {"steering": {"supported": True}}, "futureField": 1}
    puppet.set(version=agent_version, offers=offers, hello=hello, can=["options", "futureVerb"])
    client = puppet.host(version, {"auth": {"_meta": {"gateway": True}}, "futureThing": {"a": 1}})
    offered = client.agent["agentCapabilities" if version == 1 else "capabilities"]
    assert offered.items() >= offers.items() and client.agent.items() >= hello.items()
    assert offered["sessionCapabilities" if version == 1 else "session"].keys() > {
        "options",
        "futureVerb",
    }
    told = puppet.heard("initialize")[-1][
        "clientCapabilities" if agent_version == 1 else "capabilities"
    ]
    assert (told["auth"], told["futureThing"]) == ({"_meta": {"gateway": True}}, {"a": 1})


def test_what_is_held_back_is_neither_advertised_nor_passed_and_is_documented(puppet):
    air = {"jetbrains": {"air": {"capabilities": ["goal", "sessionRewind", "sessionIndex"]}}}
    results = {method: {} for method in held_back.METHODS}
    puppet.set(hello={"_meta": {"sessionRead": {"supported": True}, **air}}, results=results)
    client = puppet.host(1, {"_meta": air, "session": {"cursors": {}}})
    kept = {"jetbrains": {"air": {"capabilities": ["goal"]}}}
    assert client.agent["_meta"].keys() == {"jetbrains", "steering"}
    assert client.agent["_meta"]["jetbrains"]["air"]["capabilities"] == ["goal", "sessionRewind"]
    assert puppet.heard("initialize")[0]["clientCapabilities"] == {"_meta": kept, "session": {}}
    session, manual = client.new_session(), DOCS.read_text()
    for method in held_back.METHODS:
        assert client.refused(method, {"sessionId": session}) in (-32601, -32602)
        assert not puppet.heard(method)
    for name in (*held_back.METHODS, *held_back.UPDATES, *held_back.SERVED):
        assert f"`{name}`" in manual


def test_unknown_fields_and_updates_reach_a_v1_client_as_sent(puppet):
    puppet.set(opened={"futureField": 1}, results={"session/set_mode": {"_meta": {"mode": 1}}})
    client = lenient(puppet.host(1))
    session = client.new_session(futureOption=2)
    assert client.setup["futureField"] == 1 and puppet.heard("session/new")[0]["futureOption"] == 2
    updates = [
        {"sessionUpdate": "future_kind", "what": 1},
        {"sessionUpdate": "tool_call", "toolCallId": "t", "title": "A", "kind": "future"}
        | {"content": [{"type": "future"}]},
        {"sessionUpdate": "agent_message_chunk", "messageId": "m", "content": {"type": "future"}}
        | {"_meta": {"inner": 1}},
    ]
    sent = [{"update": update, "_meta": {"outer": 1}, "futureField": 3} for update in updates]
    steps = [
        ("send", {"method": "session/update", "params": {"sessionId": "$SESSION", **p}})
        for p in sent
    ]
    ending = {"stopReason": "end_turn", "userMessageId": "u", "usage": None}
    turn = client.start_prompt(session, *steps, ("end", ending), messageId="u")
    assert turn.result() == ending and puppet.heard("session/prompt")[0]["messageId"] == "u"
    expected = [{"sessionId": session, **params} for params in sent]
    assert [f["params"] for f in client.received("session/update")][-3:] == expected
    since = client.mark()
    client.load(session)
    assert [f["params"] for f in client.received("session/update", since)][1:4] == expected
    assert client.setup["futureField"] == 1
    choice = {"sessionId": session, "modeId": "code", "_meta": {"why": 1}}
    assert client.request("session/set_mode", choice) == {"_meta": {"mode": 1}}
    assert puppet.heard("session/set_mode")[0]["_meta"] == {"why": 1}


def test_a_replay_has_the_meta_of_a_message_with_no_id(puppet):
    client = puppet.host(1)
    session = client.new_session()
    first = emit("agent_message_chunk", content=text_block("One "), _meta={"from": "helper"})
    client.prompt(session, first, ("say", "two"))
    (message,) = client.load(session).of("agent")
    assert (message["content"], message["_meta"]) == ([text_block("One two")], {"from": "helper"})


def test_unknown_methods_pass_both_ways_and_are_logged_without_secrets(puppet, agent_version):
    results = {"quota/status": {"pools": []}, "vendor/do": {"done": 1}}
    puppet.set(version=agent_version, results=results)
    client = lenient(puppet.host())
    session = client.new_session()
    assert client.request("quota/status") == {"pools": []}
    assert client.request("vendor/do", {"sessionId": "not-open"}) == {"done": 1}
    asked = {"sessionId": session, "what": "tidy", "apiKey": "s3cret", "env": [{"value": "s3cret"}]}
    assert client.request("vendor/do", asked) == {"done": 1}
    assert puppet.heard("vendor/do")[-1]["apiKey"] == "s3cret"
    client.handlers["vendor/ask"] = lambda params: {"answer": params["sessionId"] == session}
    news = ("send", {"method": "quota/status_update", "params": {"pools": []}})
    assert client.prompt(session, news, ("request", "vendor/ask", {"q": 1})) == '{"answer": true}'
    assert client.received("quota/status_update")[0]["params"] == {"pools": []}
    facts = relayed(puppet)
    assert [(f["to"], f["method"], f.get("result")) for f in facts] == [
        ("agent", "vendor/do", None),
        ("client", "vendor/do", {"done": 1}),
        ("client", "vendor/ask", None),
        ("agent", "vendor/ask", {"answer": True}),
    ]
    assert facts[0]["params"]["what"] == "tidy" and b"s3cret" not in puppet.stored()


def test_a_client_can_withdraw_what_it_passed(puppet, gate):
    puppet.set(gates={"vendor/slow": str((held := gate()).path)})
    client = puppet.host()
    call = client.start("vendor/slow", {"sessionId": client.new_session()})
    held.wait_until_reached()
    call.cancel()
    assert call.error()["code"] == -32800
    eventually(lambda: puppet.heard("$/cancel_request"))


def test_mcp_messages_go_to_the_client_that_has_the_server(puppet, agent_version, version):
    client = lenient(puppet.host(version))
    session = client.new_session(mcpServers=[{"type": "acp", "name": "a", "serverId": "s"}])
    client.handlers["mcp/message"] = lambda params: {"result": params["sessionId"] == session}
    inner = {"serverId": "s", "requestId": 1, "method": "tools/list"}
    assert client.prompt(session, ("request", "mcp/message", inner)) == '{"result": true}'
    client.notify("mcp/message", inner)
    assert eventually(lambda: puppet.heard("mcp/message")) == [inner]


def test_a_logins_payload_and_a_provider_are_set_again_but_never_logged(
    puppet, agent_version, version
):
    names = ("authenticate", "auth/login")
    kinds = [{"id": "e", "methodId": "e", "name": "E", "type": "env_var", "vars": []}]
    results = {method: {} for method in (*names, "providers/set")}
    puppet.set(version=agent_version, results=results, hello={"authMethods": kinds})
    client = lenient(puppet.host(version))
    assert client.agent["authMethods"][0]["type"] == "env_var"
    login = {"methodId": "key", "_meta": {"api-key": {"apiKey": "login-s3cret"}}}
    client.request(names[version - 1], login)
    client.request("providers/set", PROVIDER | {"apiType": "first"})
    client.request("providers/set", PROVIDER)
    session = client.new_session()
    (puppet.folder / "leak").write_text("Rejected login-s3cret and header-s3cret")
    error = client.start_prompt(session, ("leak", "crash")).outcome()["error"]
    assert error["message"].endswith("Rejected [hidden] and [hidden]")
    client.prompt(session, "next")
    assert puppet.heard(names[agent_version - 1]) == [login] * 2
    assert puppet.heard("providers/set")[1:] == [PROVIDER] * 2
    assert b"s3cret" not in puppet.stored() and "s3cret" not in client.wire.stderr


def test_a_provider_that_cannot_be_set_again_stops_the_prompt(puppet):
    puppet.set(results={"providers/set": {}})
    client = puppet.host(1)
    client.request("providers/set", PROVIDER)
    session = client.new_session()
    puppet.set(refuses=["providers/set"])
    client.prompt(session, ("crash", "bye"), expect="error")
    message = client.start_prompt(session, "private").error()["message"]
    assert "refused the provider main" in message and "s3cret" not in message
    assert len(puppet.heard("session/prompt")) == 1


def test_models_can_be_chosen_in_both_versions_and_come_back(puppet):
    opened = {"models": MODELS, "configOptions": []}
    puppet.set(restore="none", opened=opened, results={"session/set_model": {}})
    client = lenient(puppet.host(1))
    session = client.new_session()
    assert client.setup["models"] == MODELS
    client.request("session/set_model", {"sessionId": session, "modelId": "large"})
    client.kill()
    client = lenient(puppet.host(1))
    client.load(session)
    assert client.setup["models"]["currentModelId"] == "large"
    newer = puppet.host(2)
    newer.resume(session)
    newer.prompt(session, "hi")
    newer.configure(session, "model", "small")
    assert [each["modelId"] for each in puppet.heard("session/set_model")] == [
        "large",
        "large",
        "small",
    ]


def test_options_come_from_the_agent_or_from_the_log(puppet, version):
    option = {"id": "a", "name": "A", "type": "select", "currentValue": "1"}
    option["options"] = [{"value": "1", "name": "1"}]
    puppet.set(can=["options"], results={"session/options": {"configOptions": [option]}})
    client = puppet.host(version)
    (offered,) = client.request("session/options", {"cwd": "/"})["configOptions"]
    assert offered["id" if version == 1 else "configId"] == "a"
    client.configure(session := client.new_session(), "model", "large")
    kept = client.request("session/options", {"cwd": client.cwd, "sessionId": session})
    assert kept["configOptions"][-1]["currentValue"] == "large"
    assert len(puppet.heard("session/options")) == 1


def test_a_question_before_the_session_exists_is_asked_and_logged(puppet, agent_version, version):
    options = [{"optionId": "yes", "name": "Trust", "kind": "allow_once"}]
    about = {"toolCall": {"toolCallId": "t"}} if agent_version == 1 else {"title": "Trust it?"}
    ask = ("request", "session/request_permission", {"options": options, **about})
    puppet.set(version=agent_version, before={"session/new": [ask]})
    client = puppet.host(version)
    opening = client.start("session/new", client.setup_params())
    client.choose(client.asked(), "yes")
    client.wait_text("selected", session=opening.result()["sessionId"])
    assert [fact["result"]["outcome"]["optionId"] for fact in relayed(puppet)] == ["yes"]


def test_the_mode_that_the_agent_reports_wins_over_the_one_asked_for(puppet, version):
    puppet.set(before={"session/set_mode": [emit("current_mode_update", currentModeId="ask")]})
    client = puppet.host(version)
    options = client.configure(client.new_session(), "mode", "code")["configOptions"]
    assert options[0]["currentValue"] == "ask"


def test_secrets_that_an_agent_repeats_or_asks_for_are_not_logged(puppet):
    server = {
        "name": "a",
        "command": "/a",
        "args": [],
        "env": [{"name": "KEY", "value": "s3cret-1"}],
    }
    puppet.set(
        results={"vendor/do": {}}, before={"vendor/do": [emit("_mcp_status", servers=[server])]}
    )
    client = lenient(puppet.host(1))
    session = client.new_session(mcpServers=[server])
    client.request("vendor/do", {"sessionId": session})
    client.handlers["_auth/fetch"] = lambda params: {"value": "s3cret-2"}
    client.prompt(
        session, ("send", {"id": "q", "method": "_auth/fetch", "params": {"sessionId": "$SESSION"}})
    )
    eventually(lambda: [fact for fact in relayed(puppet) if fact["method"] == "_auth/fetch"][1:])
    assert b"_mcp_status" in puppet.stored() and b"s3cret" not in puppet.stored()


def test_extra_fields_pass_on_early_commands_and_unchanged_options(puppet):
    offered = [{"name": "review", "description": "Review"}]
    commands = emit("available_commands_update", availableCommands=offered, futureField=1)
    puppet.set(before={"session/new": [commands]})
    client = lenient(puppet.host(1))
    session = client.new_session()
    client.wait_update("available_commands_update", futureField=1)
    options = [each for each in client.setup["configOptions"] if each["id"] == "model"]
    client.prompt(session, emit("config_option_update", configOptions=options, futureField=2))
    assert client.updates(kind="config_option_update")[-1]["futureField"] == 2


def test_a_notification_whose_params_are_an_array_passes(puppet):
    client = lenient(puppet.host(1))
    client.prompt(client.new_session(), ("send", {"method": "_puppet/list", "params": [1, "two"]}))
    assert client.asked("_puppet/list")["params"] == [1, "two"]
