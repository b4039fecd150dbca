"""Testing a backend with the in-memory client. Run `pytest` in this folder."""

import pytest
from notebook import Notebook

from acp_host.testing import connect


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_only_allowed_notes_are_kept(anyio_backend):
    async with connect(Notebook()) as client:
        await client.configure("numbered", True)
        assert (await client.prompt("Skip this")).tool_calls[0]["status"] == "failed"
        client.allow = True
        assert (await client.prompt("Buy milk")).text == "1. Buy milk\n"
