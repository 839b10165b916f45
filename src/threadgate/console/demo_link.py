"""The link that `threadgate dev` prints. Its tokens are in the fragment, which a browser sends to no server."""

from threadgate.auth.caller import THREAD_PERMISSIONS, Permission
from threadgate.auth.signing import sign
from threadgate.project.policy import Policy
from threadgate.settings import IssuerSettings


def demo_link(url: str, issuer: IssuerSettings, policy: Policy, lifetime: float = 12 * 3600) -> str:
    reviewing = {role for rules in policy.graphs.values() for role in rules.reviewers} or {"finance"}
    users = [
        ("alice", "demo", THREAD_PERMISSIONS, set()),
        ("bob", "demo", THREAD_PERMISSIONS, set()),
        ("fiona", "demo", {Permission.READ, Permission.APPROVE}, reviewing),
        ("admin", "demo", {Permission.ADMIN}, set()),
        ("oscar", "other", THREAD_PERMISSIONS, set()),
    ]
    tokens = [
        sign(issuer, user=user, tenant=tenant, scopes=scopes, roles=roles, lifetime=lifetime)
        for user, tenant, scopes, roles in users
    ]
    return f"{url}/console#tokens={','.join(tokens)}"
