"""A checkpointer whose records are a session's private notes, and so follow forks and rewinds.

A checkpoint repeats its whole list of messages. So each value, and each item of a list, is logged
once, by the first record that has it, and is then referred to by its number.
"""

import builtins
import threading
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import wraps
from typing import Any, Concatenate, Final, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from langgraph.checkpoint.base import CheckpointTuple

from acp_host.backends.langgraph import values
from acp_host.toolkit import Json, Turn, dumps_text

_NOTES: Final = "langgraph"
Place = tuple[str, str]  # a thread, and a namespace in it
Reference = int | list[list[int]]  # a value's number, or a list's as ranges


def _locked[**P, T](method: Callable[Concatenate[LogSaver, P], T]) -> Callable[..., T]:
    @wraps(method)
    def locked(saver: LogSaver, /, *args: P.args, **named: P.kwargs) -> T:
        with saver.lock:
            return method(saver, *args, **named)

    return locked


class LogSaver(base.BaseCheckpointSaver[int]):
    """For one turn. What a subgraph writes from a thread is saved with the graph's next write."""

    def __init__(self, turn: Turn) -> None:
        super().__init__()
        self.lock = threading.Lock()
        self._turn = turn
        self._unsaved: deque[Json] = deque()
        self._values: builtins.list[Any] = []
        self._numbers: dict[str, int] = {}
        self._checkpoints: defaultdict[Place, dict[str, Json]] = defaultdict(dict)
        self._writes: defaultdict[Place, dict[str, dict[tuple[str, int], Json]]] = defaultdict(dict)

    @classmethod
    async def load(cls, turn: Turn) -> LogSaver:
        saver = cls(turn)
        for record in await turn.recall_all(_NOTES):
            for value in record["values"]:
                saver._add(value)
            saver._apply(record)
        return saver

    @_locked
    def put(
        self,
        config: RunnableConfig,
        checkpoint: base.Checkpoint,
        metadata: base.CheckpointMetadata,
        new_versions: base.ChannelVersions,
    ) -> RunnableConfig:
        place, known, parent = (
            self._place(config),
            len(self._values),
            base.get_checkpoint_id(config),
        )
        earlier = self._checkpoints[place].get(parent or "", {}).get("channels", {})
        channels = {
            name: earlier[name] for name in checkpoint["channel_versions"] if name in earlier
        }
        channels = {name: kept for name, kept in channels.items() if name not in new_versions}
        for name, value in checkpoint["channel_values"].items():
            if name not in channels:
                channels[name] = self._refer(value)
        record = {
            "id": checkpoint["id"],
            "parent": parent,
            "checkpoint": values.encode(checkpoint | {"channel_values": {}}),
            "metadata": values.encode(base.get_checkpoint_metadata(config, metadata)),
            "channels": channels,
        }
        self._log(place, record, known)
        return self._config(place, checkpoint["id"])

    @_locked
    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        known = len(self._values)
        task: Json = {"task": task_id, "path": task_path}
        each = [
            task
            | {
                "index": base.WRITES_IDX_MAP.get(name, index),
                "channel": name,
                "to": self._refer(value),
            }
            for index, (name, value) in enumerate(writes)
        ]
        self._log(
            self._place(config), {"id": base.get_checkpoint_id(config), "writes": each}, known
        )

    @_locked
    def delete_thread(self, thread_id: str) -> None:
        place = self._place({"configurable": {"thread_id": thread_id}})
        self._log(place, {"deleted": True}, len(self._values))

    @_locked
    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        stored = self._checkpoints[place := self._place(config)]
        record = stored.get(base.get_checkpoint_id(config) or max(stored, default=""))
        return self._tuple(place, record) if record else None

    @_locked
    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        wanted = (
            self._place(config)[: 1 + ("checkpoint_ns" in config["configurable"])] if config else ()
        )
        only, end = (each and base.get_checkpoint_id(each) for each in (config, before))
        found = [
            (place, record)
            for place, stored in self._checkpoints.items()
            if place[: len(wanted)] == wanted
            for name, record in stored.items()
            if name == (only or name) and not (end and name >= str(end))
            if not filter or filter.items() <= values.decode(record["metadata"]).items()
        ]
        return iter(
            [
                self._tuple(*each)
                for each in sorted(found, key=lambda each: each[1]["id"], reverse=True)[:limit]
            ]
        )

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def alist(self, *args: Any, **named: Any) -> AsyncIterator[CheckpointTuple]:
        for each in self.list(*args, **named):
            yield each

    async def aput(self, *args: Any, **named: Any) -> RunnableConfig:
        return await self._saved(self.put(*args, **named))

    async def aput_writes(self, *args: Any, **named: Any) -> None:
        await self._saved(self.put_writes(*args, **named))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._saved(self.delete_thread(thread_id))

    async def _saved[T](self, result: T) -> T:
        while self._unsaved:
            await self._turn.remember_more(_NOTES, self._unsaved.popleft())
        await self._turn.flush()
        return result

    def _place(self, config: RunnableConfig) -> Place:
        """The session's own thread has no name, so that it is a fork's too."""
        thread = str(config["configurable"]["thread_id"])
        namespace = config["configurable"].get("checkpoint_ns", "")
        return "" if thread == self._turn.session.id else thread, namespace

    def _config(self, place: Place, checkpoint_id: str) -> RunnableConfig:
        named = {"thread_id": place[0] or self._turn.session.id, "checkpoint_ns": place[1]}
        return {"configurable": named | {"checkpoint_id": checkpoint_id}}

    def _tuple(self, place: Place, record: Json) -> CheckpointTuple:
        channels = {name: self._value(to) for name, to in record["channels"].items()}
        writes = self._writes[place].get(record["id"], {}).values()
        ordered = sorted(
            writes, key=lambda w: base.writes_sort_key(w["path"], w["task"], w["index"])
        )
        return CheckpointTuple(
            self._config(place, record["id"]),
            cast(
                base.Checkpoint, values.decode(record["checkpoint"]) | {"channel_values": channels}
            ),
            values.decode(record["metadata"]),
            self._config(place, record["parent"]) if record["parent"] else None,
            [(each["task"], each["channel"], self._value(each["to"])) for each in ordered],
        )

    def _log(self, place: Place, record: Json, known: int) -> None:
        self._apply(record := record | {"place": place, "values": self._values[known:]})
        self._unsaved.append(record)

    def _apply(self, record: Json) -> None:
        place: Place = tuple(record["place"])
        if "deleted" in record:
            for table in (self._checkpoints, self._writes):
                for each in [each for each in table if each[0] == place[0]]:
                    del table[each]
        elif "writes" in record:
            stored = self._writes[place].setdefault(record["id"], {})
            for write in record["writes"]:
                if (key := (write["task"], write["index"])) not in stored or write["index"] < 0:
                    stored[key] = write
        else:
            self._checkpoints[place][record["id"]] = record

    def _add(self, encoded: Any) -> int:
        self._values.append(encoded)
        return self._numbers.setdefault(dumps_text(encoded), len(self._values) - 1)

    def _refer(self, value: Any) -> Reference:
        def number(encoded: Any) -> int:
            found = self._numbers.get(dumps_text(encoded))
            return self._add(encoded) if found is None else found

        if not isinstance(encoded := values.encode(value), builtins.list):
            return number(encoded)
        ranges: builtins.list[builtins.list[int]] = []
        for each in map(number, encoded):
            if ranges and ranges[-1][1] == each:
                ranges[-1][1] += 1
            else:
                ranges.append([each, each + 1])
        return ranges

    def _value(self, to: Reference) -> Any:
        if isinstance(to, int):
            return values.decode(self._values[to])
        return values.decode([item for start, end in to for item in self._values[start:end]])
