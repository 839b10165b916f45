-- It was written and never read. Each checkpoint's metadata has the state_version that counts.
ALTER TABLE threads DROP COLUMN state_version;

-- `tries` now counts how often approved work has started a child. 0.1 did not say, so assume that it has.
UPDATE effects SET tries = 1 WHERE starts_with(effect_id, 'child:');

-- How long a run has waited for child threads. Moving started_at instead made the thread feed take it for a new run.
ALTER TABLE runs ADD COLUMN waited interval;
