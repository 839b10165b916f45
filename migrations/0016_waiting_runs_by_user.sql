-- So that a worker can find each user's oldest waiting run, however many a colleague has queued before it.
CREATE INDEX waiting_runs_by_user ON runs (tenant_id, user_id, start_at) WHERE status = 'pending';
