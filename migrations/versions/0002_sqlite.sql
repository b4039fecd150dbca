-- A host of 0.1.0 that is still running would write without the feed, and read without the tail.
CREATE TRIGGER events_need_format_0002 BEFORE INSERT ON events WHEN NEW.chunks IS NULL
BEGIN
    SELECT RAISE(ABORT, 'a newer acp-host has upgraded this database; restart the editor or host');
END;

CREATE TRIGGER tail_is_never_updated BEFORE UPDATE ON tail
BEGIN
    SELECT RAISE(ABORT, 'events are append-only');
END;

CREATE TRIGGER tail_goes_only_once_packed BEFORE DELETE ON tail
WHEN (SELECT key - chunks < OLD.key FROM events WHERE key >= OLD.key ORDER BY key LIMIT 1) IS NOT 1
    AND EXISTS (SELECT 1 FROM sessions WHERE key = OLD.key >> 32)
BEGIN
    SELECT RAISE(ABORT, 'events are append-only');
END;

-- The sessions whose work has lost its host. SQL cannot see a host's lock, only its heartbeat.
CREATE VIEW abandoned AS
SELECT s.key FROM sessions s LEFT JOIN hosts h ON h.id = s.holder
WHERE busy AND s.holder IS NOT NULL
    AND (h.id IS NULL OR max(h.beat, s.updated_at) < strftime('%s', 'now') * 1000 - 15000);

-- Adopted history has 0 for its times, which the views give as NULL.
DROP VIEW acp_sessions;

CREATE VIEW acp_sessions AS
SELECT
    s.session_id, cwd, title, owner, backend, forked_from, turns, head AS events,
    busy AND s.key NOT IN (SELECT key FROM abandoned) AS busy,
    strftime('%Y-%m-%d %H:%M:%f', created_at / 1000.0, 'unixepoch') AS created_at,
    strftime('%Y-%m-%d %H:%M:%f', updated_at / 1000.0, 'unixepoch') AS updated_at,
    strftime('%Y-%m-%d %H:%M:%f', archived_at / 1000.0, 'unixepoch') AS archived_at,
    strftime('%Y-%m-%d %H:%M:%f', deleted_at / 1000.0, 'unixepoch') AS deleted_at,
    lower(hex(chain)) AS chain,
    a.agent, a.agent_session_id, s.adopted,
    CASE WHEN s.key IN (SELECT key FROM abandoned) THEN 'interrupted' ELSE activity END AS state
FROM sessions s LEFT JOIN agent_sessions a ON a.session_id = s.session_id
    AND a.seq = (SELECT max(seq) FROM agent_sessions WHERE session_id = s.session_id);

DROP VIEW acp_turns;

CREATE VIEW acp_turns AS
SELECT
    s.session_id, t.turn, t.message_id AS prompt_message_id, t.actor,
    strftime('%Y-%m-%d %H:%M:%f', nullif(t.started_at, 0) / 1000.0, 'unixepoch') AS started_at,
    strftime('%Y-%m-%d %H:%M:%f', nullif(t.ended_at, 0) / 1000.0, 'unixepoch') AS ended_at,
    nullif(t.ended_at, 0) - t.started_at AS duration_ms,
    CASE WHEN t.last_seq IS NULL AND s.key IN (SELECT key FROM abandoned)
        THEN 'error' ELSE t.stop_reason END AS stop_reason,
    CASE WHEN t.last_seq IS NULL AND s.key IN (SELECT key FROM abandoned)
        THEN 'The host stopped unexpectedly during this turn' ELSE t.error END AS error,
    t.first_seq, t.last_seq,
    t.first_seq <= s.inherited AS inherited,
    nullif(lower(hex(t.chain)), '') AS chain,
    t.started_at = 0 AS adopted,
    t.interrupted OR (t.last_seq IS NULL AND s.key IN (SELECT key FROM abandoned)) AS interrupted,
    t.rewound IS NOT NULL AS rewound
FROM sessions s JOIN turns t ON t.session = s.key;

DROP VIEW acp_usage;

CREATE VIEW acp_usage AS
SELECT
    s.session_id, t.turn, s.cwd, t.actor,
    strftime('%Y-%m-%d %H:%M:%f', nullif(t.started_at, 0) / 1000.0, 'unixepoch') AS started_at,
    t.input_tokens, t.output_tokens, t.context_used, t.context_size,
    t.cost, t.currency, t.total_cost,
    t.cached_tokens, t.cache_write_tokens, t.total_tokens, t.model, t.agent
FROM sessions s JOIN turns t ON t.session = s.key
WHERE t.first_seq > s.inherited;

DROP VIEW acp_permissions;

CREATE VIEW acp_permissions AS
SELECT
    s.session_id, p.turn, p.seq, p.title, p.tool_call_id,
    strftime('%Y-%m-%d %H:%M:%f', p.asked_at / 1000.0, 'unixepoch') AS asked_at,
    coalesce(p.outcome, CASE WHEN s.key IN (SELECT key FROM abandoned) THEN 'cancelled' END) AS outcome,
    p.option_id, p.decided_by,
    strftime('%Y-%m-%d %H:%M:%f', p.decided_at / 1000.0, 'unixepoch') AS decided_at,
    p.seq <= s.inherited AS inherited
FROM sessions s JOIN permissions p ON p.session = s.key;

-- The JSON of each update that is no plain chunk of text.
CREATE VIEW event_bodies AS
SELECT
    e.key,
    CASE
        WHEN e.ref IS NULL THEN e.body
        -- A difference: go back to the last whole update, then apply each one since.
        ELSE (
            WITH RECURSIVE back (key, base, body) AS (
                SELECT e.key, (e.key >> 32 << 32) + e.ref, e.body
                UNION ALL
                SELECT b.key, (b.key >> 32 << 32) + b.ref, b.body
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
FROM events e;

DROP VIEW acp_events;

-- Its three parts are the rows with one update, the packed rows, and the tail (see packing.py).
CREATE VIEW acp_events AS
SELECT
    s.session_id, e.key & 4294967295 AS seq, e.turn, e.kind, e.message_id,
    strftime('%Y-%m-%d %H:%M:%f', nullif(e.at, 0) / 1000.0, 'unixepoch') AS at, e.actor, e.text,
    CASE
        WHEN e.body IS NULL THEN
            '{"sessionUpdate":"' || e.kind || '","messageId":' || json_quote(e.message_id)
            || ',"content":{"type":"text","text":' || json_quote(e.text) || '}}'
        ELSE (SELECT payload FROM event_bodies WHERE key = e.key)
    END AS payload,
    e.key & 4294967295 <= s.inherited AS inherited
FROM sessions s
JOIN events e ON s.key = e.key >> 32 AND e.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
WHERE e.body IS NOT NULL OR e.ref IS NULL
UNION ALL
SELECT
    s.session_id, (e.key & 4294967295) - coalesce(e.chunks, 1) + 1 + c.key,
    f.turn, f.kind, f.message_id,
    strftime('%Y-%m-%d %H:%M:%f', nullif(f.at + e.at + coalesce(
        (unicode(substr(e.times, 2 * c.key + 1, 1)) - 35) * 90
        + unicode(substr(e.times, 2 * c.key + 2, 1)) - 35, 0
    ), 0) / 1000.0, 'unixepoch'),
    f.actor, c.value,
    '{"sessionUpdate":"' || f.kind || '","messageId":' || json_quote(f.message_id)
    || ',"content":{"type":"text","text":' || json_quote(c.value) || '}}',
    e.key & 4294967295 <= s.inherited
FROM sessions s
JOIN events e ON e.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
JOIN events f ON f.key = (s.key << 32) + e.ref AND s.key = f.key >> 32
CROSS JOIN json_each(CASE WHEN e.chunks THEN e.text ELSE json_array(e.text) END) c
WHERE e.body IS NULL
UNION ALL
SELECT
    s.session_id, (t.key & 4294967295) - t.chunks + 1 + c.key, f.turn, f.kind, f.message_id,
    strftime('%Y-%m-%d %H:%M:%f', nullif(f.at + t.at, 0) / 1000.0, 'unixepoch'), f.actor, c.value,
    '{"sessionUpdate":"' || f.kind || '","messageId":' || json_quote(f.message_id)
    || ',"content":{"type":"text","text":' || json_quote(c.value) || '}}',
    t.key & 4294967295 <= s.inherited
FROM tail t -- first, because it is short and has no index by session
CROSS JOIN sessions s ON s.key = t.key >> 32
CROSS JOIN events f ON f.key = (s.key << 32) + t.ref
CROSS JOIN json_each(t.text) c;

DROP VIEW entity_details;

-- Each `with_` column is the JSON that has that field: the entity's own, or else its source's.
CREATE VIEW entity_details AS
SELECT
    *,
    CASE WHEN json_type(fields, '$.content') IS NULL THEN source ELSE fields END AS with_content,
    CASE WHEN json_type(fields, '$.rawInput') IS NULL THEN source ELSE fields END AS with_input,
    CASE WHEN json_type(fields, '$.rawOutput') IS NULL THEN source ELSE fields END AS with_output,
    coalesce(json_extract(stored.audit, '$.status'), CASE
        WHEN status IN ('pending', 'in_progress') AND key >> 32 IN (SELECT key FROM abandoned)
        THEN 'interrupted' ELSE status END) AS outcome,
    coalesce(nullif(child, ''), json_extract(fields, '$._meta.claudeCode.parentToolUseId')) AS subagent
FROM (
    SELECT
        s.session_id, n.key, n.child, n.type, n.id, n.turn,
        nullif(n.at, 0) AS at, nullif(n.updated_at, 0) AS updated_at, n.open, n.status,
        n.text, (s.key << 32) + n.last_seq AS last_key, (s.key << 32) + 4294967295 AS end_key,
        replace(replace(replace(n.body, '\\', char(1)), '\u0000', '\ufffd'), char(1), '\\') AS fields,
        (
            SELECT replace(replace(replace(payload, '\\', char(1)), '\u0000', '\ufffd'), char(1), '\\')
            FROM event_bodies WHERE key = (s.key << 32) + n.source
        ) AS source,
        n.audit, n.key & 4294967295 <= s.inherited AS inherited,
        (SELECT rewound FROM turns WHERE session = s.key AND turn = n.turn) IS NOT NULL AS rewound
    FROM sessions s
    JOIN entities n
        ON s.key = n.session AND n.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
) stored;

DROP VIEW acp_messages;

CREATE VIEW acp_messages AS
SELECT
    m.session_id, m.turn, m.key & 4294967295 AS seq, m.id AS message_id,
    CASE m.type WHEN 'user_message' THEN 'user' WHEN 'agent_message' THEN 'agent'
        ELSE 'thought' END AS role,
    coalesce(m.text, json_extract(m.source, '$.content[0].text'))
    || CASE WHEN m.open THEN coalesce((
        SELECT group_concat(text, '') FROM (
            SELECT c.key, coalesce(
                (
                    SELECT group_concat(value, '') FROM events p, json_each(p.text)
                    WHERE p.key = c.key AND p.chunks
                ),
                c.text,
                CASE json_extract(c.fields, '$.content.type')
                    WHEN 'text' THEN json_extract(c.fields, '$.content.text') END
            ) AS text
            FROM event_details c
            WHERE c.key > m.last_key AND c.key <= m.end_key
                AND c.message_id = m.id AND c.kind = m.type || '_chunk' AND c.child = m.child
            UNION ALL
            SELECT t.key, (SELECT group_concat(value, '') FROM json_each(t.text))
            FROM tail t CROSS JOIN events f ON f.key = (t.key >> 32 << 32) + t.ref
            WHERE t.lane = (m.key >> 32) % 8 AND t.key > m.last_key AND t.key <= m.end_key
                AND f.message_id = m.id AND f.kind = m.type || '_chunk' AND m.child = ''
            ORDER BY 1
        )
    ), '') ELSE '' END AS text,
    strftime('%Y-%m-%d %H:%M:%f', m.at / 1000.0, 'unixepoch') AS at,
    m.subagent, m.inherited, m.rewound
FROM entity_details m
WHERE m.type IN ('user_message', 'agent_message', 'agent_thought');

DROP VIEW acp_tool_calls;

CREATE VIEW acp_tool_calls AS
SELECT
    c.session_id, c.turn, c.key & 4294967295 AS seq, c.id AS tool_call_id,
    json_extract(c.fields, '$.title') AS title,
    json_extract(c.fields, '$.name') AS name,
    coalesce(json_extract(c.fields, '$.kind'), 'other') AS kind,
    c.outcome AS status,
    json_extract(c.with_input, '$.rawInput.command') AS command,
    nullif(substr(input, 2, length(input) - 7), 'null') AS raw_input,
    nullif(substr(output, 2, length(output) - 7), 'null') AS raw_output,
    strftime('%Y-%m-%d %H:%M:%f', c.at / 1000.0, 'unixepoch') AS started_at,
    strftime('%Y-%m-%d %H:%M:%f', coalesce(json_extract(c.audit, '$.ended_at'), c.updated_at) / 1000.0, 'unixepoch') AS updated_at,
    coalesce(json_extract(c.audit, '$.ended_at'), c.updated_at) - c.at AS duration_ms,
    c.subagent,
    t.text AS terminal_output,
    json_extract(t.body, '$.exitStatus.exitCode') AS exit_code,
    CASE WHEN json_extract(c.audit, '$.permission') = 'waiting' AND c.outcome = 'interrupted'
        THEN 'cancelled' ELSE json_extract(c.audit, '$.permission') END AS permission,
    json_extract(c.audit, '$.by') AS decided_by,
    strftime('%Y-%m-%d %H:%M:%f', json_extract(c.audit, '$.at') / 1000.0, 'unixepoch') AS decided_at,
    json_extract(c.audit, '$.mode') AS mode,
    c.inherited, c.rewound
FROM (
    -- With two paths, json_extract keeps a value as JSON: [value,null].
    SELECT
        *,
        json_extract(with_input, '$.rawInput', '$[0]') AS input,
        json_extract(with_output, '$.rawOutput', '$[0]') AS output
    FROM entity_details WHERE type = 'tool_call'
) c
LEFT JOIN entities t
    ON t.session = c.key >> 32 AND t.child = c.child AND t.type = 'terminal' AND t.id = coalesce((
        SELECT json_extract(value, '$.terminalId') FROM json_each(c.with_content, '$.content')
        WHERE CASE type WHEN 'object' THEN json_extract(value, '$.type') = 'terminal' END
    ), json_extract(c.fields, '$._meta.terminal_info.terminal_id'));

DROP VIEW acp_files;

CREATE VIEW acp_files AS
SELECT
    t.session_id, t.turn, t.id AS tool_call_id,
    json_extract(file.value, '$.path') AS path,
    coalesce(
        json_extract(file.value, '$.operation'), json_extract(t.fields, '$.kind'), 'other'
    ) AS operation,
    json_extract(file.value, '$.oldPath') AS old_path,
    t.outcome AS status,
    strftime('%Y-%m-%d %H:%M:%f', t.at / 1000.0, 'unixepoch') AS at,
    t.subagent, t.inherited, t.rewound
FROM entity_details t, json_each((
    -- Each file in the call's diffs, and each of its locations that no diff names.
    WITH items (item) AS (
        SELECT value FROM json_each(t.with_content, '$.content') WHERE type = 'object'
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
