"""Reading a policy file."""

import re
import tomllib
from pathlib import Path
from typing import Any, Final, NamedTuple

from acp_host.host.policy.rules import ACTIONS, MATCHERS, Rule

KINDS: Final = (
    *("read", "edit", "delete", "move", "search"),
    *("execute", "think", "fetch", "switch_mode", "other"),
)
_MAX_BYTES: Final = 1024 * 1024
_HEADER: Final = re.compile(r"""\s*\[\[\s*["']?rule["']?\s*]]""")


class PolicyError(ValueError):
    """A policy file cannot be used."""


class Contents(NamedTuple):
    rules: list[Rule]
    modes: list[str]


def read(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise PolicyError(f"{path}: a policy may have at most {_MAX_BYTES:,} bytes")
        text = data.decode("utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise PolicyError(f"Cannot read the policy {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{path}, line {line}: this is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{path}, line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise PolicyError(f"{path}: a value is nested too deeply") from None
    return _Reader(path, text.split("\n")).contents(document)


class _Reader:
    """tomllib keeps no positions, so a mistake's line is found by its key."""

    def __init__(self, path: Path, lines: list[str]) -> None:
        self._path = path
        self._lines = lines

    def contents(self, document: dict[str, Any]) -> Contents:
        for key in document.keys() - {"rule", "modes"}:
            raise self._error(1, key, f"{key!r} is unknown. Use modes, or a [[rule]]")
        tables = document.get("rule", [])
        if not (isinstance(tables, list) and all(isinstance(each, dict) for each in tables)):
            raise self._error(1, "rule", "begin each rule with [[rule]]")
        starts = [number for number, line in enumerate(self._lines, 1) if _HEADER.match(line)]
        starts = starts if len(starts) == len(tables) else [1] * len(tables)
        rules = [self._rule(n, *each) for n, each in enumerate(zip(starts, tables, strict=True), 1)]
        return Contents(rules, self._texts(1, "modes", document.get("modes") or ["ask"]))

    def _rule(self, number: int, start: int, table: dict[str, Any]) -> Rule:
        given = {}
        for key, value in table.items():
            if key == "modes":
                raise self._error(start, key, "modes must come before the first [[rule]]")
            if key not in ("action", *MATCHERS):
                why = f"{key!r} is unknown. A rule has action, and any of {', '.join(MATCHERS)}"
                raise self._error(start, key, why)
            given[key] = self._texts(start, key, value)
        match [each.lower() for each in given.pop("action", ())]:
            case [action] if action in ACTIONS:
                pass
            case found:
                why = 'a rule needs an action: "allow", "deny" or "ask"'
                raise self._error(start, "action" if found else "rule", why)
        if any(path.startswith("!") for path in given.get("path", ())):
            raise self._error(
                start, "path", "a path cannot begin with !, as rules have no exceptions"
            )
        for kind in given.get("kind", ()):
            if kind.lower() not in KINDS and not kind.startswith("_") and "*" not in kind:
                raise self._error(start, "kind", f"{kind!r} is none of {', '.join(KINDS)}")
        return Rule(f"rule {number} ({self._path.name}, line {start})", action, **given)

    def _texts(self, start: int, key: str, value: Any) -> list[str]:
        texts = value if isinstance(value, list) else [value]
        if not texts or not all(isinstance(each, str) and each.strip() for each in texts):
            raise self._error(
                start, key, f"{key} must be a text that is not empty, or a list of them"
            )
        return [each.strip() for each in texts]

    def _error(self, start: int, key: str, why: str) -> PolicyError:
        named = re.compile(rf"""(^|[{{,])[\s\["']*{re.escape(key)}[\s"']*[=.\]]""")
        later = enumerate(self._lines[start - 1 :], start)
        line = next((number for number, text in later if named.search(text)), start)
        return PolicyError(f"{self._path}, line {line}: {why}")
