"""The slips of a first backend, and what its author is told."""

import asyncio
import subprocess

import anyio
import pytest

from acp_host import Backend, Host
from acp_host.testing import connect
from tests.support.processes import ACP_HOST

FLAG = {"configId": "flag", "name": "Flag", "type": "boolean"}
MODE = {"id": "mode", "name": "Mode", "type": "select", "currentValue": "ask"}


def not_async(turn):
    return "Hello"


async def generator(turn):
    yield "Hello"


class NotAsync(Backend):
    def reply(self, turn):
        pass


async def returns_its_answer(turn):
    return "Hello"


@pytest.mark.anyio
@pytest.mark.parametrize("backend", [not_async, generator, NotAsync(), returns_its_answer])
async def test_a_reply_of_the_wrong_kind_is_told_how_to_speak(backend):
    async with connect(backend) as client:
        assert "await turn.say(text)" in str((await client.prompt("Hi")).error)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "allowed",
    [
        lambda turn: turn.approve("Erase?"),
        lambda turn: turn.request_permission("Erase?", []) != "reject",
        lambda turn: turn.elicit("Erase?", {}),
    ],
)
async def test_a_question_that_is_not_awaited_never_approves(allowed):
    async def reply(turn):
        if allowed(turn):
            await turn.say("Erased")

    async with connect(reply) as client:
        answer = await client.prompt("Hi")
    assert answer.text == ""
    assert "needs `await`" in str(answer.error)


@pytest.mark.anyio
async def test_questions_can_be_tasks_and_a_lambda_can_reply():
    async def reply(turn):
        async with anyio.create_task_group() as group:
            group.start_soon(turn.approve, "One?")
        cancelled = asyncio.create_task(turn.approve("Never?"))
        cancelled.cancel()
        await asyncio.wait([cancelled])
        answers = await asyncio.gather(turn.approve("Two?"), turn.approve("Three?"))
        await turn.say(str([*answers, cancelled.cancelled()]))

    async with connect(lambda turn: reply(turn)) as client:
        client.allow = True
        assert (await client.prompt("Hi")).text == "[True, True, True]"
        assert len(client.questions) == 3


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"config_options": [FLAG]}, "currentValue of the config option 'flag'.*True or False"),
        ({"config_options": FLAG}, "config_options must be a list"),
        ({"config_options": [MODE | {"options": ["ask"]}]}, "one of its options"),
        ({"config_options": [{"configId": "flag"}]}, "needs text for: name, type"),
        ({"commands": ["help"]}, "commands must be a list"),
        ({"commands": [{"name": "help"}]}, "needs text for: description"),
    ],
)
def test_what_no_client_could_show_is_refused_at_the_start(members, cause):
    with pytest.raises(ValueError, match=cause):
        Host(type("Mine", (Backend,), members)())


@pytest.mark.anyio
async def test_an_option_may_have_the_shape_of_v1():
    class Mine(Backend):
        config_options = (MODE | {"options": [{"value": "ask", "name": "Ask"}]},)

        async def reply(self, turn):
            await turn.say(turn.config["mode"])

    async with connect(Mine()) as client:
        assert (await client.prompt("Hi")).text == "ask"


@pytest.mark.parametrize(
    ("spec", "cause"), [("mine:Mine", "must be a list"), ("mine.py:Mine", "as in mine:Mine")]
)
def test_the_command_names_the_slip_without_a_traceback(tmp_path, spec, cause):
    source = "from acp_host import Backend\nclass Mine(Backend):\n    commands = ['help']\n"
    (tmp_path / "mine.py").write_text(source)
    command = [*ACP_HOST, "stdio", "--in-process", "--backend", spec]
    result = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    assert result.returncode == 2
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("where", [[], ["--in-process"]])
def test_a_module_that_serves_when_imported_is_told_to_guard_that(tmp_path, where):
    source = "from acp_host import Host\nasync def reply(turn): ...\nHost(reply).run_stdio()\n"
    (tmp_path / "mine.py").write_text(source)
    command = [*ACP_HOST, "stdio", *where, "--backend", "mine:reply"]
    result = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    assert result.returncode == 2
    assert 'if __name__ == "__main__":' in result.stderr and "Traceback" not in result.stderr


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("options", "cause"), [([], "at least one option"), (["a"], "optionId, name, kind")]
)
async def test_a_question_that_nobody_could_answer_is_refused(options, cause):
    async with connect(lambda turn: turn.request_permission("Which?", options)) as client:
        assert cause in (await client.prompt("Hi")).error
        assert not client.questions


def test_a_function_called_reply_is_named_after_its_file():
    async def reply(turn):
        pass

    assert Host(reply).backend.name == "test_backend_mistakes"
    assert Host(returns_its_answer).backend.name == "returns_its_answer"
