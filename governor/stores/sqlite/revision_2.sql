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

-- What an open hold needs besides its claims, as JSON: their limits and thresholds, and its rows in `spend`.
CREATE TABLE hold_details (
    task TEXT NOT NULL,
    id TEXT NOT NULL,
    details BLOB NOT NULL,
    PRIMARY KEY (task, id)
) WITHOUT ROWID;
CREATE TRIGGER delete_hold_details AFTER UPDATE OF claims ON holds BEGIN
    DELETE FROM hold_details WHERE task = old.task AND id = old.id;
END;

-- The thresholds that each cap has reached, in millionths.
CREATE TABLE thresholds (
    task TEXT NOT NULL,
    key TEXT NOT NULL,
    window TEXT NOT NULL,
    ends_at INTEGER NOT NULL,
    share INTEGER NOT NULL,
    PRIMARY KEY (task, key, window, ends_at, share)
) WITHOUT ROWID;
CREATE TRIGGER delete_thresholds AFTER DELETE ON caps BEGIN
    DELETE FROM thresholds WHERE (task, key, window, ends_at) = (old.task, old.key, old.window, old.ends_at);
END;

CREATE TABLE overrides (
    task TEXT NOT NULL,
    key TEXT NOT NULL,
    window TEXT NOT NULL,
    cap_limit INTEGER NOT NULL,
    PRIMARY KEY (task, key, window)
) WITHOUT ROWID;

-- Operators' overrides and adjustments, as JSON.
CREATE TABLE audit (record BLOB PRIMARY KEY) WITHOUT ROWID;

-- A day is counted from the epoch.
CREATE TABLE spend (
    series TEXT NOT NULL,
    day INTEGER NOT NULL,
    task TEXT NOT NULL,
    row TEXT NOT NULL,
    usd INTEGER NOT NULL,
    estimated_usd INTEGER NOT NULL,
    adjusted_usd INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    credits INTEGER NOT NULL,
    calls INTEGER NOT NULL,
    PRIMARY KEY (series, day, task, row)
) WITHOUT ROWID;

-- How many rows each series has in `spend`.
CREATE TABLE spend_sizes (
    series TEXT NOT NULL,
    day INTEGER NOT NULL,
    task TEXT NOT NULL,
    size INTEGER NOT NULL,
    PRIMARY KEY (series, day, task)
) WITHOUT ROWID;

-- The last batch of spending that each process has added.
CREATE TABLE spend_writers (
    task TEXT NOT NULL,
    id TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    expires_at REAL NOT NULL,
    PRIMARY KEY (task, id)
) WITHOUT ROWID;
CREATE INDEX spend_writers_by_expiry ON spend_writers (expires_at);
