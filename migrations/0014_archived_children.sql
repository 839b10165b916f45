-- So that an archived child thread can be erased by its own id. NULL until an older object has been read.
ALTER TABLE archives ADD COLUMN children text[];
CREATE INDEX archives_by_child ON archives USING gin (children);
CREATE INDEX archives_to_read ON archives (tenant_id, user_id) WHERE children IS NULL;
