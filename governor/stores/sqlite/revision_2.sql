-- Workers of revision 1 insert rows by position, so no column may be added to a table of schema.sql.

CREATE TABLE revisions (number INTEGER PRIMARY KEY);

-- Runs

CREATE TABLE feedback (run INTEGER PRIMARY KEY, feedback TEXT NOT NULL);

-- The index of runs, which run_index.py in the folder of all stores explains.
CREATE TABLE run_entries (run INTEGER PRIMARY KEY, expires_at REAL NOT NULL, entry BLOB NOT NULL);
CREATE INDEX run_entries_by_expiry ON run_entries (expires_at);
CREATE TABLE run_terms (
    term TEXT NOT NULL,
    block INTEGER NOT NULL,
    bits BLOB NOT NULL,
    PRIMARY KEY (term, block)
) WITHOUT ROWID;
CREATE TABLE run_blocks (
    block INTEGER PRIMARY KEY,
    first_start REAL NOT NULL,
    last_start REAL NOT NULL,
    max_usd REAL NOT NULL
);
CREATE TABLE pending_runs (run INTEGER PRIMARY KEY, version INTEGER NOT NULL);
INSERT INTO pending_runs SELECT number, 0 FROM runs;

-- Triggers, so that the writes of a worker of revision 1 have these effects too.
CREATE TRIGGER run_written AFTER INSERT ON runs BEGIN
    REPLACE INTO pending_runs VALUES (new.number, random());
    UPDATE run_entries SET expires_at = new.expires_at WHERE run = new.number;
END;
CREATE TRIGGER run_deleted AFTER DELETE ON runs BEGIN
    DELETE FROM feedback WHERE run = old.number;
    DELETE FROM pending_runs WHERE run = old.number;
    UPDATE run_entries SET expires_at = 0 WHERE run = old.number;
END;

-- The ledger
