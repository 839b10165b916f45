"""Loads the `Auth` object that langgraph.json names."""

from dataclasses import dataclass

from langgraph_sdk import Auth

from threadgate.auth.handlers import Handlers
from threadgate.auth.project_auth import ProjectAuthenticator
from threadgate.errors import StartupError
from threadgate.langgraph_adapter.auth import authenticate_function
from threadgate.project.imports import import_target
from threadgate.project.manifest import Manifest
from threadgate.project.policy import Policy
from threadgate.settings import Settings


@dataclass(frozen=True, slots=True)
class ProjectAuth:
    """A project that has no `auth` has no authenticator, and handlers that are not `active`."""

    authenticator: ProjectAuthenticator | None
    handlers: Handlers


def load_auth(manifest: Manifest, settings: Settings, policy: Policy) -> ProjectAuth:
    """Call it after `manifest.prepare_process`, since the file may read the project's variables."""
    path = manifest.auth.path
    if path is None:
        return ProjectAuth(None, Handlers(None))
    auth = import_target(manifest, path, "auth.path")
    if not isinstance(auth, Auth):
        raise StartupError(f"auth.path: {path} is not a langgraph_sdk.Auth.")
    function = authenticate_function(auth)
    if function is None:
        raise StartupError(f"auth.path: {path} has no @auth.authenticate function.")
    return ProjectAuth(ProjectAuthenticator(function, settings, policy.permissions_of_project_user), Handlers(auth))
