"""Reads the site defaults of a namespace."""

import functools

from launcher.cluster.client import Kubernetes
from launcher.manifests import site
from launcher.manifests.resources import CONFIG_MAP
from launcher.manifests.site import Site


def read_site(cluster: Kubernetes) -> Site:
    """Returns the site defaults in the namespace's ConfigMap, which are empty if there is none."""
    found = cluster.get(CONFIG_MAP, site.CONFIG_MAP)
    defaults = Site.of_config_map(found, f"The ConfigMap {cluster.namespace}/{site.CONFIG_MAP}") if found else Site()
    defaults.ask_user = functools.cache(cluster.user)
    return defaults
