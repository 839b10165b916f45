"""What becomes of config that is sent with a resume, when the work goes on with the config that it was asked with."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from threadgate.logs import log
from threadgate.project.invocation import GraphRequest, client_keys
from threadgate.worker.spec import RunSpec


def with_new_credentials(
    pinned: GraphRequest, spec: RunSpec, own_values: Mapping[str, Any], credentials: Collection[str]
) -> GraphRequest:
    """Returns the pinned request with the credentials that its requester has renewed. No other value changes."""
    values, headers, fields = (
        {key: value for key, value in source.items() if key in credentials}
        for source in (own_values, spec.caller.headers, spec.caller.fields)
    )
    pinned = pinned.with_own(values, headers, spec.caller)
    return dataclasses.replace(pinned, actor=pinned.actor.with_fields(fields))


def noting_unused(spec: RunSpec, own_values: Mapping[str, Any], own_config: Mapping[str, Any]) -> RunSpec:
    """Names, in the run's metadata and in the log, what its sender has supplied and its graph does not get.

    It is no refusal, because frontends send their config with every request, and so could never answer.
    """
    request, values = spec.request, client_keys({**own_values, **spec.caller.headers})
    if spec.on_behalf_of:  # nothing is compared, since the result would tell the sender the requester's values
        unused = {*values, *own_config}
    else:
        unused = _changed(values, request.values | request.headers) | _changed(own_config, request.config)
        unused |= {f"langgraph_auth_user.{key}" for key in _changed(spec.caller.fields, request.actor.own_fields())}
    if not unused:
        return spec
    names = [name.replace("\0", "\ufffd")[:80] for name in sorted(unused)[:50]]
    # The requester may have meant it, for example to renew a token that policy does not list under `credentials`.
    (log.info if spec.on_behalf_of else log.warning)("config_not_used", graph_id=spec.graph_id, count=len(unused))
    return dataclasses.replace(spec, metadata=spec.metadata | {"config_not_used": names})


def _changed(sent: Mapping[str, Any], kept: Mapping[str, Any]) -> set[str]:
    return {key for key, value in sent.items() if key not in kept or kept[key] != value}
