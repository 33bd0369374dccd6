"""Reads a conversation's messages from a terminal or a pipe, and prints its replies as they come."""

import contextlib
import functools
import io
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TextIO

from train_entry.console import log, printable
from train_entry.errors import InputError
from train_entry.runs.history import json_line

if TYPE_CHECKING:
    from train_entry.commands.chat.conversation import Conversation, Reply

_HELP = (
    "/clear forgets the history, and /exit or Ctrl-D leaves. Ctrl-C stops an answer. "
    "A line that ends with \\ goes on in the next."
)
_EXITS = ("/exit", "/quit", "/bye")
_COMMAND = re.compile(r"/[a-z?]+")
_ENDINGS = {
    "length": "The answer is cut at its limit. For longer ones, add --set model.generation.max_new_tokens=2000.",
    "interrupted": "The answer was stopped.",
}


class Terminal:
    """Runs a conversation on stdin and stdout. Answers and tool calls go to stdout, and all else to stderr."""

    def __init__(self, conversation: "Conversation", as_json: bool) -> None:
        self._conversation, self._as_json = conversation, as_json
        self._is_interactive = sys.stdin.isatty()
        self._calls: list[dict[str, Any]] = []
        """The tool calls that wait for their results."""
        self._part: str | None = None
        """The part of a reply whose line is not ended yet."""

    def run(self) -> None:
        """Talks until the input ends. In a terminal, neither Ctrl-C nor a refused message ends it."""
        if not self._conversation.keeps_history:
            log.info("This model was not trained on chats, so each message is a prompt by itself, with no history.")
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")
        if self._is_interactive:
            _turn_on_line_editing()
            log.info("%s", _HELP)
        while True:
            try:
                self._take_turn()
            except EOFError:
                return
            except (KeyboardInterrupt, InputError) as error:
                if not self._is_interactive:
                    raise
                self._end_line()
                if isinstance(error, InputError):
                    log.error("%s", error)
                else:
                    log.info("\nTo leave, press Ctrl-D.")

    def _take_turn(self) -> None:
        calls, self._calls = self._calls, []
        results = []
        for call in calls:
            text = self._read(f"result of {printable(call['function']['name'])}> ")
            if not text.strip() or self._obeys(text):  # after which the user speaks again
                return
            results.append(text)
        if results:
            self._show(functools.partial(self._conversation.send_results, results))
        elif (text := self._read(">>> ")).strip() and not self._obeys(text):
            self._show(functools.partial(self._conversation.send, text))

    def _obeys(self, text: str) -> bool:
        """Carries out a command, and returns False for any other text."""
        if not _COMMAND.fullmatch(command := text.strip()):
            return False
        if command in _EXITS:
            raise EOFError
        if command == "/clear":
            self._conversation.clear()
            log.info("The history is cleared.")
        elif command in ("/help", "/?"):
            log.info("%s", _HELP)
        else:
            raise InputError(f"There is no command {command}. {_HELP}")
        return True

    def _read(self, prompt: str) -> str:
        """Returns a message, which may have several lines. Raises `EOFError` at the end of the input."""
        lines = [self._read_line(prompt)]
        with contextlib.suppress(EOFError):
            while lines[-1].endswith("\\"):
                lines[-1:] = [lines[-1].removesuffix("\\"), self._read_line("... ")]
        text = "\n".join(lines)
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"The message is not {sys.stdin.encoding} text. Convert it to that.")
        return text

    def _read_line(self, prompt: str) -> str:
        try:
            if self._is_interactive and sys.stdout.isatty():
                return input(prompt)
            if self._is_interactive:  # `input` would write its prompt among the answers
                _write(sys.stderr, prompt)
            if not (line := sys.stdin.readline()):
                raise EOFError
        except EOFError:
            _write(sys.stderr, "\n" * self._is_interactive)
            raise
        return line.removeprefix("\ufeff").rstrip("\r\n")

    def _show(self, ask: Callable[[Any], "Reply"]) -> None:
        with self._stopping_on_ctrl_c():
            reply = ask(None if self._as_json else self._print)
        if self._as_json:
            _write(sys.stdout, json_line(asdict(reply)))
        else:
            if not (reply.answer or reply.tool_calls):  # so that each reply has its line
                self._print("answer", "")
            self._end_line()
            for function in (call["function"] for call in reply.tool_calls):
                arguments = json.dumps(function["arguments"], ensure_ascii=False)
                _write(sys.stdout, printable(f"[tool call] {function['name']} {arguments}\n"), style="36")
        if reply.finish_reason in _ENDINGS:
            log.info("[%s]", _ENDINGS[reply.finish_reason])
        self._calls = reply.tool_calls if self._conversation.keeps_history else []

    def _print(self, part: str, text: str) -> None:
        if part != self._part:
            self._end_line()
            self._part, text = part, f"[reasoning] {text}" if part == "reasoning" else text
        if part == "reasoning":
            _write(sys.stderr, printable(text), style="2")
        else:
            _write(sys.stdout, printable(text))

    def _end_line(self) -> None:
        if self._part:
            _write(sys.stderr if self._part == "reasoning" else sys.stdout, "\n")
        self._part = None

    @contextlib.contextmanager
    def _stopping_on_ctrl_c(self) -> Iterator[None]:
        """Has Ctrl-C in a terminal end the reply between two tokens, so that its text so far stays in the history."""
        if not self._is_interactive:
            yield
            return
        earlier = signal.signal(signal.SIGINT, lambda number, frame: self._conversation.request_stop())
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier)


def _write(stream: TextIO, text: str, style: str = "") -> None:
    """Writes at once. `style` is an SGR code, for a terminal that takes them."""
    is_styled = style and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    stream.write(f"\x1b[{style}m{text}\x1b[0m" if is_styled else text)
    stream.flush()


def _turn_on_line_editing() -> None:
    with contextlib.suppress(ImportError):  # Python may be built without it
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
