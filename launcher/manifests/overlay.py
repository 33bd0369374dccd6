"""Lays the user's `cluster.pod` over podtrain's pod template."""

from typing import Any

from launcher.manifests.resources import Manifest
from train_entry.config.document import Key, dotted
from train_entry.errors import InputError

# One volume may be mounted twice, so mounts are told apart by their paths.
_IDENTIFIED_BY = {"containers": "name", "ports": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}
# Their items have exactly one source, and a merged item would have two.
_REPLACED_WHOLE = ("env", "volumes")
_EXTENDED = ("envFrom", "tolerations")


def merge_overlay(under: Any, over: Any, key: Key = ("cluster", "pod"), keep_nulls: bool = False) -> Any:
    """Returns a pod template, or its part at `key`, with an overlay merged in.

    Maps merge, null removes a key, lists of named things merge by name, and all else is replaced. `keep_nulls` is for
    merging two overlays, whose nulls must still remove keys from the template beneath both.
    """
    if isinstance(under, dict | list) and not isinstance(over, type(under)):
        raise InputError(f"{dotted(key)}: expected {'a map' if isinstance(under, dict) else 'a list'}.")
    if isinstance(over, dict):
        result = dict(under) if isinstance(under, dict) else {}
        for name, value in over.items():
            if value is None and keep_nulls:
                result[name] = None
            elif value is None:
                result.pop(name, None)
            else:
                result[name] = merge_overlay(result.get(name), value, (*key, name), keep_nulls)
        return result
    if isinstance(under, list) and key[-1] in _IDENTIFIED_BY:
        return _merged_items(under, over, key, keep_nulls)
    if isinstance(under, list) and key[-1] in _EXTENDED:
        return under + [item for item in over if item not in under]
    return over


def _merged_items(under: list[Manifest], over: list[Any], key: Key, keep_nulls: bool) -> list[Manifest]:
    field = _IDENTIFIED_BY[str(key[-1])]
    items = {item.get(field): item for item in under}
    for index, item in enumerate(over):
        if not isinstance(item, dict) or not isinstance(item.get(field), str):
            raise InputError(f"{dotted((*key, index))}: expected a map with a {field}.")
        base = {} if key[-1] in _REPLACED_WHOLE else items.get(item[field], {})
        items[item[field]] = merge_overlay(base, item, (*key, index), keep_nulls)
    return list(items.values())
