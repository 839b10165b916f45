-- The fence and serial of the last commit whose usage and audit rows were added. A commit may be sent twice.
ALTER TABLE runs ADD COLUMN counted_up_to bigint[];
