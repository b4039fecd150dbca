"""What each reader says of a session's tool calls, as (title, status) pairs."""

import json
import re

from acp_host.render import markdown
from acp_host.store.opening import open_database
from acp_host.viewer import export
from tests.support.databases import sql
from tests.support.processes import run_cli


def document(module, db, session):
    with open_database(db) as database, database.read() as conn:
        return "".join(module.render(database, conn, session))


def shown(db, session):
    return json.loads(run_cli("show", session, "--json", "--db", db).stdout)


def statuses(db, session):
    """Those of the calls, in order. It fails unless every reader gives the same."""
    calls = [item for item in shown(db, session)["items"] if item["type"] == "tool_call"]
    query = "SELECT status FROM acp_tool_calls WHERE session_id = ? ORDER BY seq"
    words = "completed|failed|cancelled|interrupted|unknown|pending|in.progress"
    text = run_cli("show", session, "--db", db).stdout
    cards = re.findall(
        r"^### (?!Terminal|Context|Subagent).*\n\n\*\*(.*?)\*\*",
        document(markdown, db, session),
        re.M,
    )
    said = {
        "JSON": [call["status"] for call in calls],
        "SQL": [status for (status,) in sql(db, query, session)],
        "text": re.findall(rf"^└ ({words})\b", text, re.M),
        "Markdown": cards,
        "HTML": re.findall(
            r'class="card tool_call.*?" data-status="(.*?)"', document(export, db, session)
        ),
    }
    said = {name: [s.lower().replace(" ", "_") for s in each] for name, each in said.items()}
    assert said == dict.fromkeys(said, said["JSON"])
    return said["JSON"]
