"""A full process takes a tenth more runs from those who have few, since the runs that fill it may last an hour."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from threadgate.auth.caller import Caller


@dataclass(frozen=True, slots=True)
class SpareRoom:
    """Whether a process has any, and who has too many runs there to get it."""

    exists: bool
    closed_to_tenants: list[str] = field(default_factory=list)
    # By tenant.
    closed_to_users: dict[str, list[str]] = field(default_factory=dict)

    def is_open_to(self, caller: Caller) -> bool:
        return (
            self.exists
            and caller.tenant_id not in self.closed_to_tenants
            and caller.user_id not in self.closed_to_users.get(caller.tenant_id, ())
        )


def spare_room(max_runs: int, callers: Collection[Caller]) -> SpareRoom:
    """`callers` has an entry for each run in the process. The second half of the room is for tenants with few."""
    spare, used = max_runs // 10, len(callers) - max_runs
    if used >= spare:
        return SpareRoom(exists=False)
    room, few = SpareRoom(exists=True), spare / 10
    tenants = Counter[str]()
    for (tenant_id, user_id), runs in Counter((one.tenant_id, one.user_id) for one in callers).items():
        tenants[tenant_id] += runs
        if runs >= few:
            room.closed_to_users.setdefault(tenant_id, []).append(user_id)
    if used >= spare / 2:
        room.closed_to_tenants.extend(tenant_id for tenant_id, runs in tenants.items() if runs >= few)
    return room
