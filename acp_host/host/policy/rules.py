"""Matching a request against rules. A rule that allows is read narrowly, and the others widely."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape, has_magic, iglob
from itertools import batched, islice
from pathlib import PurePath
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.subjects import Subject

ACTIONS: Final = ("deny", "ask", "allow")  # the first wins
MATCHERS: Final = ("kind", "tool", "command", "path", "user")

_MAX_EXPANDED: Final = 1000  # files that one wildcard may name
_OPERATORS: Final = re.compile(r"[;&|<>`$(){}\x00-\x08\x0a-\x1f]")
_QUOTING: Final = re.compile(r"\\\n|[\\'\"]")


@dataclass(frozen=True, slots=True)
class PermissionRequest(Subject):
    """What a policy decides."""

    session_id: str
    cwd: str  # the session's
    user: str | None  # whose prompt began the turn, or else the session's owner
    params: Json  # the whole request, in v2's shape


@dataclass(frozen=True, slots=True)
class Rule:
    """Each matcher that it has must match, by any of its patterns."""

    name: str
    action: str
    kind: Sequence[str] = ()
    tool: Sequence[str] = ()
    command: Sequence[str] = ()
    path: Sequence[str] = ()
    user: Sequence[str] = ()

    def matches(self, request: PermissionRequest) -> bool:
        named = (
            (
                not self.kind
                or _is_like((request.kind or "other").lower(), map(str.lower, self.kind))
            )
            and (not self.tool or _is_named(request.tool, self.tool))
            and (not self.user or (request.user is not None and _is_like(request.user, self.user)))
        )
        return named and (self._covers if self.action == "allow" else self._touches)(request)

    def _covers(self, request: PermissionRequest) -> bool:
        """Whether all that the request would do is within the rule."""
        command, places = request.command, [*_places(request, request.paths)]
        if _OPERATORS.search(command) if command else request.kind == "execute":
            return False
        mentioned = (*request.paths, *_words(command), *filter(None, [request.directory]))
        if any(_escapes(request, each) for each in dict.fromkeys(mentioned)):
            return False
        if self.command and not (command and _is_like(_spaced(command), _forms(self.command))):
            return False
        return not self.path or (
            bool(places) and all(_lies_in(request, each, self.path, False) for each in places)
        )

    def _touches(self, request: PermissionRequest) -> bool:
        """Whether any part of the request is."""
        if self.command:
            plain = _QUOTING.sub("", request.command or "")
            patterns = [_QUOTING.sub("", each) for each in _forms(self.command)]
            parts = dict.fromkeys(f" {_spaced(part)}" for part in (plain, *_OPERATORS.split(plain)))
            # After `sudo`, `xargs`, `X=1` or `/bin/` too.
            wide = [f"*{start}{pattern}" for pattern in patterns for start in " /"]
            if not (plain and any(_is_like(part, wide) for part in parts)):
                return False
        places = _places(request, dict.fromkeys((*request.paths, *_words(request.command))))
        return not self.path or any(_lies_in(request, each, self.path, True) for each in places)


def deciding(rules: Sequence[Rule], request: PermissionRequest) -> Rule | None:
    ranked = sorted(rules, key=lambda rule: ACTIONS.index(rule.action))
    return next((rule for rule in ranked if rule.matches(request)), None)


def _is_like(text: str, patterns: Iterable[str]) -> bool:
    """Only `*` is special."""
    return any(fnmatchcase(text, "*".join(map(escape, each.split("*")))) for each in patterns)


def _is_named(tool: str | None, patterns: Iterable[str]) -> bool:
    return tool is not None and _is_like(tool.lower(), map(str.lower, patterns))


def _spaced(command: str) -> str:
    return re.sub(r"[ \t]+", " ", command).strip(" ")


def _forms(patterns: Iterable[str]) -> list[str]:
    """`ls *` is for a bare `ls` too."""
    return [form for each in map(_spaced, patterns) for form in (each, each.removesuffix(" *"))]


def _words(command: str | None) -> list[str]:
    """Any of which may name a file."""
    return re.findall(r"[^\s=:]+", _OPERATORS.sub(" ", _QUOTING.sub("", command or "")))


def _places(request: PermissionRequest, paths: Iterable[str]) -> Iterator[PurePath]:
    """Each path as it is written, and as it is once links are followed."""
    for path in paths:
        whole = os.path.join(request.cwd, request.directory or "", os.path.expanduser(path))
        yield from map(PurePath, (os.path.normpath(whole), os.path.realpath(whole)))


def _homes(request: PermissionRequest) -> list[PurePath]:
    return [PurePath(request.cwd), PurePath(os.path.realpath(request.cwd))]


def _escapes(request: PermissionRequest, path: str) -> bool:
    if re.search(r"(^|^-\w+|/)\.\.(/|$)", path):
        return True
    if re.search(r"(^|/)\.[^/]*[*?[][^/]*/", path):  # in some shells, `.*` has `..` too
        return True
    homes, base = _homes(request), os.path.join(request.cwd, request.directory or "")
    expanded = [*islice(iglob(path, root_dir=base), _MAX_EXPANDED + 1)] if has_magic(path) else []
    return len(expanded) > _MAX_EXPANDED or any(
        any(map(written.is_relative_to, homes)) and not real.is_relative_to(homes[1])
        for written, real in batched(_places(request, [path, *expanded]), 2, strict=True)
    )


def _lies_in(
    request: PermissionRequest, place: PurePath, patterns: Iterable[str], anywhere: bool
) -> bool:
    """As in .gitignore, a directory has all below it, and a bare name may be at any depth."""
    for pattern in (os.path.expanduser(each.rstrip("/") or "/") for each in patterns):
        is_name = "/" not in pattern and pattern != "."
        if os.path.isabs(pattern) or (is_name and anywhere):
            candidates = [place]
        else:
            candidates = [place.relative_to(h) for h in _homes(request) if place.is_relative_to(h)]
        wanted = f"**/{pattern}" if is_name else os.path.normpath(pattern)
        if any(
            each.full_match(wanted, case_sensitive=not anywhere)
            for path in candidates
            for each in (path, *path.parents)
        ):
            return True
    return False
