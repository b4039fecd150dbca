"""Updates a second, to one client and to many."""

import selectors
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from itertools import count

from benchmarks.client import END_OF_TURN, answer_texts, check_chunks, parse, updates


def against_baseline(rig, work, measure):
    rate, baseline = rig.beside_baseline(measure)
    rig.report(work, f"{rate:,.0f}/s, {rate / baseline:.2f} x TS", rate)


def stream(rig, work, client, chunks=100_000):
    with client:
        against_baseline(rig, work, lambda: client.stream(client.new_session(), rig.size(chunks)))


def one_client(rig):
    for version in (1, 2):
        client = rig.in_process(rig.sqlite(), version=version)
        stream(rig, f"`turn.say`, in process, v{version}", client)
        with rig.background(rig.sqlite()) as relay:
            stream(rig, f"`turn.say`, background host, v{version}", relay(version))
    stream(rig, "`turn.say`, in process, PostgreSQL", rig.in_process(rig.postgres()))
    agent = ("--", sys.executable, "-m", "benchmarks.agents.firehose")
    stream(rig, "a wrapped agent's chunks", rig.in_process(rig.sqlite(), *agent))


def python_sdk(rig):
    def spawn():
        return rig.spawn(sys.executable, "-m", "benchmarks.agents.python_sdk")

    stream(rig, "the Python SDK, storing nothing", spawn(), chunks=20_000)
    steps, tags = rig.size(2000), count()

    def mix_rate(client):
        seconds, parts = client.turn(client.new_session(), mix=steps, tag=str(next(tags)))
        sent = [u for u in updates(parse(parts)) if u["sessionUpdate"] != "session_info_update"]
        assert len(sent) == steps * 20
        assert sum(update.get("status") == "completed" for update in sent) == steps
        return len(sent) / seconds

    with spawn() as theirs, rig.in_process(rig.sqlite()) as ours:
        sdk, rate = rig.medians(lambda: mix_rate(theirs), lambda: mix_rate(ours))
    result = f"{rate:,.0f}/s, {rate / sdk:.1f} x the Python SDK's {sdk:,.0f}/s"
    rig.report("tool calls, plans and thoughts through `turn.emit`", result)


def model_hosts(rig):
    chunks, program = rig.size(5000), ("-m", "benchmarks.agents.scripted_model")

    def rate(client):
        seconds, parts = client.turn(client.new_session(), chunks=chunks)
        assert sum(map(len, answer_texts(parse(parts)))) == chunks * 7
        return chunks / seconds

    def ceiling(python):
        alone = [python, *program, "alone", str(chunks)]
        return float(subprocess.check_output(alone, env=rig.env))

    rival_python = rig.rival_python("pydantic-acp==1.10.0")
    with (
        rig.spawn(rival_python, *program, "pydantic-acp", rig.sqlite()) as rival,
        rig.spawn(sys.executable, *program, "acp-host", rig.sqlite()) as host,
    ):
        theirs, ours, alone = rig.medians(
            lambda: rate(rival), lambda: rate(host), lambda: ceiling(sys.executable)
        )
    result = f"{alone:,.0f}/s in our version, {ceiling(rival_python):,.0f}/s in pydantic-acp's"
    rig.report("pydantic-ai alone, with no host or client", result)
    rig.report("pydantic-acp with its file store", f"{theirs:,.0f}/s", rate=theirs)
    result = f"{ours:,.0f}/s, {ours / theirs:.1f} x pydantic-acp, {ours / alone:.0%} of it alone"
    rig.report("the model backend, same pydantic-ai agent", result, ours)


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


@contextmanager
def _fan_out(rig, relay, size, stalled=0):
    """Gives a function that measures one turn."""
    with ExitStack() as stack:
        clients = [stack.enter_context(relay(2)) for _ in range(size + stalled)]
        session_id = clients[0].new_session()
        for client in clients[1:]:
            client.open("session/resume", session_id)
        yield lambda: _deliveries(clients[:size], session_id, rig.size(640_000 // size))


def many_clients(rig):
    with rig.background(rig.sqlite()) as relay:
        for size in (8, 64):
            with _fan_out(rig, relay, size) as measure:
                rate, baseline = rig.beside_baseline(measure)
            result = f"{rate:,.0f} deliveries/s, {rate / baseline:.1f} x TS"
            rig.report(f"one session, {size} clients", result)
        with _fan_out(rig, relay, 8) as free, _fan_out(rig, relay, 8, stalled=1) as held_up:
            rate, with_stalled = rig.medians(free, held_up)
    cost = 1 - with_stalled / rate
    rig.report("what a stalled ninth client costs the 8", f"{cost:.0%}")
