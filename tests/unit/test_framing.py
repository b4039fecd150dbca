import pytest

from acp_host.codec import MAX_DEPTH, dumps_within, loads
from acp_host.protocol.jsonrpc import LineDecoder, Malformed, Notification, Request, parse

PING = b'{"jsonrpc":"2.0","method":"ping"}'


def decode(stream, step, limit=100):
    decoder = LineDecoder(limit)
    pieces = [stream[start : start + step] for start in range(0, len(stream), step)]
    messages = [message for piece in pieces for message in decoder.feed(piece)] + decoder.finish()
    return [m.error.code if isinstance(m, Malformed) else m.method for m in messages]


@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_lines_decode_alike_however_they_are_cut_or_saved(step):
    lines = [b"\xef\xbb\xbf" + PING + b"\r", b"", b" \r", b"x" * 101, PING, b"{", b"[]", PING]
    assert decode(b"\n".join(lines), step) == ["ping", -32600, "ping", -32700, -32600, "ping"]


@pytest.mark.parametrize("step", [1, 10_000])
def test_a_line_at_the_limit_passes(step):
    assert decode(PING.ljust(100) + b"\n", step) == ["ping"]


def test_an_id_is_what_makes_a_request():
    assert parse(PING) == Notification("ping", None)
    assert parse(b'{"jsonrpc":"2.0","id":0,"method":"ping"}') == Request(0, "ping", None)
    assert parse(b'{"jsonrpc":"2.0","id":true,"method":"ping"}').error.code == -32600


def test_half_a_surrogate_pair_is_replaced_and_whole_pairs_are_kept():
    assert loads(rb'{"\ud83d": "\ud83d\ude00 \ude00"}') == {"\ufffd": "😀 \ufffd"}


def test_nesting_is_limited_exactly():
    assert dumps_within(loads("[" * MAX_DEPTH + "]" * MAX_DEPTH))
    with pytest.raises(ValueError, match="nested more than"):
        dumps_within(loads("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1)))


def test_a_malformed_line_is_kept_whole_however_it_arrives():
    decoder = LineDecoder()
    (message,) = [*decoder.feed(b"Wel"), *decoder.feed(b"come!"), *decoder.feed(b"\n")]
    assert message.frame == b"Welcome!"
