"""The same work over WebSocket and Streamable HTTP."""

from tests.support.client import counted


def test_a_session_is_shared_and_replayed(serve, db, version, over):
    server = serve(db)
    first = server.join(version, over=over)
    session = first.new_session()
    assert first.prompt(session, ("count", 0, 3000)) == counted(0, 3000)

    second = server.join(3 - version, over=over)
    assert second.load(session).texts() == [counted(0, 3000)]
    turn = first.start_prompt(session, ("approve", "Run it?"))
    second.choose(second.asked(), "allow_once")
    assert turn.text() == "true"
    assert server.stop() == 0
    assert server.stderr == ""
