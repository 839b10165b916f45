-- It was written and never read. Each checkpoint's metadata has the state_version that counts.
ALTER TABLE threads DROP COLUMN state_version;
