-- A host of 0.1.0 that is still running would write without the feed, and read without the tail.
-- Its error has the constraint's name.
ALTER TABLE events ADD CONSTRAINT "a newer acp-host has upgraded this database; restart the host"
CHECK (chunks IS NOT NULL) NOT VALID;

ALTER FUNCTION refuse_event_removal SET search_path FROM CURRENT;

CREATE TRIGGER tail_is_never_updated BEFORE UPDATE OR TRUNCATE ON tail
FOR EACH STATEMENT EXECUTE FUNCTION refuse_event_change();

CREATE FUNCTION refuse_tail_removal() RETURNS trigger LANGUAGE plpgsql
SET search_path FROM CURRENT AS $$
BEGIN
    IF EXISTS (
        SELECT FROM removed r
        WHERE (SELECT key - chunks < r.key FROM events WHERE key >= r.key ORDER BY key LIMIT 1)
            IS NOT TRUE AND (SELECT true FROM sessions WHERE key = r.key >> 32)
    ) THEN
        RAISE EXCEPTION 'events are append-only';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER tail_goes_only_once_packed AFTER DELETE ON tail
REFERENCING OLD TABLE AS removed FOR EACH STATEMENT EXECUTE FUNCTION refuse_tail_removal();

-- Its rows last for seconds.
ALTER TABLE tail SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

-- The sessions whose work has lost its host. SQL cannot see a host's lock, only its heartbeat.
CREATE VIEW abandoned AS
SELECT s.key FROM sessions s LEFT JOIN hosts h ON h.id = s.holder
WHERE busy AND s.holder IS NOT NULL
    AND (h.id IS NULL OR greatest(h.beat, s.updated_at) < extract(epoch FROM statement_timestamp()) * 1000 - 15000);

-- Adopted history has 0 for its times, which the views give as NULL.
CREATE OR REPLACE FUNCTION acp_time(milliseconds bigint) RETURNS timestamp
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN timestamp 'epoch' + nullif(milliseconds, 0) * interval '1 millisecond';

CREATE OR REPLACE VIEW acp_sessions AS
SELECT
    s.session_id, cwd, title, owner, backend, forked_from, turns, head AS events,
    busy AND s.key NOT IN (SELECT key FROM abandoned) AS busy,
    acp_time(created_at) AS created_at,
    acp_time(updated_at) AS updated_at,
    acp_time(archived_at) AS archived_at,
    acp_time(deleted_at) AS deleted_at,
    encode(chain, 'hex') AS chain,
    a.agent, a.agent_session_id, s.adopted,
    CASE WHEN s.key IN (SELECT key FROM abandoned) THEN 'interrupted' ELSE activity END AS state
FROM sessions s LEFT JOIN agent_sessions a ON a.session_id = s.session_id
    AND a.seq = (SELECT max(seq) FROM agent_sessions WHERE session_id = s.session_id);

CREATE OR REPLACE VIEW acp_turns AS
SELECT
    s.session_id, t.turn, t.message_id AS prompt_message_id, t.actor,
    acp_time(t.started_at) AS started_at,
    acp_time(t.ended_at) AS ended_at,
    nullif(t.ended_at, 0) - t.started_at AS duration_ms,
    CASE WHEN t.last_seq IS NULL AND s.key IN (SELECT key FROM abandoned)
        THEN 'error' ELSE t.stop_reason END AS stop_reason,
    CASE WHEN t.last_seq IS NULL AND s.key IN (SELECT key FROM abandoned)
        THEN 'The host stopped unexpectedly during this turn' ELSE t.error END AS error,
    t.first_seq, t.last_seq,
    t.first_seq <= s.inherited AS inherited,
    encode(t.chain, 'hex') AS chain,
    t.started_at = 0 AS adopted,
    t.interrupted OR (t.last_seq IS NULL AND s.key IN (SELECT key FROM abandoned)) AS interrupted,
    t.rewound IS NOT NULL AS rewound
FROM sessions s JOIN turns t ON t.session = s.key;

CREATE OR REPLACE VIEW acp_usage AS
SELECT
    s.session_id, t.turn, s.cwd, t.actor,
    acp_time(t.started_at) AS started_at,
    t.input_tokens, t.output_tokens, t.context_used, t.context_size,
    trim_scale(round(t.cost::numeric, 9)) AS cost, t.currency, t.total_cost,
    t.cached_tokens, t.cache_write_tokens, t.total_tokens, t.model, t.agent
FROM sessions s JOIN turns t ON t.session = s.key
WHERE t.first_seq > s.inherited;

CREATE OR REPLACE VIEW acp_permissions AS
SELECT
    s.session_id, p.turn, p.seq, p.title, p.tool_call_id,
    acp_time(p.asked_at) AS asked_at,
    coalesce(p.outcome, CASE WHEN s.key IN (SELECT key FROM abandoned) THEN 'cancelled' END) AS outcome,
    p.option_id, p.decided_by,
    acp_time(p.decided_at) AS decided_at,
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
                FROM back, LATERAL (SELECT * FROM events WHERE key = back.base LIMIT 1) b
                WHERE back.base < back.key
            ), forward (key, payload) AS (
                SELECT key, body FROM back WHERE base IS NULL
                UNION ALL
                SELECT back.key, (
                    SELECT string_agg(
                        substr(forward.payload, (piece ->> 0)::int + 1, (piece ->> 1)::int)
                        || (piece ->> 2),
                        '' ORDER BY place
                    )
                    FROM json_array_elements(back.body::json) WITH ORDINALITY AS p (piece, place)
                )
                FROM forward JOIN back ON back.base = forward.key
            )
            SELECT payload FROM forward WHERE forward.key = e.key
        )
    END AS payload
FROM events e;

-- Its three parts are the rows with one update, the packed rows, and the tail (see packing.py).
CREATE OR REPLACE VIEW acp_events AS
SELECT
    s.session_id, e.key & 4294967295 AS seq, e.turn, e.kind, e.message_id,
    acp_time(e.at) AS at, e.actor, e.text,
    CASE
        WHEN e.body IS NULL THEN
            '{"sessionUpdate":"' || e.kind || '","messageId":' || to_json(e.message_id)::text
            || ',"content":{"type":"text","text":' || to_json(e.text)::text || '}}'
        WHEN e.ref IS NULL THEN e.body
        ELSE (SELECT payload FROM event_bodies WHERE key = e.key)
    END AS payload,
    e.key & 4294967295 <= s.inherited AS inherited
FROM sessions s
JOIN events e ON s.key = e.key >> 32
    AND e.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
WHERE e.body IS NOT NULL OR e.ref IS NULL
UNION ALL
SELECT
    s.session_id, (e.key & 4294967295) - coalesce(e.chunks, 1) + c.place,
    f.turn, f.kind, f.message_id,
    acp_time(f.at + e.at + coalesce(
        (get_byte(e.times, 2 * c.place::int - 2) - 35) * 90
        + get_byte(e.times, 2 * c.place::int - 1) - 35, 0
    )),
    f.actor, c.text,
    '{"sessionUpdate":"' || f.kind || '","messageId":' || to_json(f.message_id)::text
    || ',"content":{"type":"text","text":' || to_json(c.text)::text || '}}',
    e.key & 4294967295 <= s.inherited
FROM sessions s
CROSS JOIN LATERAL (
    SELECT key, at, ref, text, chunks, convert_to(times, 'UTF8') AS times FROM events
    WHERE key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295 AND body IS NULL
    OFFSET 0  -- keeps this a look-up for each session
) e
JOIN events f ON f.key = (s.key << 32) + e.ref AND s.key = f.key >> 32
CROSS JOIN LATERAL json_array_elements_text(
    CASE WHEN e.chunks > 0 THEN e.text::json ELSE json_build_array(e.text) END
) WITH ORDINALITY AS c (text, place)
UNION ALL
SELECT
    s.session_id, (t.key & 4294967295) - t.chunks + c.place, f.turn, f.kind, f.message_id,
    acp_time(f.at + t.at), f.actor, c.text,
    '{"sessionUpdate":"' || f.kind || '","messageId":' || to_json(f.message_id)::text
    || ',"content":{"type":"text","text":' || to_json(c.text)::text || '}}',
    t.key & 4294967295 <= s.inherited
FROM tail t
JOIN sessions s ON s.key = t.key >> 32
JOIN events f ON f.key = (t.key >> 32 << 32) + t.ref
CROSS JOIN LATERAL json_array_elements_text(t.text::json) WITH ORDINALITY AS c (text, place);

-- `content`, `input` and `output` are the entity's own fields, or else those of its source.
CREATE OR REPLACE VIEW entity_details AS
SELECT
    session_id, key, child, type, id, turn, at, updated_at, open, status, text, last_key, end_key,
    fields,
    coalesce(fields -> 'content', source -> 'content') AS content,
    coalesce(fields -> 'rawInput', source -> 'rawInput') AS input,
    coalesce(fields -> 'rawOutput', source -> 'rawOutput') AS output,
    audit, inherited, rewound,
    coalesce((stored.audit ->> 'status'), CASE
        WHEN status IN ('pending', 'in_progress') AND key >> 32 IN (SELECT key FROM abandoned)
        THEN 'interrupted' ELSE status END) AS outcome,
    coalesce(nullif(child, ''), fields #>> '{_meta,claudeCode,parentToolUseId}') AS subagent
FROM (
    SELECT
        s.session_id, n.key, n.child, n.type, n.id, n.turn,
        nullif(n.at, 0) AS at, nullif(n.updated_at, 0) AS updated_at, n.open, n.status,
        n.text, (s.key << 32) + n.last_seq AS last_key, (s.key << 32) + 4294967295 AS end_key,
        parsed.*, n.key & 4294967295 <= s.inherited AS inherited,
        (SELECT rewound FROM turns WHERE session = s.key AND turn = n.turn) IS NOT NULL AS rewound
    FROM sessions s
    JOIN entities n ON s.key = n.session
        AND n.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
    CROSS JOIN LATERAL (
        SELECT acp_json(n.body) AS fields, acp_json(n.audit) AS audit,
            (SELECT acp_json(payload) FROM event_bodies WHERE key = (s.key << 32) + n.source) AS source
        OFFSET 0  -- or each would be parsed again wherever it is used
    ) parsed
) stored;

CREATE OR REPLACE VIEW acp_messages AS
SELECT
    m.session_id, m.turn, m.key & 4294967295 AS seq, m.id AS message_id,
    CASE m.type WHEN 'user_message' THEN 'user' WHEN 'agent_message' THEN 'agent'
        ELSE 'thought' END AS role,
    coalesce(m.text, m.content #>> '{0,text}') || CASE WHEN m.open THEN coalesce((
        SELECT string_agg(text, '' ORDER BY key) FROM (
            SELECT c.key, coalesce(
                (
                    SELECT string_agg(value, '') FROM events p, json_array_elements_text(p.text::json)
                    WHERE p.key = c.key AND p.chunks > 0
                ),
                c.text,
                CASE c.fields #>> '{content,type}' WHEN 'text' THEN c.fields #>> '{content,text}' END
            ) AS text
            FROM event_details c
            WHERE c.key > m.last_key AND c.key <= m.end_key
                AND c.message_id = m.id AND c.kind = m.type || '_chunk' AND c.child = m.child
            UNION ALL
            SELECT t.key, (SELECT string_agg(value, '') FROM json_array_elements_text(t.text::json))
            FROM tail t JOIN events f ON f.key = (t.key >> 32 << 32) + t.ref
            WHERE t.lane = (m.key >> 32) % 8 AND t.key > m.last_key AND t.key <= m.end_key
                AND f.message_id = m.id AND f.kind = m.type || '_chunk' AND m.child = ''
        ) later
    ), '') ELSE '' END AS text,
    acp_time(m.at) AS at,
    m.subagent, m.inherited, m.rewound
FROM entity_details m
WHERE m.type IN ('user_message', 'agent_message', 'agent_thought');

CREATE OR REPLACE VIEW acp_tool_calls AS
SELECT
    c.session_id, c.turn, c.key & 4294967295 AS seq, c.id AS tool_call_id,
    c.fields ->> 'title' AS title,
    c.fields ->> 'name' AS name,
    coalesce(c.fields ->> 'kind', 'other') AS kind,
    c.outcome AS status,
    c.input ->> 'command' AS command,
    nullif(c.input::text, 'null') AS raw_input,
    nullif(c.output::text, 'null') AS raw_output,
    acp_time(c.at) AS started_at,
    acp_time(coalesce((c.audit ->> 'ended_at')::bigint, c.updated_at)) AS updated_at,
    coalesce((c.audit ->> 'ended_at')::bigint, c.updated_at) - c.at AS duration_ms,
    c.subagent,
    t.text AS terminal_output,
    substring(acp_json(t.body) #>> '{exitStatus,exitCode}' FROM '^-?[0-9]{1,18}$')::bigint
        AS exit_code,
    CASE WHEN (c.audit ->> 'permission') = 'waiting' AND c.outcome = 'interrupted'
        THEN 'cancelled' ELSE (c.audit ->> 'permission') END AS permission,
    (c.audit ->> 'by') AS decided_by,
    acp_time((c.audit ->> 'at')::bigint) AS decided_at,
    (c.audit ->> 'mode') AS mode,
    c.inherited, c.rewound
FROM entity_details c
LEFT JOIN LATERAL (
    SELECT text, body FROM entities
    WHERE session = c.key >> 32 AND child = c.child AND type = 'terminal' AND id = coalesce((
        SELECT item ->> 'terminalId' FROM acp_items(c.content) item
        WHERE item ->> 'type' = 'terminal' LIMIT 1
    ), c.fields #>> '{_meta,terminal_info,terminal_id}')
    LIMIT 1
) t ON true
WHERE c.type = 'tool_call';

CREATE OR REPLACE VIEW acp_files AS
SELECT
    t.session_id, t.turn, t.id AS tool_call_id, file.path,
    coalesce(file.operation, t.fields ->> 'kind', 'other') AS operation,
    file.old_path, t.outcome AS status,
    acp_time(t.at) AS at,
    t.subagent, t.inherited, t.rewound
FROM entity_details t, LATERAL (
    -- Each file in the call's diffs, and each of its locations that no diff names.
    WITH items (item) AS (
        SELECT acp_items(t.content)
        UNION ALL
        SELECT c.fields -> 'content' FROM event_details c
        WHERE t.open AND c.key > t.last_key AND c.key <= t.end_key
            AND c.kind = 'tool_call_content_chunk' AND c.child = t.child
            AND c.fields ->> 'toolCallId' = t.id
    ), changes (path, operation, old_path) AS (
        SELECT change ->> 'path', change ->> 'operation', change ->> 'oldPath'
        FROM items, acp_items(item -> 'changes') change
        WHERE item ->> 'type' = 'diff' AND json_typeof(change -> 'path') = 'string'
    )
    SELECT * FROM changes
    UNION
    SELECT place ->> 'path', NULL, NULL FROM acp_items(t.fields -> 'locations') place
    WHERE json_typeof(place -> 'path') = 'string'
        AND place ->> 'path' NOT IN (SELECT path FROM changes)
) file
WHERE t.type = 'tool_call';
