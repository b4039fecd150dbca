"""Connections, the prompt queue, turns and ownership. Imports run client, session, cluster, api.

A request goes from a `Connection` through `methods` to a `HostedSession`, which submits it as a
command to whichever process's `Runner` owns the session. The rules in `conversation` decide
which events follow, and the runner adds those to the journal. Once they are committed, each
`Attachment` turns them into frames, responses and questions.
"""
