CREATE TABLE pieces (
    thread_id text COLLATE "C" NOT NULL REFERENCES threads ON DELETE CASCADE,
    digest    uuid NOT NULL,
    data      bytea NOT NULL,
    parts     uuid[],
    PRIMARY KEY (thread_id, digest)
) WITH (toast_tuple_target = 8160);

ALTER TABLE run_events ADD COLUMN reference bytea, ADD COLUMN reference_at integer;

DROP TABLE compactions, compaction_walk;
