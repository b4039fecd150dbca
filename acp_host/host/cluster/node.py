"""What every session and connection in one host process has in common."""

from collections.abc import Callable

from acp_host.codec import Json
from acp_host.host.api.backend import Backend
from acp_host.host.cluster.membership import Cluster
from acp_host.host.cluster.notifier import Notifier
from acp_host.host.policy.policy import Policy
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
    draining: bool  # it begins no turn, and takes no session from another host
    policy: Policy | None
    notifier: Notifier
    mcp_servers: list[Json]
    resumes: str | None  # a digest of the backend, if it can go on with another host's turns
    on_named: Callable[[str], None]  # told the backend's name when this machine's user connects
    max_protocol: int
    unattended: float
    wait: float
    cancel_deadline: float
    stall_timeout: float
