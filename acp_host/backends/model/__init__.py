"""Any model as a backend, on pydantic-ai.

pydantic-ai takes seconds to import. `backend` and `providers` therefore do without
it, and load the other modules in a thread once a session needs them.
"""

from acp_host.backends.model.backend import ModelBackend, from_spec

__all__ = ["ModelBackend", "from_spec"]
