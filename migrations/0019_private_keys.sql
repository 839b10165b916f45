-- The keys of the state that the graph's output_schema leaves out of a run's result.
ALTER TABLE runs ADD COLUMN private_keys jsonb;
