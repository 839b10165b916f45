"""Lists the differences between two servers' answers, apart from ids and times."""

import json
import re

_ID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d+Z")  # a scheduled time has no fraction, and stays
_STATUS = "http status"
_ABSENT = object()


def differences(theirs, ours, path, ids=None):
    """Lines such as `script/step/body/status: "idle" -> "busy"`, with the reference server's value first.

    Ids may differ, but where one server repeats an id, the other has to repeat its own.
    """
    ids = {} if ids is None else ids
    if (
        isinstance(theirs, dict)
        and isinstance(ours, dict)
        and _STATUS in theirs
        and theirs[_STATUS] != ours.get(_STATUS)
    ):
        yield f"{path}: status {theirs[_STATUS]} -> {ours.get(_STATUS)}"  # so the rest differs too
    elif isinstance(theirs, dict) and isinstance(ours, dict):
        theirs, ours = _by_plain_key(theirs), _by_plain_key(ours)
        for key in theirs | ours:
            yield from differences(theirs.get(key, _ABSENT), ours.get(key, _ABSENT), f"{path}/{key}", ids)
    elif isinstance(theirs, list) and isinstance(ours, list):
        for index in range(max(len(theirs), len(ours))):
            pair = (side[index] if index < len(side) else _ABSENT for side in (theirs, ours))
            yield from differences(*pair, f"{path}/{index}", ids)
    elif _shown(theirs) != _shown(ours):
        yield f"{path}: {_shown(theirs)} -> {_shown(ours)}"
    elif isinstance(theirs, str):
        for their_id, our_id in zip(_ID.findall(theirs), _ID.findall(ours), strict=True):
            if (
                ids.setdefault(("theirs", their_id), our_id) != our_id
                or ids.setdefault(("ours", our_id), their_id) != their_id
            ):
                yield f"{path}: one id -> another id"


def _by_plain_key(mapping):
    plain = {}
    for key, value in mapping.items():
        name = _ID.sub("<id>", key)
        while name in plain:
            name += "'"
        plain[name] = value
    return plain


def _shown(value):
    return (
        "absent" if value is _ABSENT else _ID.sub("<id>", _TIME.sub("<time>", json.dumps(value).replace("+00:00", "Z")))
    )
