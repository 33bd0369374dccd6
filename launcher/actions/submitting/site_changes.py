"""Finds where a site's defaults have moved on from those that a run was submitted with."""

from typing import Any

from launcher.manifests.site import Site

_PROVIDED_BY_THE_SITE = ("image", "service_account")


def site_changes(site: Site, own: dict[str, Any]) -> dict[str, Any]:
    """Returns the overrides that give a run's `cluster` section the site's image, identity, Secrets and variables."""
    defaults = site.values.get("cluster") or {}
    changes = {key: defaults[key] for key in _PROVIDED_BY_THE_SITE if defaults.get(key) not in (None, own.get(key))}
    if set(defaults.get("secrets") or ()) - set(own.get("secrets") or ()):  # a run may name more than the site's
        changes["secrets"] = defaults["secrets"]
    if (env := {**(own.get("env") or {}), **site.variables}) != (own.get("env") or {}):
        changes["env"] = env
    return {f"cluster.{key}": value for key, value in changes.items()}
