"""A real browser's pages, from an allowed origin and from another."""

from tests.remote.test_tokens import INITIALIZE
from tests.viewer.conftest import browser as browser

CONNECT = """async ([url, token, initialize]) => {
  const body = JSON.stringify(initialize);
  const websocket = await new Promise((resolve) => {
    const socket = new WebSocket(url.replace("http", "ws"), ["acp", `bearer.${token}`]);
    socket.onopen = () => socket.send(body);
    socket.onmessage = (event) => resolve("result" in JSON.parse(event.data));
    socket.onerror = () => resolve(false);
  });
  const headers = { "Authorization": `Bearer ${token}`, "Content-Type": "application/json" };
  const http = await fetch(url, { method: "POST", credentials: "include", headers, body }).then(
    (response) => response.headers.has("Acp-Connection-Id"),
    () => false,
  );
  return [websocket, http];
}"""


def test_only_an_allowed_page_connects(browser, serve, sqlite_db):
    allowed, other = serve(sqlite_db), serve(sqlite_db)  # just somewhere for pages to come from
    server = serve(sqlite_db, "--allow-origin", allowed.base)
    with browser.new_page() as page:
        for site, connects in ((allowed, True), (other, False)):
            page.goto(f"{site.base}/health")
            assert (
                page.evaluate(CONNECT, [server.url, server.token(), INITIALIZE]) == [connects] * 2
            )
