CREATE TABLE runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    task TEXT NOT NULL,
    span_id TEXT NOT NULL,
    started_at REAL NOT NULL,
    expires_at REAL NOT NULL,
    summary TEXT NOT NULL
);
CREATE INDEX runs_by_start ON runs (started_at, id);
CREATE INDEX runs_by_task ON runs (task, started_at, id);
CREATE INDEX runs_by_span ON runs (span_id);
CREATE INDEX runs_by_expiry ON runs (expires_at);

CREATE TABLE steps (
    run INTEGER NOT NULL,
    id TEXT NOT NULL,
    span_id TEXT NOT NULL,
    step TEXT NOT NULL,
    UNIQUE (run, id)
);
CREATE INDEX steps_by_span ON steps (span_id);

CREATE TABLE records (
    space TEXT NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (space, key)
);

-- Only the spaces that expire.
CREATE TABLE spaces (space TEXT PRIMARY KEY, expires_at REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX spaces_by_expiry ON spaces (expires_at);

-- A cap with no window has '' for it, and ends at 0.
CREATE TABLE caps (
    task TEXT NOT NULL,
    key TEXT NOT NULL,
    window TEXT NOT NULL,
    ends_at INTEGER NOT NULL,
    spends INTEGER NOT NULL,
    cap_limit INTEGER NOT NULL,
    spent INTEGER NOT NULL,
    held INTEGER NOT NULL,
    PRIMARY KEY (task, key, window, ends_at)
) WITHOUT ROWID;
CREATE INDEX caps_by_end ON caps (ends_at) WHERE ends_at > 0;

-- A hold that has ended has no claims, and stays only so that a repeated request is recognised.
CREATE TABLE holds (
    task TEXT NOT NULL,
    id TEXT NOT NULL,
    claims TEXT,
    expires_at REAL NOT NULL,
    PRIMARY KEY (task, id)
) WITHOUT ROWID;
CREATE INDEX open_holds ON holds (expires_at) WHERE claims IS NOT NULL;
CREATE INDEX ended_holds ON holds (expires_at) WHERE claims IS NULL;

CREATE TABLE turns (
    task TEXT NOT NULL,
    key TEXT NOT NULL,
    id TEXT NOT NULL,
    moment REAL NOT NULL,
    expires_at REAL NOT NULL,
    PRIMARY KEY (task, key, id)
) WITHOUT ROWID;
CREATE INDEX turns_by_moment ON turns (task, key, moment);
CREATE INDEX turns_by_expiry ON turns (expires_at);
