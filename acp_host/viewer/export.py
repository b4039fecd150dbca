"""A session as one HTML page that needs no other file, no script and no network."""

from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256

from markupsafe import Markup

from acp_host.store.activity import standing
from acp_host.store.database import Connection, Database
from acp_host.store.queries.transcript import walk
from acp_host.viewer.rendering import Renderer, asset, templates


def render(database: Database, conn: Connection, session_id: str) -> Iterator[str]:
    """The page, in pieces. Raises UnknownSessionError before the first."""
    tip = standing(database, conn, session_id)
    renderer = Renderer(conn, tip, standalone=True)
    items = walk(conn, tip.key, tip.state.head, plan_history=True, died_at=tip.died_at)
    style = asset("viewer.css")
    yield from templates.get_template("export.html").generate(
        tip=tip,
        about=renderer.about(),
        items=map(renderer.item, items),
        running_turn=renderer.running_turn(),
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
    )
