"""Users of the project in ./project, whose `auth` file believes what a token says."""

import hashlib
import json
from pathlib import Path

from tests.helpers import User, unique

AUTH_PROJECT = Path(__file__).parent / "project"
ANYTHING = {"*": True}


def bearer(user):
    return {"Authorization": f"Bearer {json.dumps(user).encode().hex()}"}


def digest(value):
    return hashlib.sha256(value.encode()).hexdigest()[:8]


class Member(User):
    """`rules` says what the handlers answer, by "resource.action" or "*". The rest are the user's fields."""

    def __init__(self, gateway, name=None, rules=None, **fields):
        super().__init__(gateway, name or unique("member"))
        self.rules, self.fields = rules or {}, fields
        self.http.headers.update(bearer({"identity": self.name, "rules": json.dumps(self.rules), **fields}))

    def but(self, rules=None, **fields):
        return Member(self.gateway, self.name, rules or self.rules, **self.fields | fields)
