"""An agent whose prompt is a JSON list of steps, each a method of `Turn`. Usage: puppet.py FOLDER

Like many real agents, it counts its message IDs from one at each start.
"""

import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

FOLDER = Path(sys.argv[1])
SETTINGS = {
    "version": 1,
    "name": "puppet",
    "restore": "load",  # or "resume", "none"; or a load that is "failing", "empty", "late", "fatal"
    "start": "well",  # or "crash", "hang"; or "junk", a banner and then as usual
    "login": False,  # whether it needs one
    "models": ["small", "large"],
    "greeting": None,  # said before the response to session/new
    "echo_version": False,
    "id_bytes": 4,  # of randomness in a session's ID
    "can": [],  # of "list", "delete", "fork", "close", "title", "options"
    "hello": {},  # more for the result of initialize
    "offers": {},  # more capabilities
    "opened": {},  # more for the result of session/new
    "results": {},  # for other methods, by name
    "refuses": [],  # methods
    "before": {},  # the steps that it takes before it answers a method
    "rewinds": False,  # whether it offers cursors to rewind to, if the client can
    "gates": {},  # at which methods wait
} | json.loads((FOLDER / "puppet.json").read_text())
V2 = SETTINGS["version"] == 2

writing, ids, messages = threading.Lock(), itertools.count(1), itertools.count(1)
answers, sessions, directories, cancels, logins = {}, {}, {}, {}, []


class Refusal(Exception):
    pass


def write(*frames):
    with writing:
        sys.stdout.write("".join(json.dumps({"jsonrpc": "2.0", **f}) + "\n" for f in frames))
        sys.stdout.flush()


def update_frame(session, kind, **fields):
    update = {"sessionUpdate": kind, **fields}
    return {"method": "session/update", "params": {"sessionId": session, "update": update}}


def chunk(session, text, kind="agent_message_chunk", id=None):
    id = id or (f"m{next(messages)}" if V2 else None)
    named = {"messageId": id} if id else {}
    return update_frame(session, kind, content={"type": "text", "text": text}, **named)


def ask(method, params):
    answers[id := next(ids)] = queue.Queue()
    write({"id": id, "method": method, "params": params})
    answer = answers[id].get()
    return answer.get("result", {"error": answer.get("error")})


def select(id, current, values):
    options = [{"value": value, "name": value} for value in values]
    names = {"configId" if V2 else "id": id, "name": id, "category": id}
    return {**names, "type": "select", "currentValue": current, "options": options}


def setup(session):
    config, modes = sessions[session], ["ask", "code"]
    options = [select("model", config["model"], SETTINGS["models"])]
    if V2:
        return {"configOptions": [select("mode", config["mode"], modes), *options]}
    available = [{"id": mode, "name": mode} for mode in modes]
    modes = {"currentModeId": config["mode"], "availableModes": available}
    return {"configOptions": options, "modes": modes}


def begin(session):
    sessions[session] = {"mode": "ask", "model": SETTINGS["models"][0]}
    return setup(session)


class Turn:
    def __init__(self, session):
        self.session, self.ending = session, {"stopReason": "end_turn"}

    def run(self, steps):
        for name, *arguments in steps:
            getattr(self, name)(*arguments)

    def say(self, text, id=None):
        write(chunk(self.session, text, id=id))

    def report(self, value):
        self.say(json.dumps(value))

    def emit(self, update, session=None):
        write(update_frame(session or self.session, update.pop("sessionUpdate"), **update))

    def send(self, frame):
        write(json.loads(json.dumps(frame).replace("$SESSION", self.session)))

    def request(self, method, params):
        self.report(ask(method, {"sessionId": self.session, **params}))

    def count(self, stop):
        write(*(chunk(self.session, f"{number} ", id="count") for number in range(stop)))

    def config(self):
        self.report(sessions[self.session])

    def variable(self, name):
        self.report(os.environ.get(name))

    def pid(self):
        self.report(os.getpid())

    def wait(self, gate):
        Path(gate).with_suffix(".reached").touch()
        while not Path(gate).exists():
            time.sleep(0.005)

    def until_cancelled(self):
        cancels[self.session].wait()
        self.ending = {"stopReason": "cancelled"}

    def end(self, ending):
        self.ending = ending

    def fail(self, code, message):
        raise Refusal(code, message)

    def crash(self, last_words):
        print(last_words, file=sys.stderr, flush=True)
        os._exit(3)

    def leak(self, how):
        text = (FOLDER / "leak").read_text()
        self.crash(text) if how == "crash" else self.fail(-32603, text)

    def junk(self, line):
        print(line, flush=True)

    def breed(self):
        """Start a child and a daemon. Like itself from now on, they ignore polite requests."""
        SETTINGS["stubborn"] = True
        stubborn = "trap '' TERM HUP; sleep 600 & wait"
        subprocess.Popen(["sh", "-c", stubborn], stdin=subprocess.DEVNULL)
        subprocess.run(["sh", "-c", f"({stubborn}) &"], start_new_session=True)

    def state(self, **fields):
        if V2:
            write(update_frame(self.session, "state_update", **fields))

    def later(self, gate, *steps):
        """Work that no prompt asks for."""

        def work():
            self.wait(gate)
            self.state(state="running")
            self.run(steps)
            self.state(state="idle", **self.ending)

        threading.Thread(target=work, daemon=True).start()


def prompt(id, session, blocks):
    turn, text = Turn(session), blocks[-1]["text"]
    with (FOLDER / session).open("a") as memory:
        print(json.dumps(text), file=memory)
    (FOLDER / f"{session}.cwd").write_text(directories.get(session, "/"))
    if V2:
        echo = f"u{next(messages)}"
        write(
            update_frame(session, "user_message", messageId=echo, content=blocks),
            {"id": id, "result": {"messageId": echo}},
            update_frame(session, "state_update", state="running"),
        )
    try:
        turn.run(json.loads(text) if text.startswith("[[") else [["say", f"heard: {text}"]])
    except Refusal as refusal:
        if not V2:
            raise
        error = dict(zip(("code", "message"), refusal.args, strict=True))
        turn.ending = {"stopReason": "error", "error": error}
    idle = update_frame(session, "state_update", state="idle", **turn.ending)
    write(idle if V2 else {"id": id, "result": turn.ending})


def initialize(params):
    if V2 and params["protocolVersion"] < 2:
        raise Refusal(-32022, "Unsupported protocol version")
    info, key = {"name": SETTINGS["name"], "version": "7"}, "methodId" if V2 else "id"
    methods = [
        {key: "password", "name": "Password", **({"type": "agent"} if V2 else {})},
        {key: "tui", "name": "Terminal", "type": "terminal", "args": ["--login"]},
    ]
    shared = {"auth": {"status": {}, **({} if V2 else {"logout": {}})}, "_meta": {"puppet": 1}}
    shared |= SETTINGS["offers"]
    result = {"authMethods": methods if SETTINGS["login"] else []} | SETTINGS["hello"]
    can = {name: {} for name in SETTINGS["can"]}
    if V2:
        offered = {"session": {"prompt": {"audio": {}}, "mcp": {"stdio": {}, "http": {}}, **can}}
        return result | {"protocolVersion": 2, "info": info, "capabilities": offered | shared}
    offered = {
        "loadSession": SETTINGS["restore"] not in ("none", "resume"),
        "sessionCapabilities": can | ({"resume": {}} if SETTINGS["restore"] == "resume" else {}),
        "promptCapabilities": {"audio": True},
        "mcpCapabilities": {"http": True},
    }
    version = params["protocolVersion"] if SETTINGS["echo_version"] else 1
    return result | {
        "protocolVersion": version,
        "agentInfo": info,
        "agentCapabilities": offered | shared,
    }


def restore(id, session, replays):
    how = SETTINGS["restore"]
    if how == "fatal":
        Turn(session).crash("cannot read my session file")
    if how == "failing" or not (FOLDER / session).exists():
        raise Refusal(-32002, "I have lost it")
    said = (FOLDER / session).read_text().splitlines() if replays and how != "empty" else []
    replay = [
        chunk(session, f"{lead}{json.loads(text)}", f"{role}_message_chunk")
        for text in said
        for role, lead in (("user", ""), ("agent", "heard: "))
    ]
    for number in range(len(said)) if SETTINGS["rewinds"] else ():
        replay[2 * number]["params"]["update"]["messageId"] = f"prompt{number}"
        anchor = {"type": "user_message", "messageId": f"prompt{number}", "position": "before"}
        cursor = {"cursorId": str(number), "anchor": anchor, "capabilities": {"rewind": {}}}
        replay.append(update_frame(session, "cursor_update", **cursor))
    response = {"id": id, "result": begin(session)}
    write(*([response, *replay] if how == "late" else [*replay, response]))


def listed(params):
    """Two to a page."""
    rows = [
        {"sessionId": path.stem, "cwd": path.read_text(), "_meta": {"mine": True}}
        | {"updatedAt": datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()}
        | ({"title": title.read_text()} if (title := path.with_suffix(".title")).exists() else {})
        for path in sorted(FOLDER.glob("*.cwd"))
    ]
    rows = [row for row in rows if params.get("cwd") in (None, row["cwd"])]
    start = int(params.get("cursor") or 0)
    more = {"nextCursor": str(start + 2)} if rows[start + 2 :] else {}
    return {"sessions": rows[start : start + 2], **more}


def new_id():
    return f"own-{os.urandom(SETTINGS['id_bytes']).hex()}"


def handle(id, method, params):
    """Returns the result, or None if it has been sent."""
    session = params.get("sessionId")
    if SETTINGS["login"] and not logins and method.startswith("session/"):
        raise Refusal(-32000, "Log in first")
    if method != "session/new":
        Turn(session).run(SETTINGS["before"].get(method, ()))
    if method in SETTINGS["gates"]:
        Turn(session).wait(SETTINGS["gates"][method])
    if method in SETTINGS["refuses"]:
        raise Refusal(-32603, f"I refuse {json.dumps(params)}")
    if method in SETTINGS["results"]:
        return SETTINGS["results"][method]
    if session and "cwd" in params:
        directories[session] = params["cwd"]
    match method:
        case "initialize":
            return initialize(params)
        case "session/new":
            directories[session := new_id()] = params["cwd"]
            Turn(session).run(SETTINGS["before"].get(method, ()))
            if SETTINGS["greeting"]:
                write(chunk(session, SETTINGS["greeting"]))
            commands = [{"name": "review", "description": "Review"}]
            commands = [{"type": "command", **commands[0]}] if V2 else commands
            opened = {"_meta": {"new": 1}, **begin(session), **SETTINGS["opened"]}
            write(
                update_frame(session, "available_commands_update", availableCommands=commands),
                {"id": id, "result": {"sessionId": session, **opened}},
                *([update_frame(session, "state_update", state="idle")] if V2 else []),
            )
        case "session/load" | "session/resume":
            restore(id, session, method == "session/load" or "replayFrom" in params)
        case "session/list":
            return listed(params)
        case "session/delete":
            for path in FOLDER.glob(f"{session}*"):
                path.unlink()
            return {}
        case "session/fork":
            (FOLDER / (fork := new_id())).write_text((FOLDER / session).read_text())
            write(chunk(fork, "what the source said"))
            return {"sessionId": fork, **begin(fork)}
        case "session/prompt":
            prompt(id, session, params["prompt"])
        case "session/rewind":
            said = (FOLDER / session).read_text().splitlines(keepends=True)
            (FOLDER / session).write_text("".join(said[: int(params["cursorId"])]))
            return {}
        case "session/set_mode":
            sessions[session]["mode"] = params["modeId"]
            return {}
        case "session/set_config_option":
            sessions[session][params["configId"]] = params["value"]
            return {"configOptions": setup(session)["configOptions"]}
        case "authenticate" | "auth/login":
            schema = {"type": "object", "properties": {}}
            form = {"mode": "form", "message": "Password?", "requestedSchema": schema}
            if ask("elicitation/create", {"requestId": id, **form}).get("action") != "accept":
                raise Refusal(-32000, "No password")
            logins.append(True)
            write({"method": "auth/status_update", "params": {"state": "authenticated"}})
            return {}
        case "logout" | "auth/logout":
            logins.clear()
            return {}
        case "auth/status":
            return {"state": "authenticated" if logins else "unauthenticated"}
        case "session/close" | "tool_call/cancel":
            return {}
        case "_puppet/ask":
            return ask("_editor/ask", {})
        case "_puppet/echo":
            return {"echo": params.get("say"), "known": session in sessions}
        case _:
            raise Refusal(-32601, f"No {method}")
    return None


def serve(message):
    try:
        if (result := handle(message["id"], message["method"], message["params"])) is not None:
            write({"id": message["id"], "result": result})
    except Refusal as refusal:
        code, text = refusal.args
        write({"id": message["id"], "error": {"code": code, "message": text}})


def main():
    if "--login" in sys.argv:
        print("Logged in on the terminal")
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if SETTINGS["start"] == "junk":
        print("Welcome!\n{}\n[1, 2]", flush=True)
    elif SETTINGS["start"] != "well":
        print("first words\n" + "filler\n" * 5000 + "\x1b[31mlast words", file=sys.stderr)
        if SETTINGS["start"] == "crash":
            sys.exit(3)
        print("Welcome!", flush=True)
        time.sleep(600)
    for line in sys.stdin:
        with (FOLDER / "heard.jsonl").open("a") as log:
            log.write(line)
        message = json.loads(line)
        if "method" not in message:
            answers.get(message["id"], queue.Queue()).put(message)
        elif "id" in message:
            if message["method"] == "session/prompt":
                cancels[message["params"]["sessionId"]] = threading.Event()
            threading.Thread(target=serve, args=[message], daemon=True).start()
        elif message["method"] == "session/cancel":
            cancels.setdefault(message["params"]["sessionId"], threading.Event()).set()
    if "stubborn" in SETTINGS:
        time.sleep(600)
    os._exit(0)


main()
