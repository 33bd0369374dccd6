"""Finds the cluster as kubectl does: KUBECONFIG, else ~/.kube/config, else the pod that this runs in."""

import contextlib
import logging
import logging.handlers
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from train_entry.errors import InputError, first_line, quoted, suggestion

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def is_configured() -> bool:
    """Returns whether there is a cluster to ask, without the slow import of the client library."""
    return _has_kubeconfig() or ("KUBERNETES_SERVICE_HOST" in os.environ and _OWN_NAMESPACE.exists())


def load_credentials(context: str | None) -> tuple[Any, str]:
    """Returns a client configuration, and the namespace to use when none is named."""
    import kubernetes

    configuration = kubernetes.client.Configuration()
    files = _files()
    try:
        if _has_kubeconfig():
            return configuration, _load_kubeconfig(files, context, configuration)
        if context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            kubernetes.config.load_incluster_config(configuration)
            return configuration, os.environ.get("POD_NAMESPACE") or _OWN_NAMESPACE.read_text().strip()
    except yaml.YAMLError:  # its message quotes the line, which may hold a token
        raise InputError(f"The kubeconfig {files} is not valid YAML.") from None
    except (kubernetes.config.ConfigException, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"Cannot use the kubeconfig {files}: {first_line(error)}") from None
    raise InputError(f"No cluster is configured: {files} does not exist. Set KUBECONFIG, or train with `podtrain run`.")


def _files() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _has_kubeconfig() -> bool:
    return any(Path(file).expanduser().is_file() for file in _files().split(os.pathsep))


def _load_kubeconfig(files: str, context: str | None, configuration: Any) -> str:
    import kubernetes

    merged = kubernetes.config.kube_config.KubeConfigMerger(files).config
    contexts = {entry["name"]: entry["context"] for entry in merged.safe_get("contexts") or []}
    context = context or merged.safe_get("current-context")
    if not context or not contexts:
        raise InputError(f"The kubeconfig {files} has no current context. Choose one with --context.")
    if context not in contexts:
        raise InputError(f"The kubeconfig {files} has no context {quoted(context)}. {suggestion(context, contexts)}")
    with plugin_failures() as failures:
        kubernetes.config.load_kube_config(files, context, configuration)
    if failures:
        raise InputError(f"The credential plugin of the context {quoted(context)} failed: {failures[0]}")
    token = configuration.api_key.get("BearerToken", "")
    if not (token.isascii() and token.isprintable()):  # the HTTP library's own error would quote it
        raise InputError(f"The token of the context {quoted(context)} holds a line break or other stray character.")
    return str(contexts[context].safe_get("namespace") or "default")


@contextlib.contextmanager
def plugin_failures() -> Iterator[list[str]]:
    """Yields a list that afterwards holds each failure of a credential plugin, which the library only logs."""
    handler = logging.handlers.BufferingHandler(capacity=100)
    handler.setLevel(logging.ERROR)
    handler.addFilter(lambda record: record.module == "kube_config")
    failures: list[str] = []
    logging.root.addHandler(handler)
    try:
        yield failures
    finally:
        logging.root.removeHandler(handler)
        failures += [record.getMessage().strip().partition("\n")[0].rstrip(".") for record in handler.buffer]
