"""Give any ACP agent durable sessions: python wrapped_agent.py AGENT COMMAND..."""

import sys

from acp_host import Host
from acp_host.backends.agent import WrappedAgent

Host(WrappedAgent(sys.argv[1:]), db="sessions.db").run_stdio()
