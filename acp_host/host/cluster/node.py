"""What every session and connection in one host process has in common."""

from collections.abc import Callable

from acp_host.host.api.backend import Backend
from acp_host.host.cluster.membership import Cluster
from acp_host.store.store import Store
from acp_host.tasks import Signal, Tasks


class Node:
    """`Host` sets these, and describes the settings among them."""

    id: str
    backend: Backend
    store: Store
    cluster: Cluster
    tasks: Tasks
    changed: Signal  # a connection has come or gone, or work has ended
    stopping: bool
    on_named: Callable[[str], None]  # told the backend's name when this machine's user connects
    max_protocol: int
    unattended: float
    cancel_deadline: float
    stall_timeout: float
