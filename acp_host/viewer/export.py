"""A session as one HTML page that needs no other file, no script and no network."""

from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256

from markupsafe import Markup

from acp_host.store.database import Connection
from acp_host.store.queries.transcript import walk
from acp_host.store.sessions import load_tip
from acp_host.viewer.rendering import Renderer, asset, templates


def render(conn: Connection, session_id: str) -> Iterator[str]:
    """The page, in pieces. Raises UnknownSessionError before the first."""
    tip = load_tip(conn, session_id)
    renderer = Renderer(conn, tip, standalone=True)
    style = asset("viewer.css")
    yield from templates.get_template("export.html").generate(
        tip=tip,
        items=map(renderer.item, walk(conn, tip.key, tip.state.head, plan_history=True)),
        running_turn=renderer.running_turn(),
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
    )
