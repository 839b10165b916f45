-- Until when a state edit, a prune or a compaction may be at work. They have no run to show that the thread is in use.
ALTER TABLE threads ADD COLUMN fence_held_until timestamptz;
