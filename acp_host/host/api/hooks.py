"""Calling an operator's function, which may be async or not, and may do anything."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, Final

from acp_host.host.api.containment import contained

TIME_LIMIT: Final = 30.0


async def call[T](hook: Callable[[T], Any], argument: T) -> Any:
    """Raises only an `Exception`. A plain function runs in a thread, so it may block."""
    with contained():
        async with asyncio.timeout(TIME_LIMIT):
            result = await asyncio.to_thread(hook, argument)
            return await result if inspect.isawaitable(result) else result
