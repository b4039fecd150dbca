"""An agent's replay of a session, and which of its turns the log does not have."""

from collections.abc import Iterable
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import member, objects, text_of

FROM_USER: Final = ("user_message", "user_message_chunk")
_UNIQUE_ID: Final = 16  # characters; a shorter one may come from a counter


class ReplayedTurn:
    def __init__(self) -> None:
        self.notifications: list[Json] = []  # the params of each
        self.prompt_id: object = None
        self.prompt: list[Json] = []
        self.answered = False
        self.message_ids: set[str] = set()
        self.call_ids: set[str] = set()


class Replay:
    def __init__(self) -> None:
        self.turns: list[ReplayedTurn] = []
        self.size = 0

    def add(self, params: Json, of_subagent: bool) -> None:
        update = params["update"]
        is_prompt = update["sessionUpdate"] in FROM_USER and not of_subagent
        last = self.turns[-1] if self.turns else None
        continues = last and not last.answered and last.prompt_id == update.get("messageId")
        if last is None or (is_prompt and not continues):
            self.turns.append(last := ReplayedTurn())
        last.notifications.append(params)
        self.size += 1
        if is_prompt:
            content = update.get("content")
            last.prompt_id = update.get("messageId")
            last.prompt += objects(content if isinstance(content, list) else [content])
        elif not of_subagent:
            last.answered = True
            for name, ids in (("messageId", last.message_ids), ("toolCallId", last.call_ids)):
                if isinstance(given := member(update, name), str) and len(given) >= _UNIQUE_ID:
                    ids.add(given)

    def unlogged(self, prompts: Iterable[str], ids: set[str]) -> list[ReplayedTurn]:
        """The turns that match neither one of the log's prompts nor any of its IDs.

        An agent's copy of a prompt may have more in it: attached files, or handed-over history.
        One with no answer is the agent's own doing, such as a compaction's summary.
        """
        unmatched = [_squeezed(prompt) for prompt in prompts]
        keeps_ids = any(turn.message_ids & ids for turn in self.turns)
        found = []
        for turn in self.turns:
            known = bool((turn.message_ids | turn.call_ids) & ids)
            if known or not (keeps_ids and turn.message_ids):
                text = _squeezed(text_of(turn.prompt))
                match = next((each for each in unmatched if _is_in(each, text)), None)
                if match is not None:
                    unmatched.remove(match)
                    known = True
            if turn.prompt and turn.answered and not known:
                found.append(turn)
        return found


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _is_in(logged: str, replayed: str) -> bool:
    return logged in replayed if logged else not replayed
