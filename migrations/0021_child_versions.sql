-- By graph, the state_version of a child's result that this run's replica was too old to read.
ALTER TABLE runs ADD COLUMN child_versions jsonb;
