CREATE FUNCTION refuse_event_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'events are append-only';
END $$;

CREATE TRIGGER events_are_never_updated BEFORE UPDATE OR TRUNCATE ON events
FOR EACH STATEMENT EXECUTE FUNCTION refuse_event_change();

CREATE FUNCTION refuse_event_removal() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT 1 FROM sessions WHERE key IN (SELECT key >> 32 FROM removed)) THEN
        RAISE EXCEPTION 'events are append-only';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER events_go_only_with_their_session AFTER DELETE ON events
REFERENCING OLD TABLE AS removed FOR EACH STATEMENT EXECUTE FUNCTION refuse_event_removal();

CREATE TABLE search (entity bigint NOT NULL, terms tsvector NOT NULL);

CREATE INDEX search_by_entity ON search (entity);

CREATE INDEX search_by_terms ON search USING gin (terms) WITH (gin_pending_list_limit = 256);

CREATE FUNCTION acp_time(milliseconds bigint) RETURNS timestamp
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN timestamp 'epoch' + milliseconds * interval '1 millisecond';

-- PostgreSQL cannot look into JSON that holds a NUL, so this puts U+FFFD in its place.
CREATE FUNCTION acp_json(payload text) RETURNS json LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN replace(
    replace(replace(payload, E'\\\\', chr(1)), E'\\u0000', E'\\ufffd'), chr(1), E'\\\\'
)::json;

-- Updates are not schema-checked, so what should be a list may be anything.
CREATE FUNCTION acp_items(list json) RETURNS SETOF json LANGUAGE sql IMMUTABLE PARALLEL SAFE ROWS 2
BEGIN ATOMIC
    SELECT json_array_elements(CASE json_typeof(list) WHEN 'array' THEN list END);
END;

-- A row's key is its session's key shifted left by 32 bits, plus its sequence number. Joins state
-- that in both directions, so that a filter on either side can use an index.

CREATE VIEW acp_sessions AS
SELECT
    session_id, cwd, title, owner, backend, forked_from, turns, head AS events, busy,
    acp_time(created_at) AS created_at,
    acp_time(updated_at) AS updated_at,
    acp_time(archived_at) AS archived_at,
    acp_time(deleted_at) AS deleted_at,
    encode(chain, 'hex') AS chain
FROM sessions;

CREATE VIEW acp_turns AS
SELECT
    s.session_id, t.turn, t.message_id AS prompt_message_id, t.actor,
    acp_time(t.started_at) AS started_at,
    acp_time(t.ended_at) AS ended_at,
    t.ended_at - t.started_at AS duration_ms, t.stop_reason, t.error, t.first_seq, t.last_seq,
    s.forked_from IS NOT NULL AND t.started_at <= s.created_at AS inherited,
    encode(t.chain, 'hex') AS chain
FROM sessions s JOIN turns t ON t.session = s.key;

CREATE VIEW acp_usage AS
SELECT
    s.session_id, t.turn, s.cwd, t.actor,
    acp_time(t.started_at) AS started_at,
    t.input_tokens, t.output_tokens, t.context_used, t.context_size,
    -- Agents report a running total, which starts again if it falls or changes currency.
    CASE WHEN t.total_cost IS NOT NULL THEN trim_scale(round((t.total_cost - coalesce((
        SELECT CASE WHEN p.total_cost <= t.total_cost AND p.currency IS NOT DISTINCT FROM t.currency
            THEN p.total_cost END
        FROM turns p WHERE p.session = t.session AND p.turn < t.turn AND p.total_cost IS NOT NULL
        ORDER BY p.turn DESC LIMIT 1
    ), 0))::numeric, 9)) END AS cost,
    t.currency, t.total_cost
FROM sessions s JOIN turns t ON t.session = s.key
WHERE s.forked_from IS NULL OR t.started_at > s.created_at;

CREATE VIEW acp_permissions AS
SELECT
    s.session_id, p.turn, p.seq, p.title, p.tool_call_id,
    acp_time(p.asked_at) AS asked_at,
    p.outcome, p.option_id, p.decided_by,
    acp_time(p.decided_at) AS decided_at
FROM sessions s JOIN permissions p ON p.session = s.key;

CREATE VIEW acp_purges AS
SELECT session_id, events, encode(chain, 'hex') AS chain, actor, acp_time(purged_at) AS purged_at
FROM purges;

CREATE VIEW acp_events AS
SELECT
    s.session_id, e.key & 4294967295 AS seq, e.turn, e.kind, e.message_id,
    acp_time(e.at) AS at, e.actor, e.text,
    CASE
        WHEN e.body IS NULL THEN
            '{"sessionUpdate":"' || e.kind || '","messageId":' || to_json(e.message_id)::text
            || ',"content":{"type":"text","text":' || to_json(e.text)::text || '}}'
        WHEN e.ref IS NULL THEN e.body
        -- A difference: go back to the last whole update, then apply each one since.
        ELSE (
            WITH RECURSIVE back (key, base, body) AS (
                SELECT e.key, (s.key << 32) + e.ref, e.body
                UNION ALL
                SELECT b.key, (s.key << 32) + b.ref, b.body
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
FROM sessions s
JOIN events e ON s.key = e.key >> 32
    AND e.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295
WHERE e.body IS NOT NULL OR e.ref IS NULL
UNION ALL
SELECT
    s.session_id, e.key & 4294967295, f.turn, f.kind, f.message_id,
    acp_time(f.at + e.at), f.actor, e.text,
    '{"sessionUpdate":"' || f.kind || '","messageId":' || to_json(f.message_id)::text
    || ',"content":{"type":"text","text":' || to_json(e.text)::text || '}}'
FROM sessions s
CROSS JOIN LATERAL (
    SELECT key, at, ref, text FROM events
    WHERE key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295 AND body IS NULL
    OFFSET 0  -- keeps this a look-up for each session
) e
JOIN events f ON f.key = (s.key << 32) + e.ref AND s.key = f.key >> 32;

-- The next two serve the views after them.
CREATE VIEW entity_details AS
SELECT
    s.session_id, n.key, n.child, n.type, n.id, n.turn, n.at, n.updated_at, n.open, n.status,
    n.text, (s.key << 32) + n.last_seq AS last_key, (s.key << 32) + 4294967295 AS end_key,
    acp_json(n.body) AS fields
FROM sessions s
JOIN entities n ON s.key = n.session
    AND n.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295;

CREATE VIEW event_details AS
SELECT
    e.key, e.text, coalesce(f.message_id, e.message_id) AS message_id,
    CASE WHEN e.kind = '_host/child' AND e.ref IS NULL THEN acp_json(e.body) ->> 'sessionId'
        ELSE '' END AS child,
    CASE WHEN e.kind = '_host/child' AND e.ref IS NULL
        THEN acp_json(e.body) #>> '{update,sessionUpdate}'
        ELSE coalesce(f.kind, e.kind) END AS kind,
    CASE e.kind WHEN '_host/child' THEN acp_json(e.body) -> 'update'
        ELSE acp_json(e.body) END AS fields
FROM events e LEFT JOIN LATERAL (
    SELECT kind, message_id FROM events WHERE key = (e.key >> 32 << 32) + e.ref LIMIT 1
) f ON true
WHERE e.ref IS NULL OR e.body IS NULL;

CREATE VIEW acp_messages AS
SELECT
    m.session_id, m.turn, m.key & 4294967295 AS seq, m.id AS message_id,
    CASE m.type WHEN 'user_message' THEN 'user' WHEN 'agent_message' THEN 'agent'
        ELSE 'thought' END AS role,
    CASE WHEN m.open THEN m.text || coalesce((
        SELECT string_agg(
            coalesce(c.text, CASE c.fields #>> '{content,type}'
                WHEN 'text' THEN c.fields #>> '{content,text}' END),
            '' ORDER BY c.key
        )
        FROM event_details c
        WHERE c.key > m.last_key AND c.key <= m.end_key
            AND c.message_id = m.id AND c.kind = m.type || '_chunk' AND c.child = m.child
    ), '') ELSE m.text END AS text,
    acp_time(m.at) AS at,
    nullif(m.child, '') AS subagent
FROM entity_details m
WHERE m.type IN ('user_message', 'agent_message', 'agent_thought');

CREATE VIEW acp_tool_calls AS
SELECT
    session_id, turn, key & 4294967295 AS seq, id AS tool_call_id,
    fields ->> 'title' AS title,
    fields ->> 'name' AS name,
    coalesce(fields ->> 'kind', 'other') AS kind,
    status,
    fields #>> '{rawInput,command}' AS command,
    nullif((fields -> 'rawInput')::text, 'null') AS raw_input,
    nullif((fields -> 'rawOutput')::text, 'null') AS raw_output,
    acp_time(at) AS started_at,
    acp_time(updated_at) AS updated_at,
    updated_at - at AS duration_ms,
    nullif(child, '') AS subagent
FROM entity_details
WHERE type = 'tool_call';

CREATE VIEW acp_files AS
SELECT
    t.session_id, t.turn, t.id AS tool_call_id, file.path,
    coalesce(file.operation, t.fields ->> 'kind', 'other') AS operation,
    file.old_path, t.status,
    acp_time(t.at) AS at,
    nullif(t.child, '') AS subagent
FROM entity_details t, LATERAL (
    -- Each file in the call's diffs, and each of its locations that no diff names.
    WITH items (item) AS (
        SELECT acp_items(t.fields -> 'content')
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
