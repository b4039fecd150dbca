"""What the state machine's clients did, and the agent whose output follows from that alone."""

import asyncio
import threading
from collections import Counter
from dataclasses import dataclass, field

from acp_host import RpcError
from acp_host.protocol.capabilities import SEQ_META
from tests.support.client import PERMISSION, Client, initialize_params

# The scripts that ask for permission, and the answers given when nothing else is going on.
ASKING = {
    "allowed": ("allow_once",),
    "ignored": (None, "not-offered"),
    "disputed": ("allow_once", "reject_once", None),
}
SCRIPTS = ("talk", "wait", "stream", "fail", *ASKING)
CHUNKS = 6
OFFERS = {1: {"_meta": {SEQ_META: True}}, 2: {"_meta": {SEQ_META: True}, "session": {"rewind": {}}}}


@dataclass(eq=False)
class Prompt:
    name: str  # its text, its idempotency key, and the title of its question and its tool call
    script: str
    session: Session
    attempts: list = field(default_factory=list)
    choices: set = field(default_factory=set)  # (client's name, option's kind)
    released: threading.Event = field(default_factory=threading.Event)
    delivery: str = "queue"
    rewinds: list = field(default_factory=list)  # the requests to go back to before it
    withdrawn: bool = False
    runs: int = 0
    approved: bool = False
    judged: bool = False

    @property
    def was_rewound(self):
        results = (call.response().get("result") for call in self.rewinds if call.done)
        return any(result and result.get("rewound", True) for result in results)

    @property
    def answer(self):
        return "".join(f"{self.name}.{number} " for number in range(CHUNKS))


@dataclass(eq=False)
class Session:
    id: str
    source: Session | None = None
    least_inherited: int = 0
    turns: int = 0  # when things were last quiet
    interrupted: bool = False  # by a cancel, close or delete since then
    cursors: list = field(default_factory=list)  # (prompt's name, ID) that it could go back to
    deletions: list = field(default_factory=list)


class Model:
    def __init__(self):
        self.prompts = {}
        self.sessions = []
        self.editors = []
        self.restarted = False  # since things were last quiet
        self.tally = Counter()

    def prompt_behind(self, question):
        params = question["params"]
        return self.prompts[params.get("toolCall", params)["title"]]

    def backend(self, node):
        async def agent(turn):
            if node.crashed:
                return
            prompt = self.prompts[turn.text]
            prompt.runs += 1
            turn.steerable = prompt.script != "fail"
            dropped = {
                each.name
                for each in [*self.prompts.values()]
                if each.was_rewound and each.session.id == turn.session.id
            }
            assert not dropped & {entity.text for entity in await turn.history()}, "rewound"
            async with turn.tool_call(prompt.name):
                if prompt.script in ASKING:
                    prompt.approved = await turn.approve(prompt.name)
                if prompt.script == "wait":
                    await _released(prompt)
            for steer in await turn.steers() if turn.steerable else ():
                self.prompts[steer.text].runs += 1
            for word in prompt.answer.split():
                await turn.say(f"{word} ")
                if prompt.script == "stream":
                    await turn.flush()
            if prompt.script == "stream":
                await _released(prompt)
            if prompt.script == "fail":
                raise RpcError(-32050, "As scripted")

        return agent


async def _released(prompt):
    while not prompt.released.is_set():  # it is set in another thread
        await asyncio.sleep(0.005)


class Editor(Client):
    """One connection, which never waits for a response before its next message."""

    def __init__(self, node, name, version, cwd):
        super().__init__(node.connect(name), cwd)
        self.name, self.node, self.version = name, node, version
        self.open = set()  # the sessions that it has asked to be attached to
        self.closes = {}  # its `session/close` requests, by session
        self.forks = set()  # the sessions that it made by forking
        self.leaving = False  # it has ended its input
        self._answered = set()
        self.start("initialize", initialize_params(version, OFFERS[version]))

    @property
    def calls(self):
        return list(self._calls.values())

    @property
    def usable(self):
        return not self.wire.cut and not self.leaving

    def attach(self, session_id):
        self.open.add(session_id)
        return self.start_load(session_id)

    def detach(self, session_id):
        self.open.discard(session_id)
        call = self.start("session/close", {"sessionId": session_id})
        self.closes.setdefault(session_id, []).append(call)

    def numbered(self, session_id):
        """(sequence number, update) for each update that came with one."""
        sent = (frame["params"] for frame in self.received("session/update"))
        return [
            (params["_meta"][SEQ_META], params["update"])
            for params in sent
            if params["sessionId"] == session_id and "_meta" in params
        ]

    def questions(self):
        """Those that it has not answered, even if the host has since withdrawn them."""
        return [frame for frame in self.received(PERMISSION) if frame["id"] not in self._answered]

    def decide_as_scripted(self, model, question):
        choices = ASKING[model.prompt_behind(question).script]
        self.decide(model, question, choices[len(self.frames) % len(choices)])

    def decide(self, model, question, choice):
        model.prompt_behind(question).choices.add((self.name, choice))
        self._answered.add(question["id"])
        self.choose(question, choice)
