"""Reads YAML as plain values, with the line of every key and with limits on its size, and writes it back."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from train_entry.errors import InputError, quoted

MAX_BYTES = 100_000
MAX_DEPTH = 32
MAX_VALUES = 20_000

Key = tuple[str | int, ...]
"""The path to a value in a document, such as ("optimizer", "betas", 0)."""

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9_]{0,30})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_PLAIN_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")]


@dataclass
class Document:
    """An experiment's plain values, with the place that each came from: a line of the file, or an override."""

    source: str
    values: dict[str, Any]
    lines: dict[Key, int] = field(default_factory=dict)
    overridden: set[Key] = field(default_factory=set)

    def is_overridden(self, key: Key) -> bool:
        """Returns whether `key`, or a section that holds it, was overridden."""
        return any(key[:length] in self.overridden for length in range(1, len(key) + 1))

    def error(self, key: Key, problem: str) -> InputError:
        """Returns an error about `key` that starts with its place: `--set`, or the file and the nearest line."""
        place = self.source
        holds_an_override = any(overridden[: len(key)] == key for overridden in self.overridden)
        if self.is_overridden(key) or (holds_an_override and key not in self.lines):
            place = "--set"
        elif known := [key[:length] for length in range(1, len(key) + 1) if key[:length] in self.lines]:
            place = f"{self.source}:{self.lines[known[-1]]}"
        return InputError(f"{place}: {dotted(key)}: {problem}" if key else f"{place}: {problem}")

    def override(self, name: str, value: Any) -> None:
        """Sets a dotted key, or removes it when `value` is None. A number names an item of a list."""
        key: Key = ()
        parent: Any = self.values
        parts = name.split(".")
        for depth, part in enumerate(parts, start=1):
            is_item = isinstance(parent, list) and part.isdecimal() and int(part) < len(parent)
            if not part or not (is_item or isinstance(parent, dict)):
                raise InputError(f"--set: {quoted(name)} is not a key: {dotted(key) or 'the file'} has no such part.")
            step = int(part) if is_item else part
            key += (step,)
            if depth < len(parts):
                if not is_item and parent.get(step) is None:
                    if value is None:  # making the section would turn it on
                        key += tuple(parts[depth:])
                        break
                    parent[step] = {}
                parent = parent[step]
            elif value is None and not is_item:
                parent.pop(step, None)
            else:
                parent[step] = value
        self.overridden.add(key)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def parse_document(content: bytes, source: str) -> Document:
    """Parses the content of a YAML file that holds one map. `source` names the file in errors."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{source}: the file is over the limit of {MAX_BYTES:,} bytes. Is it an experiment file?")
    builder = _Builder(source)
    values = builder.parse(_decode(content, source))
    if not isinstance(values, dict):
        raise InputError(f"{source}: expected lines of `key: value`, found {quoted(values) if values else 'none'}.")
    return Document(source, values, builder.lines)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parses `a.b=value` from the command line into the dotted key and the value, which is YAML."""
    name, equals, value = text.partition("=")
    if not equals or len(text) > MAX_BYTES:
        raise InputError(f"--set: expected key=value, as in optimizer.lr=1e-4, not {quoted(text)}.")
    return name.strip(), _Builder(f"--set {name}").parse(value)


def dump_yaml(values: Any) -> str:
    """Returns YAML that this reader, PyYAML and kubectl all read back as `values`."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=False, width=1 << 20)


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Returns `under` updated with `over`. Two maps are merged in turn; any other value replaces the one under it."""
    result = dict(under)
    for key, value in over.items():
        both_maps = isinstance(value, dict) and isinstance(under.get(key), dict)
        result[key] = merged(under[key], value) if both_maps else value
    return result


def value_at(values: Any, *key: str | int) -> Any:
    """Returns the value at a key of values that are not checked yet, or None if no maps lead there."""
    for step in key:
        values = values.get(step) if isinstance(values, dict) else None
    return values


def text_at(values: Any, *key: str) -> str | None:
    """Returns what `value_at` does if that is text, and otherwise None."""
    value = value_at(values, *key)
    return value if isinstance(value, str) else None


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value that is not a map, with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested_values(value: Any) -> Iterator[Any]:
    """Yields a value, and all that its maps and lists hold at any depth."""
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested_values(item)


def _decode(content: bytes, source: str) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


class _Dumper(yaml.SafeDumper):
    """The YAML writer that makes no aliases, and quotes text that a reader might take for another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # YAML readers disagree on what else 1e-4, 0o7, y and No are; quoted, they are text to all.
        risky = re.fullmatch(r"[-+.0-9].*|y|n|null|true|false", text, re.IGNORECASE | re.DOTALL)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if risky or "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Builder:
    """Turns YAML nodes into plain values, and records the line of each key.

    PyYAML's own constructor reads 1e-4 as text and `no` as false, and lets a second key hide the first.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.lines: dict[Key, int] = {}
        self.count = 0

    def parse(self, text: str) -> Any:
        try:
            node = yaml.compose(text, yaml.BaseLoader)
        except RecursionError:
            raise InputError(f"{self.source}: the nesting is over the limit of {MAX_DEPTH} levels.") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise InputError(f"{self.source}:{line}: not valid YAML: {problem}.{hint}") from None
        except yaml.YAMLError as error:
            raise InputError(f"{self.source}: not valid YAML: {str(error).splitlines()[0]}.") from None
        return node and self._build(node, (), 1)

    def _fail(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.source}:{node.start_mark.line + 1}: {problem}")

    def _build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values and {MAX_DEPTH} levels"
            raise self._fail(node, f"with its aliases expanded, the file is over the limit of {limits}.")
        if node.tag not in _PLAIN_TAGS:
            raise self._fail(node, f"YAML tags such as {quoted(node.tag)} are not read. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            self.lines |= {(*key, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._build(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        return node.value if getattr(node, "style", None) else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            if not isinstance(name, str):
                raise self._fail(name_node, "a key must be text.")
            if name in own:
                first = self.lines[(*key, name)]
                raise self._fail(name_node, f"{dotted((*key, name))}: duplicate key, first on line {first}. Keep one.")
            if name == "<<":
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._fail(name_node, "`<<` takes a map, or a list of maps.")
                    inherited = self._build(base, key, depth + 1) | inherited
            else:
                self.lines[(*key, name)] = name_node.start_mark.line + 1
                own[name] = self._build(value_node, (*key, name), depth + 1)
        return inherited | own


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _FLOAT.fullmatch(text) else text
