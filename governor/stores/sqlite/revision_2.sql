-- Workers of revision 1 insert rows by position, so no column may be added to a table of schema.sql.

CREATE TABLE revisions (number INTEGER PRIMARY KEY);

-- Runs

CREATE TABLE feedback (run INTEGER PRIMARY KEY, feedback TEXT NOT NULL);
CREATE TRIGGER delete_feedback AFTER DELETE ON runs BEGIN
    DELETE FROM feedback WHERE run = old.number;
END;

-- The ledger
