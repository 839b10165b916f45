"""Every table that holds a thread's rows, and how it is copied, sized, exported, archived and erased.

To add one, write a migration that gives it `thread_id text NOT NULL REFERENCES threads ON DELETE CASCADE`, which
erases its rows with their thread. Give it no other foreign key: copies and archives would not follow one. Put the same
table in db/schema.sql, and declare it at the end of this list. db/table_rules.py explains the fields.
"""

from threadgate.db.table_rules import Copy, ThreadTable, UserErasure

_OF_CHILD = "starts_with(effect_id, 'child:')"
# Copying and restoring insert in this order, so a table comes after those that it refers to.
THREAD_TABLES = (
    ThreadTable(
        name="threads",
        copy=None,  # `copy_thread` makes this row itself
        size=("metadata", "state_values"),
        export="thread",
        archive=True,
        user_erasure=None,
    ),
    # LangGraph's three tables have no foreign key. A trigger on `threads` erases their rows.
    ThreadTable(
        name="checkpoints",
        copy=Copy("checkpoint_ns checkpoint_id parent_checkpoint_id type checkpoint metadata"),
        size=("checkpoint", "metadata"),
        export="state",
        archive=True,
        user_erasure=None,
    ),
    ThreadTable(
        name="checkpoint_blobs",
        copy=Copy("checkpoint_ns channel version type blob"),
        size=("blob",),
        export=None,  # part of each state
        archive=True,
        user_erasure=None,
    ),
    ThreadTable(
        name="checkpoint_writes",
        copy=Copy("checkpoint_ns checkpoint_id task_id task_path idx channel type blob"),
        size=("blob",),
        export=None,  # part of each state
        archive=True,
        user_erasure=None,
    ),
    ThreadTable(
        name="pieces",
        copy=Copy("digest data parts"),
        size=("data", "parts"),
        export=None,  # part of each state
        archive=True,
        user_erasure=None,
    ),
    ThreadTable(
        name="runs",
        copy=None,
        size=("kwargs", "metadata"),
        export="run",
        archive=True,
        user_erasure=UserErasure(idle="status NOT IN ('pending', 'running')"),
    ),
    ThreadTable(
        name="run_events", copy=None, size=None, export=None, archive=True, user_erasure=None, belongs_to_run=True
    ),
    ThreadTable(
        name="effects",
        # The copy has no children, so it must not take their results for its own. Nor may it start one again that
        # approved work has started, which `tries` counts.
        copy=Copy(
            "effect_id tries",
            changed={
                "inherited": "true",
                "in_doubt": f"in_doubt OR {_OF_CHILD}",
                "type": f"CASE WHEN NOT {_OF_CHILD} THEN type END",
                "result": f"CASE WHEN NOT {_OF_CHILD} THEN result END",
            },
            where=f"NOT {_OF_CHILD} OR tries > 0",
        ),
        size=None,
        export=None,
        archive=True,
        user_erasure=None,
    ),
    ThreadTable(
        name="approvals",
        # Open approvals are asked anew, with no vote. Closed ones are kept out of sight, to say which interrupts have
        # been answered.
        copy=Copy(
            "graph_id assistant_id kind node checkpoint_id interrupt_id value response_schema source"
            " approvals_required status open expires_at webhook refused_calls",
            changed={"tenant_id": "tenant", "owner_id": "person", "requested_by": "person", "inherited": "NOT open"},
            order_by="created_at",
        ),
        size=None,
        export="approval",
        archive=True,
        user_erasure=UserErasure(
            named_in=("decided_by",),
            listed_in=("approved_by", "voters"),
            clear=("comment", "decision_value", "votes"),
            # `withdraw_votes` has left only other people there, who gave this answer themselves.
            keep_while=(("decision_value", "open AND status <> 'rejected' AND approved_by <> '{}'"),),
        ),
    ),
    ThreadTable(
        name="pauses",
        # The requester's copies compete with the original for its ticket. Anyone else's gets neither that nor the
        # requester's config. The continuation of a child thread, or of a state edit, stays with the original.
        copy=Copy(
            "graph_id assistant_id checkpoint_id sealed",
            changed={
                "tenant_id": "tenant",
                "user_id": "person",
                "request": "CASE WHEN user_id = person THEN request ELSE blank_request END",
                "ticket_id": "CASE WHEN user_id = person AND source.parent_id IS NULL THEN ticket_id END",
            },
            where="edit IS NULL",
        ),
        size=None,
        export=None,
        archive=True,
        user_erasure=UserErasure(when="on_withdrawal"),
    ),
    # A ticket lets approved work go on once. A copied or restored ticket would let it go on twice.
    ThreadTable(name="tickets", copy=None, size=None, export=None, archive=False, user_erasure=None),
    ThreadTable(
        name="grants", copy=None, size=None, export=None, archive=True, user_erasure=UserErasure(when="always")
    ),
    # A user's export has their crons, with or without a thread.
    ThreadTable(name="crons", copy=None, size=None, export=None, archive=True, user_erasure=UserErasure(when="always")),
    # The next two hold notes about work under way, which would mislead once restored.
    ThreadTable(
        name="idempotency_keys",
        copy=None,
        size=None,
        export=None,
        archive=False,
        user_erasure=UserErasure(when="always"),
    ),
    # It has no foreign key, because a stateless run's delivery outlives its thread. A trigger erases the others.
    ThreadTable(
        name="webhook_deliveries",
        copy=None,
        size=None,
        export=None,
        archive=False,
        user_erasure=UserErasure(when="always"),
    ),
)
