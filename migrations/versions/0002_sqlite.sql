-- Adopted history has 0 for its times, which the views give as NULL.
DROP VIEW acp_sessions;

CREATE VIEW acp_sessions AS
SELECT
    s.session_id, cwd, title, owner, backend, forked_from, turns, head AS events, busy,
    strftime('%Y-%m-%d %H:%M:%f', created_at / 1000.0, 'unixepoch') AS created_at,
    strftime('%Y-%m-%d %H:%M:%f', updated_at / 1000.0, 'unixepoch') AS updated_at,
    strftime('%Y-%m-%d %H:%M:%f', archived_at / 1000.0, 'unixepoch') AS archived_at,
    strftime('%Y-%m-%d %H:%M:%f', deleted_at / 1000.0, 'unixepoch') AS deleted_at,
    lower(hex(chain)) AS chain,
    a.agent, a.agent_session_id, s.adopted
FROM sessions s LEFT JOIN agent_sessions a ON a.session_id = s.session_id
    AND a.seq = (SELECT max(seq) FROM agent_sessions WHERE session_id = s.session_id);

DROP VIEW acp_turns;

CREATE VIEW acp_turns AS
SELECT
    s.session_id, t.turn, t.message_id AS prompt_message_id, t.actor,
    strftime('%Y-%m-%d %H:%M:%f', nullif(t.started_at, 0) / 1000.0, 'unixepoch') AS started_at,
    strftime('%Y-%m-%d %H:%M:%f', nullif(t.ended_at, 0) / 1000.0, 'unixepoch') AS ended_at,
    nullif(t.ended_at, 0) - t.started_at AS duration_ms,
    t.stop_reason, t.error, t.first_seq, t.last_seq,
    s.forked_from IS NOT NULL AND t.started_at <= s.created_at AS inherited,
    nullif(lower(hex(t.chain)), '') AS chain,
    t.started_at = 0 AS adopted
FROM sessions s JOIN turns t ON t.session = s.key;

DROP VIEW acp_usage;

CREATE VIEW acp_usage AS
SELECT
    s.session_id, t.turn, s.cwd, t.actor,
    strftime('%Y-%m-%d %H:%M:%f', nullif(t.started_at, 0) / 1000.0, 'unixepoch') AS started_at,
    t.input_tokens, t.output_tokens, t.context_used, t.context_size,
    -- Agents report a running total, which starts again if it falls or changes currency.
    CASE WHEN t.total_cost IS NOT NULL THEN round(t.total_cost - coalesce((
        SELECT CASE WHEN p.total_cost <= t.total_cost AND p.currency IS t.currency
            THEN p.total_cost END
        FROM turns p WHERE p.session = t.session AND p.turn < t.turn AND p.total_cost IS NOT NULL
        ORDER BY p.turn DESC LIMIT 1
    ), 0), 9) END AS cost,
    t.currency, t.total_cost
FROM sessions s JOIN turns t ON t.session = s.key
WHERE s.forked_from IS NULL OR t.started_at > s.created_at;

DROP VIEW acp_events;

CREATE VIEW acp_events AS
SELECT
    s.session_id, e.key & 4294967295 AS seq, e.turn, e.kind, e.message_id,
    strftime('%Y-%m-%d %H:%M:%f', nullif(e.at, 0) / 1000.0, 'unixepoch') AS at, e.actor, e.text,
    CASE
        WHEN e.body IS NULL THEN
            '{"sessionUpdate":"' || e.kind || '","messageId":' || json_quote(e.message_id)
            || ',"content":{"type":"text","text":' || json_quote(e.text) || '}}'
        WHEN e.ref IS NULL THEN e.body
        -- A difference: go back to the last whole update, then apply each one since.
        ELSE (
            WITH RECURSIVE back (key, base, body) AS (
                SELECT e.key, (s.key << 32) + e.ref, e.body
                UNION ALL
                SELECT b.key, (s.key << 32) + b.ref, b.body
                FROM back JOIN events b ON b.key = back.base AND back.base < back.key
            ), forward (key, payload) AS (
                SELECT key, body FROM back WHERE base IS NULL
                UNION ALL
                SELECT back.key, (
                    SELECT group_concat(
                        substr(
                            forward.payload,
                            json_extract(piece.value, '$[0]') + 1,
                            json_extract(piece.value, '$[1]')
                        ) || json_extract(piece.value, '$[2]'),
                        ''
                    )
                    FROM json_each(back.body) piece
                )
                FROM forward JOIN back ON back.base = forward.key
            )
            SELECT payload FROM forward WHERE forward.key = e.key
        )
    END AS payload
FROM sessions s
JOIN events e ON s.key = e.key >> 32 AND e.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
WHERE e.body IS NOT NULL OR e.ref IS NULL
UNION ALL
SELECT
    s.session_id, e.key & 4294967295, f.turn, f.kind, f.message_id,
    strftime('%Y-%m-%d %H:%M:%f', nullif(f.at + e.at, 0) / 1000.0, 'unixepoch'), f.actor, e.text,
    '{"sessionUpdate":"' || f.kind || '","messageId":' || json_quote(f.message_id)
    || ',"content":{"type":"text","text":' || json_quote(e.text) || '}}'
FROM sessions s
JOIN events e ON e.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
JOIN events f ON f.key = (s.key << 32) + e.ref AND s.key = f.key >> 32
WHERE e.body IS NULL;

DROP VIEW entity_details;

CREATE VIEW entity_details AS
SELECT
    s.session_id, n.key, n.child, n.type, n.id, n.turn,
    nullif(n.at, 0) AS at, nullif(n.updated_at, 0) AS updated_at, n.open, n.status,
    n.text, (s.key << 32) + n.last_seq AS last_key, (s.key << 32) + 4294967295 AS end_key,
    replace(replace(replace(n.body, '\\', char(1)), '\u0000', '\ufffd'), char(1), '\\') AS fields
FROM sessions s
JOIN entities n
    ON s.key = n.session AND n.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295;

DROP VIEW acp_tool_calls;

CREATE VIEW acp_tool_calls AS
SELECT
    c.session_id, c.turn, c.key & 4294967295 AS seq, c.id AS tool_call_id,
    json_extract(c.fields, '$.title') AS title,
    json_extract(c.fields, '$.name') AS name,
    coalesce(json_extract(c.fields, '$.kind'), 'other') AS kind,
    c.status,
    json_extract(c.fields, '$.rawInput.command') AS command,
    nullif(substr(input, 2, length(input) - 7), 'null') AS raw_input,
    nullif(substr(output, 2, length(output) - 7), 'null') AS raw_output,
    strftime('%Y-%m-%d %H:%M:%f', c.at / 1000.0, 'unixepoch') AS started_at,
    strftime('%Y-%m-%d %H:%M:%f', c.updated_at / 1000.0, 'unixepoch') AS updated_at,
    c.updated_at - c.at AS duration_ms,
    nullif(c.child, '') AS subagent,
    t.text AS terminal_output,
    json_extract(t.body, '$.exitStatus.exitCode') AS exit_code
FROM (
    -- With two paths, json_extract keeps a value as JSON: [value,null].
    SELECT
        *,
        json_extract(fields, '$.rawInput', '$[0]') AS input,
        json_extract(fields, '$.rawOutput', '$[0]') AS output
    FROM entity_details WHERE type = 'tool_call'
) c
LEFT JOIN entities t
    ON t.session = c.key >> 32 AND t.child = c.child AND t.type = 'terminal' AND t.id = coalesce((
        SELECT json_extract(value, '$.terminalId') FROM json_each(c.fields, '$.content')
        WHERE CASE type WHEN 'object' THEN json_extract(value, '$.type') = 'terminal' END
    ), json_extract(c.fields, '$._meta.terminal_info.terminal_id'));
