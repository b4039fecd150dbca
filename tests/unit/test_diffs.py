"""A v1 diff gains a v2 patch, which git must be able to apply."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_host.conversation import diffs, parts
from acp_host.protocol import from_v1, to_v1

LINES = [f"line {number}\n" for number in range(5000)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a\nb\n", "a\nc\n"),
        ("a", "a\nb"),
        ("a\r\nb\r\n", "b\r\n"),
        ("", "a\n"),
        ("a\n", ""),
        ("a\n" * 10, "a\n" * 11),
        ("".join(LINES), "".join([*LINES[:2500], "new\n", *LINES[2500:]])),
        ("".join(LINES), "".join(["first\n", *LINES[1:-1], "last\n"])),
        ("".join(LINES[:50]), "".join([*LINES[:10], *LINES[11:40], "new\n", *LINES[40:50]])),
    ],
    ids=range(9),
)
def test_the_patch_turns_the_old_text_into_the_new(tmp_path, old, new):
    v1 = {"type": "diff", "path": "/project/file", "oldText": old, "newText": new}
    (v2,) = from_v1.tool_call({"content": [v1]})["content"]
    assert to_v1.diff(v2) == v1
    (tmp_path / "file").write_bytes(old.encode())
    hunks = v2["patch"]["text"].replace("/project/", "a/").encode()
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=hunks, cwd=tmp_path, check=True)
    assert (tmp_path / "file").read_bytes() == new.encode()


@settings(derandomize=True, database=None, deadline=None)
@given(*[st.lists(st.sampled_from(["a\n", "b\n", "-- c\n", "++ d\n"]), max_size=14)] * 2)
def test_no_shorter_patch_exists(old, new):
    longest = [0] * (len(new) + 1)
    for line in old:
        above = longest.copy()
        for at, other in enumerate(new):
            longest[at + 1] = above[at] + 1 if line == other else max(above[at + 1], longest[at])
    patch = diffs.git_patch("/f", "".join(old), "".join(new))
    assert diffs.counts(patch) == (len(new) - longest[-1], len(old) - longest[-1])


@pytest.mark.parametrize("size", [2600, 60_000])
def test_a_long_file_gets_a_short_patch(size):
    old = [f"line {number % 700}\n" for number in range(size)]
    new = [*old[:5], "line 9\n", *old[6:-100], "line 8\n", *old[-99:]]
    assert diffs.counts(diffs.git_patch("/f", "".join(old), "".join(new))) == (2, 2)


def test_a_coarse_patch_in_the_log_is_shown_as_a_fine_one():
    old, new = "".join(LINES), "".join(["first\n", *LINES[1:-1], "last\n"])
    logged = "\n@@ -1,5000 +1,5000 @@\n" + "-x\n" * 5000 + "+y\n" * 5000
    texts = {diffs.V1_DIFF_META: {"path": "/f", "oldText": old, "newText": new}}
    assert diffs.counts(parts.patch_of({"patch": {"text": logged}, "_meta": texts})) == (2, 2)


@pytest.mark.parametrize("name", ['a "b"', "é\t\\", "x\n+++ y", "two words"])
def test_git_reads_an_unusual_path(tmp_path, name):
    (tmp_path / name).write_text("a\n")
    patch = diffs.git_patch(f"a/{name}", "a\n", "b\n").encode()
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
    assert (tmp_path / name).read_text() == "b\n"
