"""The published adapters of Claude Code, Codex and opencode, with and without the host.

model.py     stands in for their model providers
sandbox.py   runs them where nothing but that can be reached
editor.py    a client with Zed's capabilities, and what it would show
"""
