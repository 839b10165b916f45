-- Every vote stays on its approval's record, and a tool call that one person has refused stays refused.
ALTER TABLE approvals
    ADD COLUMN votes bytea,
    ADD COLUMN voters text[] NOT NULL DEFAULT '{}',
    ADD COLUMN refused_calls integer[] NOT NULL DEFAULT '{}';
