"""How `acp_host.testing` answers questions."""

import pytest

from acp_host.testing import connect


async def ask(turn):
    await turn.say("yes" if await turn.approve(turn.text) else "no")


@pytest.mark.anyio
async def test_a_function_answers_with_a_boolean_an_option_or_nothing():
    answers = {"true": True, "false": False, "option": "allow", "nothing": None}
    async with connect(ask) as client:
        client.allow = lambda request: answers[request["title"]]
        texts = [(await client.prompt(title)).text for title in answers]
    assert texts == ["yes", "no", "yes", "no"]


@pytest.mark.anyio
@pytest.mark.parametrize("failure", [AssertionError, pytest.fail.Exception])
async def test_a_failure_while_answering_reaches_the_test(failure):
    def refuse(request):
        raise failure("an unexpected question")

    async with connect(ask) as client:
        client.allow = refuse
        with pytest.raises(failure, match="an unexpected question"):
            await client.prompt("first")
        client.allow = True
        assert (await client.prompt("second")).text == "yes"
