// The server renders everything. This adds the login link, live updates, local times and keys.
"use strict";

const main = document.getElementById("main");
const byId = (id) => document.getElementById(id);

async function logInFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  history.replaceState(null, "", location.pathname + location.search);
  const response = await fetch("login", { method: "POST", body: new URLSearchParams({ token }) });
  if (response.ok) location.reload();
  else byId("refused")?.removeAttribute("hidden");
}

const clock = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = ("clock" in time.dataset ? clock : calendar).format(new Date(time.dateTime));
    time.title = time.dateTime;
  }
}

function showTarget() {
  const target = byId(main.dataset.target);
  const returning = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
  if (!target || returning) return;
  if (target.id === "tail") return scrollTo(0, document.body.scrollHeight);
  target.classList.add("target");
  target.querySelector("details")?.setAttribute("open", "");
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

// Replace an element, and keep what the reader opened, closed or focused in it.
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
  if (old.classList.contains("target")) fresh.classList.add("target");
  old.replaceWith(fresh);
  if (hadFocus) {
    const same = (each) => each.tagName === focused.tagName && each.href === focused.href;
    controls(fresh).find(same)?.focus({ preventScroll: true });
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
  let source, retry;

  async function askWhy() {
    const response = await fetch(address, { method: "HEAD" }).catch(() => null);
    if ([401, 404].includes(response?.status)) location.reload();
    else retry = setTimeout(connect, 3000);
  }

  // A browser has six connections for all its tabs, so a hidden one gives its own back.
  function connect() {
    source?.close();
    clearTimeout(retry);
    if (document.hidden) return;
    source = new EventSource(address);
    source.onopen = () => show("Live");
    source.onmessage = (event) => {
      address.searchParams.set("seen", event.lastEventId);
      apply(JSON.parse(event.data));
    };
    source.onerror = () => {
      show("Offline");
      if (source.readyState === EventSource.CLOSED) askWhy();
    };
  }

  document.addEventListener("visibilitychange", connect);
  connect();
}

function move(step) {
  const stops = [...document.querySelectorAll("#items > *, #tail > footer, .rows > li")];
  const current = stops.findIndex((stop) => stop.contains(document.activeElement));
  const firstInView = () => stops.find((stop) => stop.getBoundingClientRect().top > 0);
  const stop = current < 0 ? firstInView() : stops[current + step];
  if (!stop) return document.querySelector(step > 0 ? "[rel=next]" : "[rel=prev]")?.focus();
  (stop.querySelector("summary, a.name") ?? stop).focus({ preventScroll: true });
  stop.scrollIntoView({ block: "nearest" });
}

const keys = { j: () => move(1), k: () => move(-1), "/": () => byId("search")?.select() };

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key]();
});
addEventListener("click", (event) => {
  event.target.closest("summary")?.parentElement.setAttribute("data-touched", "");
});
addEventListener("hashchange", logInFromLink);

logInFromLink();
showLocalTimes(document);
showTarget();
if (main.dataset.live) follow();
