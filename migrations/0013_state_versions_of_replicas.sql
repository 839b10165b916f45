-- While replicas of two deploys share the queue, each takes only the runs that its graphs are new enough for.
ALTER TABLE workers ADD COLUMN state_versions jsonb NOT NULL DEFAULT '{}';
ALTER TABLE runs ADD COLUMN state_version integer NOT NULL DEFAULT 1;
