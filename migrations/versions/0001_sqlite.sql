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
