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
