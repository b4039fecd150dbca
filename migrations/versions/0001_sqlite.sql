CREATE TRIGGER events_are_never_updated BEFORE UPDATE ON events
BEGIN
    SELECT RAISE(ABORT, 'events are append-only');
END;

CREATE TRIGGER events_go_only_with_their_session BEFORE DELETE ON events
WHEN EXISTS (SELECT 1 FROM sessions WHERE key = OLD.key >> 32)
BEGIN
    SELECT RAISE(ABORT, 'events are append-only');
END;

CREATE VIRTUAL TABLE search USING fts5(
    terms, content = '', detail = none, columnsize = 0, tokenize = 'ascii'
);

-- Untold, the planner takes sessions to be as many as events, and then reads a whole session for
-- each message in acp_events.
ANALYZE sqlite_master;

INSERT INTO sqlite_stat1 VALUES ('sessions', NULL, '1000');

ANALYZE sqlite_master;

-- A row's key is its session's key shifted left by 32 bits, plus its sequence number. Joins state
-- that in both directions, so that a filter on either side can use an index. The `->` operator is
-- avoided, because SQLite before 3.38 could then not open the file at all.

CREATE VIEW acp_sessions AS
SELECT
    session_id, cwd, title, owner, backend, forked_from, turns, head AS events, busy,
    strftime('%Y-%m-%d %H:%M:%f', created_at / 1000.0, 'unixepoch') AS created_at,
    strftime('%Y-%m-%d %H:%M:%f', updated_at / 1000.0, 'unixepoch') AS updated_at,
    strftime('%Y-%m-%d %H:%M:%f', archived_at / 1000.0, 'unixepoch') AS archived_at,
    strftime('%Y-%m-%d %H:%M:%f', deleted_at / 1000.0, 'unixepoch') AS deleted_at,
    lower(hex(chain)) AS chain
FROM sessions;

CREATE VIEW acp_turns AS
SELECT
    s.session_id, t.turn, t.message_id AS prompt_message_id, t.actor,
    strftime('%Y-%m-%d %H:%M:%f', t.started_at / 1000.0, 'unixepoch') AS started_at,
    strftime('%Y-%m-%d %H:%M:%f', t.ended_at / 1000.0, 'unixepoch') AS ended_at,
    t.ended_at - t.started_at AS duration_ms, t.stop_reason, t.error, t.first_seq, t.last_seq,
    s.forked_from IS NOT NULL AND t.started_at <= s.created_at AS inherited,
    nullif(lower(hex(t.chain)), '') AS chain
FROM sessions s JOIN turns t ON t.session = s.key;

CREATE VIEW acp_usage AS
SELECT
    s.session_id, t.turn, s.cwd, t.actor,
    strftime('%Y-%m-%d %H:%M:%f', t.started_at / 1000.0, 'unixepoch') AS started_at,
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

CREATE VIEW acp_permissions AS
SELECT
    s.session_id, p.turn, p.seq, p.title, p.tool_call_id,
    strftime('%Y-%m-%d %H:%M:%f', p.asked_at / 1000.0, 'unixepoch') AS asked_at,
    p.outcome, p.option_id, p.decided_by,
    strftime('%Y-%m-%d %H:%M:%f', p.decided_at / 1000.0, 'unixepoch') AS decided_at
FROM sessions s JOIN permissions p ON p.session = s.key;

CREATE VIEW acp_purges AS
SELECT
    session_id, events, lower(hex(chain)) AS chain, actor,
    strftime('%Y-%m-%d %H:%M:%f', purged_at / 1000.0, 'unixepoch') AS purged_at
FROM purges;

CREATE VIEW acp_events AS
SELECT
    s.session_id, e.key & 4294967295 AS seq, e.turn, e.kind, e.message_id,
    strftime('%Y-%m-%d %H:%M:%f', e.at / 1000.0, 'unixepoch') AS at, e.actor, e.text,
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
    strftime('%Y-%m-%d %H:%M:%f', (f.at + e.at) / 1000.0, 'unixepoch'), f.actor, e.text,
    '{"sessionUpdate":"' || f.kind || '","messageId":' || json_quote(f.message_id)
    || ',"content":{"type":"text","text":' || json_quote(e.text) || '}}'
FROM sessions s
JOIN events e ON e.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
JOIN events f ON f.key = (s.key << 32) + e.ref AND s.key = f.key >> 32
WHERE e.body IS NULL;

-- The next two serve the views after them. In their JSON, U+FFFD stands for NUL, at which
-- json_extract would cut a string short.
CREATE VIEW entity_details AS
SELECT
    s.session_id, n.key, n.child, n.type, n.id, n.turn, n.at, n.updated_at, n.open, n.status,
    n.text, (s.key << 32) + n.last_seq AS last_key, (s.key << 32) + 4294967295 AS end_key,
    replace(replace(replace(n.body, '\\', char(1)), '\u0000', '\ufffd'), char(1), '\\') AS fields
FROM sessions s
JOIN entities n
    ON s.key = n.session AND n.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295;

CREATE VIEW event_details AS
SELECT
    e.key, e.text, coalesce(f.message_id, e.message_id) AS message_id,
    CASE e.kind WHEN '_host/child' THEN json_extract(e.body, '$.sessionId') ELSE '' END AS child,
    CASE WHEN e.kind = '_host/child' THEN json_extract(e.body, '$.update.sessionUpdate')
        ELSE coalesce(f.kind, e.kind) END AS kind,
    json_extract(
        replace(replace(replace(e.body, '\\', char(1)), '\u0000', '\ufffd'), char(1), '\\'),
        CASE e.kind WHEN '_host/child' THEN '$.update' ELSE '$' END
    ) AS fields
FROM events e LEFT JOIN events f ON e.body IS NULL AND f.key = (e.key >> 32 << 32) + e.ref
WHERE e.ref IS NULL OR e.body IS NULL;

CREATE VIEW acp_messages AS
SELECT
    m.session_id, m.turn, m.key & 4294967295 AS seq, m.id AS message_id,
    CASE m.type WHEN 'user_message' THEN 'user' WHEN 'agent_message' THEN 'agent'
        ELSE 'thought' END AS role,
    CASE WHEN m.open THEN m.text || coalesce((
        SELECT group_concat(text, '') FROM (
            SELECT coalesce(c.text, CASE json_extract(c.fields, '$.content.type')
                WHEN 'text' THEN json_extract(c.fields, '$.content.text') END) AS text
            FROM event_details c
            WHERE c.key > m.last_key AND c.key <= m.end_key
                AND c.message_id = m.id AND c.kind = m.type || '_chunk' AND c.child = m.child
            ORDER BY c.key
        )
    ), '') ELSE m.text END AS text,
    strftime('%Y-%m-%d %H:%M:%f', m.at / 1000.0, 'unixepoch') AS at,
    nullif(m.child, '') AS subagent
FROM entity_details m
WHERE m.type IN ('user_message', 'agent_message', 'agent_thought');

CREATE VIEW acp_tool_calls AS
SELECT
    session_id, turn, key & 4294967295 AS seq, id AS tool_call_id,
    json_extract(fields, '$.title') AS title,
    json_extract(fields, '$.name') AS name,
    coalesce(json_extract(fields, '$.kind'), 'other') AS kind,
    status,
    json_extract(fields, '$.rawInput.command') AS command,
    nullif(substr(input, 2, length(input) - 7), 'null') AS raw_input,
    nullif(substr(output, 2, length(output) - 7), 'null') AS raw_output,
    strftime('%Y-%m-%d %H:%M:%f', at / 1000.0, 'unixepoch') AS started_at,
    strftime('%Y-%m-%d %H:%M:%f', updated_at / 1000.0, 'unixepoch') AS updated_at,
    updated_at - at AS duration_ms,
    nullif(child, '') AS subagent
FROM (
    -- With two paths, json_extract keeps a value as JSON: [value,null].
    SELECT
        *,
        json_extract(fields, '$.rawInput', '$[0]') AS input,
        json_extract(fields, '$.rawOutput', '$[0]') AS output
    FROM entity_details WHERE type = 'tool_call'
);

CREATE VIEW acp_files AS
SELECT
    t.session_id, t.turn, t.id AS tool_call_id,
    json_extract(file.value, '$.path') AS path,
    coalesce(
        json_extract(file.value, '$.operation'), json_extract(t.fields, '$.kind'), 'other'
    ) AS operation,
    json_extract(file.value, '$.oldPath') AS old_path,
    t.status,
    strftime('%Y-%m-%d %H:%M:%f', t.at / 1000.0, 'unixepoch') AS at,
    nullif(t.child, '') AS subagent
FROM entity_details t, json_each((
    -- Each file in the call's diffs, and each of its locations that no diff names.
    WITH items (item) AS (
        SELECT value FROM json_each(t.fields, '$.content') WHERE type = 'object'
        UNION ALL
        SELECT json_extract(c.fields, '$.content') FROM event_details c
        WHERE c.key > t.last_key AND c.key <= CASE WHEN t.open THEN t.end_key ELSE 0 END
            AND c.kind = 'tool_call_content_chunk' AND c.child = t.child
            AND json_extract(c.fields, '$.toolCallId') = t.id
            AND json_type(c.fields, '$.content') = 'object'
    ), changes (file) AS (
        SELECT change.value FROM items, json_each(item, '$.changes') change
        WHERE json_extract(item, '$.type') = 'diff' AND change.type = 'object'
    )
    SELECT json_group_array(json(file)) FROM (
        SELECT file FROM changes
        UNION
        SELECT json_object('path', json_extract(value, '$.path'))
        FROM json_each(t.fields, '$.locations')
        WHERE CASE type WHEN 'object' THEN NOT EXISTS (
            SELECT 1 FROM changes WHERE json_extract(file, '$.path') = json_extract(value, '$.path')
        ) END
    )
)) file
WHERE t.type = 'tool_call' AND json_type(file.value, '$.path') = 'text';
