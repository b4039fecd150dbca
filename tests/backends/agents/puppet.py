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
from pathlib import Path

FOLDER = Path(sys.argv[1])
SETTINGS = {
    "version": 1,
    "name": "puppet",
    "restore": "load",  # or "resume", "none"; or a load that is "failing", "empty", "late", "fatal"
    "start": "well",  # or "crash", "hang", "junk"
    "login": False,  # whether it needs one
    "models": ["small", "large"],
    "greeting": None,  # said before the response to session/new
    "echo_version": False,
} | json.loads((FOLDER / "puppet.json").read_text())
V2 = SETTINGS["version"] == 2

writing, ids, messages = threading.Lock(), itertools.count(1), itertools.count(1)
answers, sessions, cancels, logins = {}, {}, {}, []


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

    def later(self, gate, *steps):
        """Work that no prompt asks for."""

        def work():
            self.wait(gate)
            write(update_frame(self.session, "state_update", state="running"))
            self.run(steps)
            write(update_frame(self.session, "state_update", state="idle", **self.ending))

        threading.Thread(target=work, daemon=True).start()


def prompt(id, session, blocks):
    turn, text = Turn(session), blocks[-1]["text"]
    with (FOLDER / session).open("a") as memory:
        print(json.dumps(text), file=memory)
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
    result = {"authMethods": methods if SETTINGS["login"] else []}
    if V2:
        offered = {"session": {"prompt": {"audio": {}}, "mcp": {"stdio": {}, "http": {}}}}
        return result | {"protocolVersion": 2, "info": info, "capabilities": offered | shared}
    offered = {
        "loadSession": SETTINGS["restore"] not in ("none", "resume"),
        "sessionCapabilities": {"resume": {}} if SETTINGS["restore"] == "resume" else {},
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
        chunk(session, f"replayed {text}", f"{role}_message_chunk")
        for text in said
        for role in ("user", "agent")
    ]
    response = {"id": id, "result": begin(session)}
    write(*([response, *replay] if how == "late" else [*replay, response]))


def handle(id, method, params):
    """Returns the result, or None if it has been sent."""
    session = params.get("sessionId")
    if SETTINGS["login"] and not logins and method.startswith("session/"):
        raise Refusal(-32000, "Log in first")
    match method:
        case "initialize":
            return initialize(params)
        case "session/new":
            session = f"own-{os.urandom(4).hex()}"
            if SETTINGS["greeting"]:
                write(chunk(session, SETTINGS["greeting"]))
            commands = [{"name": "review", "description": "Review"}]
            commands = [{"type": "command", **commands[0]}] if V2 else commands
            write(
                update_frame(session, "available_commands_update", availableCommands=commands),
                {"id": id, "result": {"sessionId": session, "_meta": {"new": 1}, **begin(session)}},
                *([update_frame(session, "state_update", state="idle")] if V2 else []),
            )
        case "session/load" | "session/resume":
            restore(id, session, method == "session/load")
        case "session/prompt":
            prompt(id, session, params["prompt"])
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
    if SETTINGS["start"] != "well":
        print("first words\n" + "filler\n" * 5000 + "\x1b[31mlast words", file=sys.stderr)
        if SETTINGS["start"] == "crash":
            sys.exit(3)
        print("Welcome!" if SETTINGS["start"] == "junk" else "", flush=True)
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
            cancels.get(message["params"]["sessionId"], threading.Event()).set()
    if "stubborn" in SETTINGS:
        time.sleep(600)
    os._exit(0)


main()
