"""Prometheus metrics for one host. No label holds a user's name or a session's ID."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from acp_host.host.host import Host
from acp_host.host.session.runner import Runner


class Metrics(Collector):
    def __init__(self, host: Host) -> None:
        self.registry = CollectorRegistry()
        self._host = host
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "acp_host", registry=self.registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, (), "acp_host", registry=self.registry).set_function(read)

        self.opened = counter("connections_opened", "Connections accepted.", "transport")
        self.refused = counter("requests_refused", "Requests turned away.", "status")
        self.received = counter("messages_received", "Messages from clients.")
        self._sent = counter("messages_sent", "Messages to clients.")
        self._sent_bytes = counter("sent_bytes", "Bytes of JSON sent to clients.")

        def owned() -> list[Runner]:
            return [hosted.runner for hosted in host.sessions.values() if hosted.runner]

        gauge("connections", "Open connections.", lambda: len(host.connections))
        gauge("live_sessions", "Sessions in memory.", lambda: len(host.sessions))
        gauge("running_turns", "Turns running here.", lambda: sum(bool(r.turn) for r in owned()))
        gauge(
            "held_prompts",
            "Prompts waiting for a turn here.",
            lambda: sum(len(runner.state.held) for runner in owned()),
        )
        gauge(
            "open_questions",
            "Permission requests and elicitations that wait for an answer.",
            lambda: sum(len(runner.state.asked) for runner in owned()),
        )
        gauge(
            "slow_clients",
            "Connections that have fallen behind and now read from the log.",
            lambda: sum(connection.peer.outbox.full for connection in host.connections),
        )

    def collect(self) -> Iterator[CounterMetricFamily]:
        commits = self._host.store.writer.commits
        yield CounterMetricFamily("acp_host_commits", "Transactions that appended events.", commits)

    def sent(self, lines: bytes) -> None:
        self._sent.inc(lines.count(b"\n"))
        self._sent_bytes.inc(len(lines))
