-- When to delete the thread's unused pieces, if that could not be done at once.
ALTER TABLE threads ADD COLUMN collect_at timestamptz;
CREATE INDEX threads_to_collect ON threads (collect_at) WHERE collect_at IS NOT NULL;
