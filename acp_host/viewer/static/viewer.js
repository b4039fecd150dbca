// The server renders everything. This adds the login link, live updates, local times and keys.
"use strict";

const main = document.getElementById("main");
const byId = (id) => document.getElementById(id);
const root = document.currentScript.src;
const user = document.querySelector("[data-user]")?.dataset.user;

// The token may follow an item's own fragment, and a plus in it is no space.
async function logInFromLink() {
  const found = location.hash.match(/[#&]token=([^#&]*)/);
  if (!found) return;
  history.replaceState(null, "", location.pathname + location.search + location.hash.replace(found[0], ""));
  const body = new URLSearchParams(`token=${found[1].replaceAll("+", "%2B")}`);
  const response = await fetch(new URL("login", root), { method: "POST", body });
  if (response.ok) {
    history.scrollRestoration = "manual"; // or the page would open where the login form was
    return location.reload();
  }
  const answer = new DOMParser().parseFromString(await response.text(), "text/html");
  answer.querySelector("[name=next]")?.setAttribute("value", `./${location.href.slice(new URL(".", root).href.length).split("#")[0]}`);
  byId("main").replaceWith(answer.getElementById("main") ?? response.statusText);
}

// All tabs share one login. Resolves to whether it is still this page's.
async function isSameUser() {
  const response = await fetch(new URL("who", root)).catch(() => null);
  if (response?.status === 401) return location.reload();
  const name = response?.ok ? await response.json() : null;
  if (name === null || name === JSON.parse(user)) return true;
  const notice = Object.assign(document.createElement("main"), { id: "main", className: "dialog", role: "alert" });
  notice.textContent = `This browser is now logged in as ${name}, from another tab. `;
  notice.append(Object.assign(document.createElement("a"), { href: new URL(".", root), textContent: `Go on as ${name}` }));
  document.body.replaceChildren(notice);
  return false;
}

const clock = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = ("clock" in time.dataset ? clock : calendar).format(new Date(time.dateTime));
    time.title = time.dateTime;
  }
}

function markMatches(target) {
  const matches = JSON.parse(main.dataset.matches);
  if (!matches.length) return;
  const spelled = (match) => match.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll(" ", "\\s+");
  const pattern = new RegExp(matches.map(spelled).join("|"), "gi");
  const walker = document.createTreeWalker(target, NodeFilter.SHOW_TEXT);
  const places = [];
  while (walker.nextNode() && places.length < 500) {
    for (const found of walker.currentNode.data.matchAll(pattern)) places.push([walker.currentNode, found]);
  }
  for (const [node, found] of places.slice(0, 500).reverse()) {
    const range = new Range();
    range.setStart(node, found.index);
    range.setEnd(node, found.index + found[0].length);
    range.surroundContents(document.createElement("mark"));
  }
}

function showTarget() {
  const target = byId(main.dataset.target);
  const returning = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
  if (!target || returning) return;
  if (target.id === "tail") return scrollTo(0, document.body.scrollHeight);
  target.classList.add("target");
  target.querySelector("details:not(.source)")?.setAttribute("open", "");
  markMatches(target);
  target.scrollIntoView();
  target.focus({ preventScroll: true });
  // After the browser's own jump to the fragment.
  const match = target.querySelector("mark");
  if (match) addEventListener("load", () => requestAnimationFrame(() => match.scrollIntoView({ block: "center" })));
}

// Replace an element, and keep what the reader opened, closed, typed, scrolled to or focused in it.
function replace(old, fresh) {
  const controls = (root) => [root, ...root.querySelectorAll("summary, a[href]")];
  const focused = document.activeElement;
  const hadFocus = old.contains(focused);
  const details = old.querySelector("details[data-touched], .target details");
  const freshDetails = fresh.querySelector("details");
  if (details && freshDetails) {
    freshDetails.open = details.open;
    freshDetails.dataset.touched = "";
  }
  const scrolled = [...old.querySelectorAll("pre")].map((pre) => pre.scrollTop);
  if (old.classList.contains("target")) {
    fresh.classList.add("target");
    markMatches(fresh);
  }
  const fields = [...old.querySelectorAll(":is(input, select, textarea)[id]")];
  old.replaceWith(fresh);
  for (const field of fields) byId(field.id)?.replaceWith(field);
  fresh.querySelectorAll("pre").forEach((pre, index) => (pre.scrollTop = scrolled[index] ?? 0));
  if (hadFocus) {
    const same = (each) => each.tagName === focused.tagName && each.href === focused.href;
    (focused.isConnected ? focused : controls(fresh).find(same))?.focus({ preventScroll: true });
  }
}

function apply(html) {
  const items = byId("items");
  const atEnd = items && !byId("latest") && scrollY + innerHeight >= document.body.scrollHeight - 80;
  const template = document.createElement("template");
  template.innerHTML = html;
  showLocalTimes(template.content);
  for (const fresh of [...template.content.children]) {
    const old = byId(fresh.id);
    if (old) replace(old, fresh);
    else items.append(fresh);
  }
  // A page stops growing at some point, and a reader who is following moves on to the next.
  if (atEnd && byId("latest")) location.replace(byId("latest").href);
  else if (atEnd) scrollTo(0, document.body.scrollHeight);
}

function follow() {
  const address = new URL(main.dataset.live, location.href);
  const status = byId("connection");
  const show = (state) => (status.textContent = status.dataset.state = state);
  let source, retry, silence;
  address.searchParams.set("as", JSON.parse(user));

  function heard() {
    show("Live");
    clearTimeout(silence);
    silence = setTimeout(() => show("Delayed"), 7000);
  }

  async function askWhy() {
    if (!(await isSameUser())) return;
    const response = await fetch(address, { method: "HEAD" }).catch(() => null);
    if ([404, 410].includes(response?.status)) location.reload();
    else retry = setTimeout(connect, 3000);
  }

  // A browser has six connections for all its tabs, so a hidden one gives its own back.
  function connect() {
    source?.close();
    clearTimeout(retry);
    clearTimeout(silence);
    if (document.hidden || !main.isConnected) return;
    source = new EventSource(address);
    source.onopen = heard;
    source.addEventListener("alive", heard);
    source.onmessage = (event) => {
      heard();
      address.searchParams.set("seen", event.lastEventId);
      apply(JSON.parse(event.data));
    };
    source.onerror = () => {
      clearTimeout(silence);
      show("Offline");
      if (source.readyState === EventSource.CLOSED) askWhy();
    };
  }

  document.addEventListener("visibilitychange", connect);
  connect();
}

function move(step) {
  const onward = document.querySelector(step > 0 ? "[rel=next]" : "[rel=prev]");
  if (onward && onward === document.activeElement) return onward.click();
  const stops = [...document.querySelectorAll("#items > *, #tail > footer, .rows > li")];
  const current = stops.findIndex((stop) => stop.contains(document.activeElement));
  const firstInView = () => stops.find((stop) => stop.getBoundingClientRect().top > 0);
  const edge = document.activeElement.matches("[rel=next], [rel=prev]") && stops.at(step > 0 ? 0 : -1);
  const stop = edge || (current < 0 ? firstInView() : stops[current + step]);
  if (!stop) return onward?.focus();
  (stop.querySelector("summary, a.name") ?? stop).focus({ preventScroll: true });
  stop.scrollIntoView({ block: "nearest" });
}

const keys = { j: () => move(1), k: () => move(-1), "/": () => byId("search")?.select() };

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key]();
});
addEventListener("click", (event) => {
  event.target.closest("summary")?.parentElement.setAttribute("data-touched", "");
});
addEventListener("hashchange", logInFromLink);
// The back/forward cache would show a page again without asking whether that is still allowed.
addEventListener("pagehide", (event) => event.persisted && document.body.replaceChildren());
addEventListener("pageshow", (event) => event.persisted && location.reload());
if (user) document.addEventListener("visibilitychange", () => document.hidden || isSameUser());

addEventListener("click", () => (history.scrollRestoration = "auto"));

logInFromLink();
showLocalTimes(document);
showTarget();
if (main.dataset.live) follow();
