"""Connections, the prompt queue, turns and ownership.

A request goes from a `Connection` through `methods` to a `LiveSession`, which submits it as a
command to whichever process's `Runner` owns the session. The runner adds events to the journal.
Once they are committed, each `Attachment` turns them into frames, responses and questions.
"""
