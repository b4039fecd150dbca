"""The viewer in Chromium."""

import pytest

from acp_host.viewer import export
from acp_host.viewer.login import login_link
from acp_host.viewer.rendering import link
from acp_host.viewer.window import LIVE_PAGE
from tests.support.logs import Log, output
from tests.support.updates import tool
from tests.viewer.samples import full_of_markup, long, realistic
from tests.viewer.test_exports import exported
from tests.viewer.test_pages import chunk

expect = pytest.importorskip("playwright.sync_api").expect

PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
# The lowest contrast between any visible text and the first opaque background behind it.
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const paint = (...colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(
      (v) => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (e) => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
  const hasText = (e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  return Math.min(...[...document.body.querySelectorAll("*")].filter(hasText).map((e) => {
    const [back, ink] = [paint(...behind(e)), paint(getComputedStyle(e).color)];
    return Math.max(back / ink, ink / back);
  }));
}"""


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


def test_a_link_logs_in_and_its_token_goes_nowhere_else(site, db, new_page):
    realistic().save(db)
    site.callers["s3cret+/="] = site.callers["auditor"]
    page = new_page(site, "s3cret+/=")
    page.get_by_text("Fix rounding").click()
    expect(page.locator("#turn-1 time")).to_have_text("21 Sept 2026, 23:13")
    assert not [r for r in page.requests if "s3cret" in r.url + str(r.headers)]
    page.go_back()
    assert page.url == site.url
    (cookie,) = page.context.cookies()
    assert (cookie["path"], cookie["httpOnly"]) == (site.prefix, True)

    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.goto(login_link(site.url, "wrong"))
    expect(page.get_by_role("alert")).to_be_visible()


@pytest.mark.parametrize("scripts", [True, False])
def test_a_link_to_a_message_opens_there_after_the_form(site, db, new_page, scripts):
    long("s", 300).save(db)
    page = new_page(java_script_enabled=scripts)
    page.goto(f"{site.url}message?id=m150.0")
    page.get_by_label("Token").fill("auditor")
    page.keyboard.press("Enter")
    expect(page.get_by_text("answer 150.0")).to_be_in_viewport()
    page.goto(f"{site.url}session?id=s")
    page.get_by_label("Go to turn").fill("40")
    page.keyboard.press("Enter")
    expect(page.get_by_text("answer 40.0")).to_be_visible()


def test_a_turn_in_another_process_appears_as_it_happens(site, db, new_page, spawn, gate):
    page, client, held = new_page(site), spawn(db), gate()
    session = client.new_session()
    page.get_by_role("link", name=session).click()
    expect(page.get_by_role("status")).to_have_text("Live")

    work = ("tool", "make", ("approve", "Build it?"), held.step)
    turn = client.start_prompt(session, ("say", "**Star"), ("flush",), ("say", "ting**"), work)
    expect(page.locator(".agent_message strong")).to_have_text("Starting")
    expect(page.locator(".verdict")).to_have_text("Waiting for an answer")
    page.locator(".tool_call summary").click()
    client.choose(client.asked(), "allow")
    expect(page.locator(".verdict")).to_contain_text("Allowed once by")
    held.open()
    assert turn.stop_reason() == "end_turn"
    expect(page.locator(".turn-end")).to_contain_text("Finished")
    expect(page.locator(".tool_call pre")).to_be_visible()  # still open, with the new output
    expect(page.locator(".tool_call summary")).to_be_focused()

    live = page.locator("#items").text_content()
    page.reload()
    assert page.locator("#items").text_content() == live
    del site.callers["admin"]
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_page_follows_new_messages_unless_the_reader_scrolled_away(site, db, new_page):
    long("s", 80).save(db)
    page = new_page(site)
    page.goto(f"{site.url}session?id=s")
    expect(page.get_by_text("answer 80.0")).to_be_in_viewport()
    site.call("append", "s", *(chunk(f"new {n}.", f"n{n}") for n in range(LIVE_PAGE)))
    expect(page.get_by_text(f"new {LIVE_PAGE - 1}.")).to_be_in_viewport()
    page.evaluate("scrollTo(0, 0)")
    site.call("append", "s", chunk("unread"))
    expect(page.get_by_text("unread")).to_be_attached()
    assert page.evaluate("scrollY") == 0


def test_the_keyboard_alone_finds_and_opens_a_tool_call(site, db, new_page):
    realistic().save(db)
    page = new_page(site)
    page.keyboard.type("/divmod\n")
    expect(page.locator("mark")).to_have_text("divmod")
    page.wait_for_load_state()
    page.keyboard.type("j\n")
    expect(page.locator(".target")).to_contain_text("leftover cents")
    expect(page.locator(".target")).to_be_focused()
    page.keyboard.type("jjk\n")
    expect(page.get_by_text("48 passed")).to_be_visible()


def test_stored_text_is_never_markup_and_loads_nothing(site, db, new_page, tmp_path):
    log = full_of_markup().save(db)
    (file := tmp_path / "export.html").write_text(exported(export, db, log.id), "utf-8")
    page = new_page(site)
    transcripts = [site.url + link("session", id=log.id), file.as_uri()]
    for address in [site.url, f"{site.url}?q=needle", f"{site.url}usage?by=user", *transcripts]:
        page.goto(address)
        text = page.locator("body").text_content()
        assert '<script>document.title="ran"</script>' in text and "{{7*7}}" in text, address
        assert not set(text) & set("\x1b\x07\u202e")
        assert page.locator("body :is(script, [onerror], [onclick], [style])").count() == 0
        if address in transcripts:
            assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth)") == [1]
            links = page.locator(".prose a[href]").evaluate_all("all => all.map(a => a.href)")
            assert links == ["https://example.com/"]
            assert "[hidden]: aside" in text and page.locator("h2").count() == 1
            expect(page.locator(".card").first).to_have_css("position", "relative")  # it is styled
    assert not [r.url for r in page.requests if r.url.endswith(("/stored", "/stored.png"))]
    assert all(r.url.startswith((site.url, "data:", file.as_uri())) for r in page.requests)


def test_nothing_overflows_a_phone(site, db, new_page):
    wide = Log("wide", title="w" * 300, cwd="/" + "d" * 300, owner="o" * 200)
    wide.prompt("x" * 900, actor="a" * 200)
    wide.say("|" + "cell|" * 40 + "\n|" + "-|" * 40 + f"\n\n```\n{'y' * 900}\n```")
    wide.answer(wide.ask("z" * 500), "allow", "a" * 200, 1)
    logs = [wide.save(db), realistic().save(db), full_of_markup().save(db)]
    page = new_page(site, **PHONE)
    for address in [
        "",
        "?q=refunds",
        "usage?by=project",
        *(link("session", id=log.id) for log in logs),
    ]:
        page.goto(site.url + address)
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address


def test_text_is_legible_in_light_and_dark(site, db, new_page):
    log = realistic()
    log.prompt("more")
    log.ask("May I?")
    log.save(db)
    backgrounds = set()
    for scheme in ("light", "dark"):
        page = new_page(site, color_scheme=scheme)
        for address in ("", "?q=refunds", "usage", link("session", id=log.id)):
            page.goto(site.url + address)
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (scheme, address)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_serve_has_the_viewer_with_its_own_tokens(serve, db, new_page, cli):
    server = serve(db)
    for name in ("web-dev", "payments-dev"):
        client = server.join(name=name)
        client.prompt(client.new_session(), f"work of {name}")
    page = new_page()
    page.goto(server.base)
    page.get_by_label("Token").fill(server.token("web-dev"))
    page.keyboard.press("Enter")
    expect(page.locator("a.name")).to_have_text(["work of web-dev"])
    page.locator("a.name").click()
    expect(page.get_by_text("heard: work of web-dev")).to_be_visible()
    cli("token", "revoke", "web-dev", "--db", db)
    expect(page.get_by_label("Token")).to_be_visible()


def test_going_back_after_a_revocation_shows_nothing_private(site, db, new_page):
    realistic().save(db)
    page = new_page(site)
    # Chromium keeps no page that has `no-store` and uses the network, but other browsers do.
    page.route(f"{site.url}?q=*", lambda route: route.fulfill(response=route.fetch(), headers={}))
    page.goto(f"{site.url}?q=refunds")
    page.evaluate("addEventListener('pageshow', (e) => sessionStorage.kept = e.persisted)")
    page.locator("a.name").first.click()
    expect(page.get_by_role("status")).to_have_text("Live")
    del site.callers["admin"]
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    page.evaluate("history.back()")
    page.wait_for_url(f"{site.url}?q=refunds")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    assert "rounding" not in page.content() and page.evaluate("sessionStorage.kept") == "true"


def test_a_login_in_another_tab_is_announced(site, db, new_page):
    realistic().save(db)
    page = new_page(site)
    other = page.context.new_page()
    other.goto(login_link(site.url, "web-dev"))
    expect(other.locator(".account")).to_contain_text("web-dev")
    expect(page.get_by_role("alert")).to_contain_text("now logged in as web-dev")
    assert "rounding" not in page.content()


def test_a_token_after_an_items_link_logs_in_and_leaves_the_address(site, db, new_page):
    long("s", 300).save(db)
    site.callers["a+b"] = site.callers["auditor"]
    page = new_page()
    page.goto(f"{site.url}session?id=s&turn=7#turn-7#token=a+b")
    expect(page.get_by_text("answer 7.0")).to_be_in_viewport()
    assert page.url.endswith("#turn-7")


def test_a_hit_at_the_end_of_a_long_output_opens_there(site, db, new_page):
    log = Log("s")
    log.prompt("Build")
    lines = "".join(f"step {n} went well enough, as usual\n" for n in range(900))
    log.finish_tool(log.start_tool("make"), content=output(f"{lines}then a segfault\n"))
    log.save(db)
    page = new_page(site)
    page.goto(f"{site.url}?q=segfault")
    page.locator(".hit a.name").click()
    expect(page.locator(".target mark")).to_be_in_viewport()


def test_a_running_calls_output_keeps_its_scroll(site, db, new_page):
    log = Log("s")
    log.prompt("Build")
    call = log.start_tool("make", content=output("line\n" * 300))
    log.save(db)
    page = new_page(site)
    page.goto(f"{site.url}session?id=s")
    page.locator(".tool_call summary").click()
    shown = page.locator(".tool_call pre")
    shown.evaluate("pre => pre.scrollTop = 500")
    site.call("append", "s", tool(call, "line\n" * 300 + "more"))
    expect(shown).to_contain_text("more")
    assert shown.evaluate("pre => pre.scrollTop") == 500


def test_j_goes_on_to_the_next_page(site, db, new_page):
    long("s", 300).save(db)
    page = new_page(site)
    page.goto(f"{site.url}session?id=s&after=0")
    later = page.get_by_role("link", name="Later")
    address = later.evaluate("a => a.href")
    later.focus()
    page.keyboard.press("j")
    page.wait_for_url(address)
