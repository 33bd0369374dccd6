"""`podtrain chat` and `podtrain.chat`."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from launcher.cli import app
from podtrain import InputError, chat
from tests.support.cases import case
from tests.support.models.chat_templates import HARDER_ROWS, OWN_TEMPLATES, ROWS, TOOLS, asked, tokenizer_for
from tests.support.models.language_models import tiny_language_model
from tests.support.processes import PODTRAIN
from tests.support.training import fit

QUESTIONS = ["the red cat", "ada runs in paris", "not"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA run on chats that has hardly learnt, so that its answers depend on all of the history."""
    folder = tmp_path_factory.mktemp("chats")
    keys = {"train.max_steps": 2, "checkpoint.every_steps": 1, "model.generation.max_new_tokens": 8}
    fit(case("causal_lm_with_lora", folder, None), keys)
    return folder / "run"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A run that knows by heart how to reason, to call a tool, and to clear the screen."""
    folder = tmp_path_factory.mktemp("calls")
    rows = [ROWS["reasoning"], HARDER_ROWS["after a result"], asked("wipe", "\x1b[2J[red]")]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "tools.json").write_text(json.dumps(TOOLS, indent=1), encoding="utf-8-sig")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = tiny_language_model(folder / "model", tokenizer=tokenizer_for(OWN_TEMPLATES["blocks"]), **sizes)
    values = {"name": "calls", "task": "causal_lm", "output": str(folder / "run"), "model": {"pretrained": str(model)}}
    keys = {"data.train": folder / "rows.jsonl", "train.max_steps": 100, "train.batch_size": 3, "optimizer.lr": 0.01}
    fit(values, keys | {"validation.every_steps": 100})
    return folder / "run"


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a verb in this process with this text piped in, and returns what it printed."""

    def call(*arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr()

    return call


def predicted(command, folder, run, rows, *flags):
    (folder / "asked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(map(json.loads, command("predict", run, "--data", folder / "asked.jsonl", *flags).out.splitlines()))


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--set=model.generation.do_sample=true", "--set=seed=5"],
        pytest.param(["--step=1"], marks=pytest.mark.long),
    ],
)
def test_each_answer_is_that_of_predict_for_the_same_history(run, command, tmp_path, flags):
    printed = command("chat", run, "--system", "be red", "--json", *flags, typed="\n".join(QUESTIONS))
    replies = list(map(json.loads, printed.out.splitlines()))
    history, rows = [{"role": "system", "content": "be red"}], []
    for question, reply in zip(QUESTIONS, replies, strict=True):
        rows.append({"messages": [*history, {"role": "user", "content": question}]})
        history = [*rows[-1]["messages"], {"role": "assistant", "content": reply["answer"]}]
    expected = [(each["prediction"], each["finish_reason"]) for each in predicted(command, tmp_path, run, rows, *flags)]
    assert [(each["answer"], each["finish_reason"]) for each in replies] == expected and len(set(expected)) == 3


def test_a_pipe_gets_answers_and_calls_as_text_and_the_reasoning_goes_apart(caller, command, messages):
    typed = "\ufeffmoss\r\n\n/clear\nsea\nnoon\n/clear\nwipe\n/exit\nmoss\n"
    printed = command("chat", caller, "--tools", caller.parent / "tools.json", typed=typed)
    assert printed.out == 'green\n[tool call] tide {"port": "Brill", "days": 2}\nat noon\n\\x1b[2J[red]\n'
    assert "[reasoning] it grows\n" in printed.err and "does not write tools" in messages.text
    command("chat", caller, "--set=model.generation.max_new_tokens=3", typed="moss")
    assert "The answer is cut" in messages.text


def test_a_program_gets_pieces_and_answers_calls_and_may_stop_a_reply(caller):
    conversation, pieces = chat(caller), []
    (call,) = conversation.send("sea").tool_calls
    assert call["function"] == {"name": "tide", "arguments": {"port": "Brill", "days": 2}}
    with pytest.raises(InputError, match="a result for each"):
        conversation.send_results([])
    assert conversation.send_results(["noon"], lambda *piece: pieces.append(piece)).answer == "at noon"
    assert len(pieces) > 1 and "".join(text for part, text in pieces if part == "answer") == "at noon"
    asking, result = conversation.messages[1:3]
    assert result == {"role": "tool", "content": "noon", "name": "tide", "tool_call_id": asking["tool_calls"][0]["id"]}

    conversation.clear()
    reply = conversation.send("moss", lambda *_: conversation.request_stop())
    assert (reply.finish_reason, reply.answer) == ("interrupted", "") and "it grows".startswith(reply.reasoning)
    conversation.clear()
    with pytest.raises(ZeroDivisionError):
        conversation.send("moss", lambda *_: 1 / 0)
    assert conversation.messages == [] and conversation.send("moss").answer == "green"


@pytest.mark.parametrize(("keys", "turns", "limit"), [({"data.max_length": 64}, 4, 64), ({}, 9, 192)])
def test_a_long_history_loses_its_oldest_turns_and_says_so(run, messages, keys, turns, limit):
    conversation = chat(run, keys, system="be red")
    for _ in range(turns):
        conversation.send("the red cat runs in paris")
    roles = [message["role"] for message in conversation.messages]
    assert roles[:2] == ["system", "user"] and 3 <= len(roles) < 2 * turns
    assert f"limit of {limit} tokens" in messages.text and "start is left out" not in messages.text
    conversation.send("cat " * 300)
    assert len(conversation.messages) == 3 and "start is left out" in messages.text


@pytest.mark.parametrize(("task", "column"), [("seq2seq", "label"), ("causal_lm", "prompt")])
def test_a_model_without_chats_takes_each_line_by_itself(make, command, tmp_path, messages, task, column):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "ada", "completion": " runs"}\n')
    keys = {"data.train": tmp_path / "pairs.jsonl", "data.val": None} if task == "causal_lm" else {}
    fit(make(task), keys | {"train.max_steps": 1, "schedule": None})
    printed = command("chat", tmp_path / "run", "--json", typed="\n".join(QUESTIONS))
    expected = predicted(command, tmp_path, tmp_path / "run", [{column: each} for each in QUESTIONS])
    assert [json.loads(line)["answer"] for line in printed.out.splitlines()] == [row["prediction"] for row in expected]
    assert "not trained on chats" in messages.text
    with pytest.raises(InputError, match="tools"):
        chat(tmp_path / "run", tools=TOOLS)


def test_bad_input_gets_one_message(run, make, command, tmp_path):
    for content, cause in (
        ("[{", "not valid JSON"),
        ('{"a": 1}', "expected a list of tools"),
        ("[]", "a list of tools"),
    ):
        (tmp_path / "tools.json").write_text(content)
        with pytest.raises(InputError, match=f"tools.json:1: .*{cause}"):
            chat(run, tools=tmp_path / "tools.json")
    with pytest.raises(InputError, match="no command /claer"):
        command("chat", run, typed="/claer")
    fit(make("probe"), {"train.epochs": 1})
    with pytest.raises(InputError, match="probe generates no text"):
        chat(tmp_path / "run")


@pytest.mark.long
def test_in_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(run):
    ours, theirs = pty.openpty()
    keys = ["--set=model.generation.max_new_tokens=200", "--set=model.generation.min_new_tokens=200"]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([*PODTRAIN, "chat", str(run), *keys], env=os.environ | {"TERM": "xterm"}, **ends)

    def until(text, typed=b""):
        seen = b""
        os.write(ours, typed)
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)
        return seen

    try:
        until(b">>> ")
        assert b"history is cleared" in until(b">>> ", b"clear\x01/\n")  # Ctrl-A goes to the line's start
        until(b"\n", b"ada\n")
        os.read(ours, 1024)
        os.read(ours, 1)
        process.send_signal(signal.SIGINT)
        assert b"was stopped" in until(b">>> ")
        assert b"is cut" in until(b"2000.]", b"/clear\ncat\n")
        until(b">>> ")
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.long
def test_a_gpu_gives_the_answers_of_predict_from_an_adapter_in_4_bits(make, command, tmp_path, gpu):
    fit(make("causal_lm_with_lora"), {"model.dtype": "nf4", "train.max_steps": 2})
    conversation = chat(tmp_path / "run")
    answers = [conversation.send(question).answer for question in QUESTIONS]
    rows = [{"messages": conversation.messages[:end]} for end in (1, 3, 5)]
    assert answers == [row["prediction"] for row in predicted(command, tmp_path, tmp_path / "run", rows)]
