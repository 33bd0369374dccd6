"""Writes a `PromptLayout` as a template in Go's language, which Ollama takes in place of Jinja.

Every text of the chat template becomes a quoted string there, so that none can be read as code or end the Modelfile's
quotation. Each line starts with `{{-`, which takes the indentation away.
"""

from collections.abc import Iterable, Iterator

from train_entry.commands.ollama.layout import JSON_STYLES, TRIMS, ArgumentTags, Choice, PromptLayout, ToolList, Tree
from train_entry.tasks.chats.responses import Markers

PLAIN_TEXT = '{{ if .System }}{{ .System }}{{ "\\n" }}{{ end }}{{ .Prompt }}'
"""The template of a model that was not trained on chats."""

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
_END = "{{- end }}"
_START = """\
{{- $after := "start" }}{{ $name := "" }}{{ $id := "" }}{{ $lastName := "" }}{{ $lastID := "" }}
{{- $hasSystem := false }}{{ $system := "" }}{{ $lastQuestion := 0 }}
{{- $noThinking := and .IsThinkSet (not .Think) }}
{{- range $i, $m := .Messages }}
  {{- if eq $m.Role "user" }}{{ $lastQuestion = $i }}{{ end }}
  {{- if and (eq $i 0) (eq $m.Role "system") }}{{ $hasSystem = true }}{{ $system = $m.Content }}{{ end }}
{{- end }}"""
# Go writes JSON with no spaces and with <, > and & escaped, and has no function that replaces text.
_JSON = r"""  {{- $json := . }}{{ $skip := "" }}{{ $inString := false }}{{ $indent := "\n" }}
  {{- range $i := len $json }}
    {{- $rest := slice $json $i }}{{ $c := slice $rest 0 1 }}
    {{- if $skip }}{{ $skip = slice $skip 1 }}
    {{- else if eq $c "\\" }}{{ $escape := printf "%.6s" $rest }}{{ $skip = "u0000" }}
      {{- if eq $escape "\\u003c" }}<{{ else if eq $escape "\\u003e" }}>{{ else if eq $escape "\\u0026" }}&
      {{- else if eq $escape "\\u2028" }}{{ "\u2028" }}{{ else if eq $escape "\\u2029" }}{{ "\u2029" }}
      {{- else }}{{ slice $rest 0 2 }}{{ $skip = "n" }}{{ end }}
    {{- else if eq $c `"` }}{{ $c }}{{ $inString = not $inString }}
    {{- else if $inString }}{{ $c }}
SPACING
    {{- else }}{{ $c }}{{ end }}
  {{- end }}"""
_SPACED = """    {{- else if eq $c "," ":" }}{{ $c }}{{ " " }}"""
_INDENTED = """\
    {{- else if eq $c ":" }}{{ ": " }}
    {{- else if eq $c "," }},{{ $indent }}
    {{- else if eq (printf "%.2s" $rest) "{}" "[]" }}{{ slice $rest 0 2 }}{{ $skip = "]" }}
    {{- else if eq $c "{" "[" }}{{ $indent = printf "%s%WIDTHs" $indent "" }}{{ $c }}{{ $indent }}
    {{- else if eq $c "}" "]" }}{{ $indent = slice $indent 0 (len (slice $indent WIDTH)) }}{{ $indent }}{{ $c }}"""
_TRIM = """\
  {{- $text := . }}
  {{- range len $text }}
    {{- $last := len (slice $text 1) }}
    {{- if eq (slice $text 0 1) SPACES }}{{ $text = slice $text 1 }}
    {{- else if eq (slice $text $last) SPACES }}{{ $text = slice $text 0 $last }}
    {{- else }}{{ break }}{{ end }}
  {{- end }}{{ $text }}"""
# Ollama's own JSON has `required` before `properties`. transformers and OpenAI's clients put it after.
_FUNCTION = """\
    {{- $f := $tool.Function }}{{ $p := $f.Parameters }}{{ $json := print `{"name":` (json $f.Name) }}
    {{- if $f.Description }}{{ $json = print $json `,"description":` (json $f.Description) }}{{ end }}
    {{- if $p.Type }}
      {{- $json = printf `%s,"parameters":{"type":%s,"properties":%s` $json (json $p.Type) $p.Properties }}
      {{- if ne (json $p.Required) "null" }}{{ $json = print $json `,"required":` (json $p.Required) }}{{ end }}
      {{- if $p.Defs }}{{ $json = print $json `,"$defs":` (json $p.Defs) }}{{ end }}
      {{- $json = print $json "}" }}
    {{- end }}{{ $json = print $json "}" }}"""


def go_template(layout: PromptLayout, call_marker: str | None, reasoning: Markers | None) -> str:
    """Returns the template. Ollama takes tools only with a `call_marker`, and finds the calls by it."""
    used = {layout.filters.get(kind) for kind in (*layout.trees, "system")}
    tool_list = layout.tool_list if call_marker is not None else None
    filters = sorted(filter(None, used | {tool_list.style if tool_list else None}))
    definitions = [line for name in filters for line in _definition(name, _filter_body(name))]
    if tool_list:
        definitions += _definition("tools", _tool_list_body(tool_list))
    if layout.argument_tags and "call" in layout.trees:
        definitions += _definition("arguments", _arguments_body(layout.argument_tags))
    return "\n".join([*definitions, *_markers(call_marker, reasoning), _START, *_messages(layout)])


def is_plain_text(marker: str) -> bool:
    """Tells whether a marker can stand unquoted in a template, which is where Ollama looks for it."""
    return not any(part in marker for part in ("{", '"""')) and _is_printable(marker.replace("\n", ""))


def go_string(text: str) -> str:
    escaped = (_ESCAPES.get(each) or (each if _is_printable(each) else f"\\U{ord(each):08x}") for each in text)
    return f'"{"".join(escaped)}"'


def _is_printable(text: str) -> bool:
    """Tells whether a Modelfile keeps the text. Its parser drops what Go's tables of Unicode do not call printable."""
    return text.isprintable() and all(ord(each) <= 0xFFFF for each in text)


def _markers(call_marker: str | None, reasoning: Markers | None) -> Iterator[str]:
    if call_marker is None and reasoning is None:
        return
    yield "{{- /* This never runs. Ollama reads from it how the model marks its calls and its reasoning. */}}"
    yield "{{- if false }}{{ range .Messages }}"
    if call_marker is not None:
        yield f"  {{{{- if .ToolCalls }}}}{call_marker} {{{{ $.Tools }}}}{{{{ end }}}}"
    if reasoning:
        opening, closing = reasoning.opening.strip(), reasoning.closing.strip()
        yield f"  {{{{- if true }}}}{opening}{{{{ .Thinking }}}}{closing}{{{{ end }}}}"
    yield "{{- end }}{{ end }}"


def _messages(layout: PromptLayout) -> Iterator[str]:
    def slot(opening: str, kind: str, value: str, closing: str = "") -> Iterator[str]:
        if layout.trees.get(kind) is not None:
            name = "arguments" if kind == "call" and layout.argument_tags else layout.filters[kind]
            written = _filtered(value, name) + f'{{{{ $after = "{kind}" }}}}'
            yield from _indented([opening, *_indented(_tree(layout, layout.trees[kind], written)), closing + _END])

    yield "{{- range $i, $m := .Messages }}{{ $isCurrent := ge $i $lastQuestion }}"
    yield from slot('{{- if and $i (eq $m.Role "system") }}', "system", "$m.Content")
    yield from slot('{{- if eq $m.Role "user" }}', "user", "$m.Content")
    yield from slot("{{- if $m.Thinking }}", "reasoning", "$m.Thinking")
    yield from slot('{{- if and (eq $m.Role "assistant") (or $m.Content (not $m.ToolCalls)) }}', "answer", "$m.Content")
    yield from slot(
        "{{- range $call := $m.ToolCalls }}{{ $name = $call.Function.Name }}{{ $id = $call.ID }}",
        "call",
        "$call.Function.Arguments",
        "{{- $lastName = $name }}{{ $lastID = $id }}",
    )
    opening = '{{- if eq $m.Role "tool" }}{{ $name = or $m.ToolName $lastName }}{{ $id = or $m.ToolCallID $lastID }}'
    yield from slot(opening, "result", "$m.Content")
    yield _END
    # Ollama goes on with a chat's last turn if that is the assistant's.
    yield '{{- if ne $after "answer" }}'
    yield from _indented(_tree(layout, layout.trees.get("end"), ""))
    yield _END


def _tree(layout: PromptLayout, tree: Tree, written: str) -> Iterator[str]:
    """Yields the lines that write a slot's glue and then `written`."""
    keyword = "if"
    while isinstance(tree, Choice):
        yield f"{{{{- {keyword} {tree.condition} }}}}"
        yield from _indented(_tree(layout, tree.then, written))
        tree, keyword = tree.otherwise, "else if"
    if keyword != "if":
        yield from ("{{- else }}", *_indented(_tree(layout, tree, written)), _END)
    elif tree is not None:
        parts = (_variable(layout, part) if i % 2 else f"{{{{ {go_string(part)} }}}}" for i, part in enumerate(tree))
        yield "{{-" + "".join(parts).removeprefix("{{") + written


def _variable(layout: PromptLayout, name: str) -> str:
    if name == "tools":
        return '{{ template "tools" $.Tools }}'
    return _filtered(f"${name}", layout.filters["system"] if name == "system" else None)


def _filtered(value: str, name: str | None) -> str:
    if name is None:
        return f"{{{{ {value} }}}}"
    # Arguments print themselves as JSON, also where there are none.
    as_json = f"(print {value})" if value.endswith("Arguments") else f"(json {value})"
    return f'{{{{ template "{name}" {as_json if name in JSON_STYLES else value} }}}}'


def _definition(name: str, body: str) -> list[str]:
    return [f'{{{{- define "{name}" }}}}', body, _END]


def _filter_body(name: str) -> str:
    if name in TRIMS:
        return _TRIM.replace("SPACES", " ".join(map(go_string, TRIMS[name])))
    if width := JSON_STYLES[name].get("indent"):
        return _JSON.replace("SPACING", _INDENTED.replace("WIDTH", str(width)))
    return _JSON.replace("SPACING\n", f"{_SPACED}\n" if name == "spaced" else "")


def _tool_list_body(tools: ToolList) -> str:
    json = '(print `{"type":"function","function":` $json "}")' if tools.is_wrapped else "$json"
    opening = f"  {{{{- range $i, $tool := . }}}}{{{{ if $i }}}}{{{{ {go_string(tools.separator)} }}}}{{{{ end }}}}"
    return "\n".join([opening, _FUNCTION, f'    {{{{- template "{tools.style}" {json} }}}}', f"  {_END}"])


def _arguments_body(tags: ArgumentTags) -> str:
    constants = {"true": "True", "false": "False", "null": "None"} if tags.has_python_constants else {}
    opening, middle, closing = (f"{{{{- {go_string(tag)} }}}}" for tag in (tags.opening, tags.middle, tags.closing))
    lines = [
        f"{opening}{{{{ $key }}}}{middle}",
        '{{- if eq (printf "%T" $value) "string" }}{{ $value }}',
        *(f'{{{{- else if eq (json $value) "{json}" }}}}{python}' for json, python in constants.items()),
        '{{- else }}{{ template "spaced" (json $value) }}{{ end }}',
        closing,
    ]
    return "\n".join(_indented(["{{- range $key, $value := . }}", *_indented(lines), _END]))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
