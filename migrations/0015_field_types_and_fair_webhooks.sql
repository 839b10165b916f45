-- The declared types of a graph's state fields, in the deploy that a stamp stands for.
CREATE TABLE field_types (stamp text PRIMARY KEY, types jsonb NOT NULL);

-- Each tenant's deliveries are found apart, so that nobody waits behind another's backlog.
DROP INDEX due_deliveries;
CREATE INDEX due_deliveries ON webhook_deliveries (tenant_id, due_at);
