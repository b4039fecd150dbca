-- Adopted history has 0 for its times, which the views give as NULL.
CREATE OR REPLACE FUNCTION acp_time(milliseconds bigint) RETURNS timestamp
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN timestamp 'epoch' + nullif(milliseconds, 0) * interval '1 millisecond';

CREATE OR REPLACE VIEW acp_sessions AS
SELECT
    s.session_id, cwd, title, owner, backend, forked_from, turns, head AS events, busy,
    acp_time(created_at) AS created_at,
    acp_time(updated_at) AS updated_at,
    acp_time(archived_at) AS archived_at,
    acp_time(deleted_at) AS deleted_at,
    encode(chain, 'hex') AS chain,
    a.agent, a.agent_session_id, s.adopted
FROM sessions s LEFT JOIN agent_sessions a ON a.session_id = s.session_id
    AND a.seq = (SELECT max(seq) FROM agent_sessions WHERE session_id = s.session_id);

CREATE OR REPLACE VIEW acp_turns AS
SELECT
    s.session_id, t.turn, t.message_id AS prompt_message_id, t.actor,
    acp_time(t.started_at) AS started_at,
    acp_time(t.ended_at) AS ended_at,
    nullif(t.ended_at, 0) - t.started_at AS duration_ms,
    t.stop_reason, t.error, t.first_seq, t.last_seq,
    s.forked_from IS NOT NULL AND t.started_at <= s.created_at AS inherited,
    encode(t.chain, 'hex') AS chain,
    t.started_at = 0 AS adopted
FROM sessions s JOIN turns t ON t.session = s.key;

CREATE OR REPLACE VIEW entity_details AS
SELECT
    s.session_id, n.key, n.child, n.type, n.id, n.turn,
    nullif(n.at, 0) AS at, nullif(n.updated_at, 0) AS updated_at, n.open, n.status,
    n.text, (s.key << 32) + n.last_seq AS last_key, (s.key << 32) + 4294967295 AS end_key,
    acp_json(n.body) AS fields
FROM sessions s
JOIN entities n ON s.key = n.session
    AND n.key BETWEEN s.key << 32 AND (s.key << 32) + 4294967295;

CREATE OR REPLACE VIEW acp_tool_calls AS
SELECT
    c.session_id, c.turn, c.key & 4294967295 AS seq, c.id AS tool_call_id,
    c.fields ->> 'title' AS title,
    c.fields ->> 'name' AS name,
    coalesce(c.fields ->> 'kind', 'other') AS kind,
    c.status,
    c.fields #>> '{rawInput,command}' AS command,
    nullif((c.fields -> 'rawInput')::text, 'null') AS raw_input,
    nullif((c.fields -> 'rawOutput')::text, 'null') AS raw_output,
    acp_time(c.at) AS started_at,
    acp_time(c.updated_at) AS updated_at,
    c.updated_at - c.at AS duration_ms,
    nullif(c.child, '') AS subagent,
    t.text AS terminal_output,
    substring(acp_json(t.body) #>> '{exitStatus,exitCode}' FROM '^-?[0-9]{1,18}$')::bigint
        AS exit_code
FROM entity_details c
LEFT JOIN LATERAL (
    SELECT text, body FROM entities
    WHERE session = c.key >> 32 AND child = c.child AND type = 'terminal' AND id = coalesce((
        SELECT item ->> 'terminalId' FROM acp_items(c.fields -> 'content') item
        WHERE item ->> 'type' = 'terminal' LIMIT 1
    ), c.fields #>> '{_meta,terminal_info,terminal_id}')
    LIMIT 1
) t ON true
WHERE c.type = 'tool_call';
