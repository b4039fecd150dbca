"""A v1 diff gains a v2 patch, which git must be able to apply."""

import subprocess

import pytest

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
