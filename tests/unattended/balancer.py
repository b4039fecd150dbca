"""A TCP load balancer, whose connections a test can cut."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit


class Balancer:
    def __init__(self, *servers):
        self.servers = [each for each in servers if each.url]
        self.budgets = iter(())  # the bytes from its server after which each connection is cut
        self.connections = 0
        self._open = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/acp"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for each in self._open[:]:
            _end(each)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _end(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                self.connections += 1
                try:
                    port = urlsplit(self.servers[self.connections % len(self.servers)].url).port
                    far = socket.create_connection(("127.0.0.1", port))
                except OSError, ZeroDivisionError:
                    near.close()
                    continue
                self._open += [near, far]
                for way in [(near, far, None), (far, near, next(self.budgets, None))]:
                    threading.Thread(target=_copy, args=way, daemon=True).start()


def _copy(source, sink, budget):
    with contextlib.suppress(OSError):
        while budget != 0 and (data := source.recv(min(budget or 65536, 65536))):
            sink.sendall(data)
            budget = budget and budget - len(data)
    _end(source)
    _end(sink)


def _end(each):
    with contextlib.suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
    each.close()
