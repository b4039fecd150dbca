"""Updates a second, to one client and to many."""

import selectors
import sys
import time
from contextlib import ExitStack
from itertools import count

from benchmarks.client import END_OF_TURN, answer_texts, check_chunks, parse, updates


def stream_rate(rig, client, chunks=200_000):
    with client:
        return rig.median(lambda: client.stream(client.new_session(), rig.size(chunks)))


def against_baseline(rig, work, rate, target=None):
    ratio = rate / rig.baseline
    verdict = (f"{target} x TS", ratio >= target) if target else ()
    rig.report(work, f"{rate:,.0f}/s, {ratio:.2f} x TS", *verdict, rate=rate)


def one_client(rig):
    assert rig.baseline
    for version in (1, 2):
        rate = stream_rate(rig, rig.in_process(rig.sqlite(), version=version))
        against_baseline(rig, f"`turn.say`, in process, v{version}", rate, 1.5)
        with rig.background(rig.sqlite()) as relay:
            rate = stream_rate(rig, relay(version))
        against_baseline(rig, f"`turn.say`, background host, v{version}", rate, 1.2)
    rate = stream_rate(rig, rig.in_process(rig.postgres()))
    against_baseline(rig, "`turn.say`, in process, PostgreSQL", rate)
    agent = ("--", sys.executable, "-m", "benchmarks.agents.firehose")
    rate = stream_rate(rig, rig.in_process(rig.sqlite(), *agent))
    against_baseline(rig, "a wrapped agent's chunks", rate, 0.6)


def python_sdk(rig):
    def spawn():
        return rig.spawn(sys.executable, "-m", "benchmarks.agents.python_sdk")

    against_baseline(rig, "the Python SDK, storing nothing", stream_rate(rig, spawn(), 20_000))
    steps, tags = rig.size(2000), count()

    def mix_rate(client):
        seconds, parts = client.turn(client.new_session(), mix=steps, tag=str(next(tags)))
        sent = [u for u in updates(parse(parts)) if u["sessionUpdate"] != "session_info_update"]
        assert len(sent) == steps * 20
        assert sum(update.get("status") == "completed" for update in sent) == steps
        return len(sent) / seconds

    with spawn() as theirs, rig.in_process(rig.sqlite()) as ours:
        sdk, rate = (rig.median(lambda c=client: mix_rate(c)) for client in (theirs, ours))
    result = f"{rate:,.0f}/s, {rate / sdk:.1f} x the Python SDK's {sdk:,.0f}/s"
    rig.report("tool calls, plans and thoughts through `turn.emit`", result, "3 x", rate >= 3 * sdk)


def model_hosts(rig):
    def rate(python, host, storage):
        chunks = rig.size(5000)

        def measure():
            seconds, parts = client.turn(client.new_session(), chunks=chunks)
            assert sum(map(len, answer_texts(parse(parts)))) == chunks * 7
            return chunks / seconds

        with rig.spawn(python, "-m", "benchmarks.agents.scripted_model", host, storage) as client:
            return rig.median(measure)

    theirs = rate(rig.rival_python("pydantic-acp==1.10.0"), "pydantic-acp", rig.sqlite())
    against_baseline(rig, "pydantic-acp with its file store", theirs)
    ours = rate(sys.executable, "acp-host", rig.sqlite())
    result = f"{ours:,.0f}/s, {ours / theirs:.1f} x pydantic-acp"
    rig.report("the model backend, same pydantic-ai agent", result, "2 x", ours >= 2 * theirs, ours)


def _deliveries(clients, session_id, chunks):
    """Deliveries a second, until every one of these clients has the whole turn."""
    received = {client: [] for client in clients}
    with selectors.DefaultSelector() as selector:
        for client in clients:
            selector.register(client.fd, selectors.EVENT_READ, client)
        start = time.perf_counter()
        clients[0].start_turn(session_id, chunks=chunks)
        while selector.get_map():
            for key, _ in selector.select():
                parts = received[key.data]
                parts.append(key.data.read())
                tail = b"".join(part[-200:] for part in parts[-2:])
                if END_OF_TURN in tail and tail.endswith(b"\n"):
                    selector.unregister(key.fd)
        seconds = time.perf_counter() - start
    check_chunks(parse(received[clients[0]]), chunks)
    streams = (b"".join(parts) for parts in received.values())
    assert len({hash(data[data.index(b'"agent_message_chunk"') :]) for data in streams}) == 1
    return chunks * len(clients) / seconds


def _fan_out(rig, relay, size, stalled=0):
    with ExitStack() as stack:
        clients = [stack.enter_context(relay(2)) for _ in range(size + stalled)]
        session_id = clients[0].new_session()
        for client in clients[1:]:
            client.open("session/resume", session_id)
        chunks = rig.size(1_280_000 // size)
        return rig.median(lambda: _deliveries(clients[:size], session_id, chunks))


def many_clients(rig):
    with rig.background(rig.sqlite()) as relay:
        rates = {size: _fan_out(rig, relay, size) for size in (8, 64)}
        with_stalled = _fan_out(rig, relay, 8, stalled=1)
    for size, rate in rates.items():
        result = f"{rate:,.0f} deliveries/s, {rate / rig.baseline:.1f} x TS"
        rig.report(f"one session, {size} clients", result, "4 x TS", rate >= 4 * rig.baseline)
    cost = 1 - with_stalled / rates[8]
    rig.report("what a stalled ninth client costs the 8", f"{cost:.0%}", "under 10%", cost < 0.1)
