"""Connections, the prompt queue, turns and ownership. Imports run client, session, cluster, api.

A request goes from a `Connection` through `methods` to a `HostedSession`, which submits it as a
command to whichever process's `Runner` owns the session. The runner adds events to the journal.
Once they are committed, each `Attachment` turns them into frames, responses and questions.
"""
