"""JSON-RPC framing, request models, and the v1 and v2 dialects. No SQL, no sockets."""
