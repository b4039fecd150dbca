"""An agent's replay of a session, and which of its turns the log does not have."""

import re
from collections.abc import Iterable
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import FROM_USER, REDACTED, member, objects, text_of
from acp_host.conversation.fold import Entity
from acp_host.conversation.titles import without_context
from acp_host.protocol.agent_list import HANDOVER_OPENING
from acp_host.wrapping.ids import UNIQUE_ID

_NOT_A_LETTER: Final = re.compile(r"\W+")
# Claude replays these as the user's words: the mark of a cancel, and a compaction's summary.
_CLAUDES_OWN: Final = ("[Request interrupted by user", "This session is being continued from a")


def blocks_of(message: Json) -> list[Json]:
    """The content of a whole message, or of a chunk."""
    content = message.get("content")
    return objects(content if isinstance(content, list) else [content])


class ReplayedTurn:
    def __init__(self) -> None:
        self.notifications: list[Json] = []  # the params of each
        self.prompt_id: object = None
        self.prompt: list[Json] = []
        self.answer: list[Json] = []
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
            last.prompt_id = update.get("messageId")
            last.prompt += blocks_of(update)
        elif not of_subagent:
            last.answered = True
            if update["sessionUpdate"].startswith("agent_message"):
                last.answer += blocks_of(update)
            for name, ids in (("messageId", last.message_ids), ("toolCallId", last.call_ids)):
                if isinstance(given := member(update, name), str) and len(given) >= UNIQUE_ID:
                    ids.add(given)

    def unlogged(self, exchanges: Iterable[tuple[str, str]], ids: set[str]) -> list[ReplayedTurn]:
        """The turns that have none of the log's IDs, and match none of its prompts and answers.

        An agent's copy of a prompt may have more in it: attached files, or handed-over history.
        """
        unmatched = [(_parts(prompt), _parts(answer)) for prompt, answer in exchanges]

        def take(matches: Iterable[tuple[list[str], list[str]]]) -> bool:
            if match := next(iter(matches), None):
                unmatched.remove(match)
            return match is not None

        keeps_ids = any(turn.message_ids & ids for turn in self.turns)
        new, unsure = set(), []
        for turn in self.turns:
            has_ids, text = (turn.message_ids | turn.call_ids) & ids, _letters(text_of(turn.prompt))
            if keeps_ids and turn.message_ids and not has_ids:
                new.add(turn)
            elif not take(e for e in unmatched if _is_in(e[0], text)) and not has_ids:
                unsure.append(turn)
        for turn in unsure:  # the agent may have rewritten a prompt, such as a slash command
            answer = _letters(text_of(turn.answer))
            if not take(each for each in unmatched if answer and _is_all(each[1], answer)):
                new.add(turn)
        for turn in new:  # a replay may end with the states of earlier turns' subagents
            turn.notifications = [p for p in turn.notifications if not _is_of_subagent(p, ids)]
        return [turn for turn in self.turns if turn in new and _is_the_users(turn.prompt)]

    def first_of(self, dropped: list[Entity], kept: list[Entity]) -> int | None:
        """Where the dropped turns begin, which must be its last. None if that is not certain."""
        dropped_ids, kept_ids = ({entity.id for entity in each} for each in (dropped, kept))
        gone, staying = (
            [
                _parts(entity.text)
                for entity in each
                if entity.type == "user_message" and not entity.child
            ]
            for each in (dropped, kept)
        )
        first = len(self.turns)
        for index, turn in reversed([*enumerate(self.turns)]):
            ids, typed = turn.message_ids | turn.call_ids, text_of(turn.prompt)
            matches = [at for at, prompt in enumerate(gone) if _is_in(prompt, _letters(typed))]
            is_dropped = ids & dropped_ids or (matches and not ids & kept_ids)
            if not _is_the_users(turn.prompt) and not ids & kept_ids:
                continue
            if not is_dropped:
                is_kept = ids & kept_ids or any(_is_in(each, _letters(typed)) for each in staying)
                is_clean = not any(
                    (t.message_ids | t.call_ids) & dropped_ids for t in self.turns[index:first]
                )
                return first if is_kept and is_clean else None
            # Handed-over history, or work that followed a kept turn, would go with it.
            if HANDOVER_OPENING in typed or ids & kept_ids:
                return None
            first, gone = index, gone[: max(matches, default=len(gone))]
        return None


def _is_of_subagent(params: Json, ids: set[str]) -> bool:
    about = params["update"] if params["update"]["sessionUpdate"] == "subagent_update" else params
    return len(named := str(about.get("sessionId"))) >= UNIQUE_ID and named in ids


def _is_the_users(prompt: list[Json]) -> bool:
    typed = without_context(text_of(prompt))
    has_more = any(block.get("type") != "text" for block in prompt)
    return has_more or bool(typed and not typed.startswith(_CLAUDES_OWN))


def _letters(text: str) -> str:
    """Agents differ in how they join, quote and trim what they were sent."""
    return _NOT_A_LETTER.sub("", text) or text.strip()


def _parts(logged: str) -> list[str]:
    """The letters around each redaction. The agent's copy still has what was removed."""
    first, *others = logged.split(REDACTED)
    return (
        [_NOT_A_LETTER.sub("", part) for part in (first, *others)] if others else [_letters(first)]
    )


def _is_in(logged: list[str], replayed: str) -> bool:
    return all(part in replayed for part in logged) if logged != [""] else not replayed


def _is_all(logged: list[str], replayed: str) -> bool:
    return _is_in(logged, replayed) if len(logged) > 1 else logged == [replayed]
