"""What tokens cost at list prices, from the table that comes with genai-prices. No network."""

import re
from functools import lru_cache
from typing import Final

from acp_host.conversation.events import to_datetime
from acp_host.conversation.usage import Tokens

CURRENCY: Final = "USD"
_DAY_MS: Final = 86_400_000
_SAMPLE: Final = 1000  # tokens


def estimate(model: str, tokens: Tokens, at: int) -> float | None:
    """None if the model's prices, or the counts, are unknown."""
    if "input" not in tokens or "output" not in tokens or not model:
        return None
    if (rates := _rates(model, at // _DAY_MS)) is None:
        return None
    cached, written = tokens.get("cached", 0), tokens.get("cache_write", 0)
    counts = max(tokens["input"] - cached - written, 0), cached, written, tokens["output"]
    return sum(count * rate for count, rate in zip(counts, rates, strict=True))


@lru_cache(4096)
def _rates(model: str, day: int) -> tuple[float, ...] | None:
    """Of each kind of token, in a short request: a turn's sum hides how long each was."""
    from genai_prices import Usage, calc_price  # it takes 0.4 s, so only readers import it

    samples = (
        Usage(input_tokens=_SAMPLE),
        Usage(input_tokens=_SAMPLE, cache_read_tokens=_SAMPLE),
        Usage(input_tokens=_SAMPLE, cache_write_tokens=_SAMPLE),
        Usage(output_tokens=_SAMPLE),
    )
    name, when = re.sub(r"\[.*\]$", "", model), to_datetime(day * _DAY_MS) if day else None
    *provider, rest = re.split("[:/]", name, maxsplit=1)
    for provider_id, reference in ((None, name), ("".join(provider) or None, rest), (None, rest)):
        try:
            prices = [
                calc_price(usage, reference, provider_id=provider_id, genai_request_timestamp=when)
                for usage in samples
            ]
        except LookupError, ValueError:
            continue
        return tuple(float(price.total_price) / _SAMPLE for price in prices)
    return None
