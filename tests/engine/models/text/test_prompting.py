"""Prompts from files and pipes, a template's options, and `millpond chat`."""

import json
import os
import pty
import select
import signal
import sys

import pytest
from typer.testing import CliRunner

from millpond.cli._advice import with_flags
from millpond.cli._app import build_app
from millpond.engine.models import load_model

TEMPLATE = (
    "{{ tools[0].name if tools }}{{ mood }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% endfor %}<|assistant|>{{ 'sun' if enable_thinking is false }}"
)


def invoke(*arguments, stdin=b""):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), stdin, catch_exceptions=False)


def replies(*arguments, stdin=b""):
    lines = invoke(*arguments, "--max-tokens", 6, "--json", stdin=stdin).stdout.splitlines()
    return [json.loads(line)["token_ids"] for line in lines]


def turn(role, content):
    return {"role": role, "content": content}


def test_a_prompt_may_come_from_a_pipe_or_a_file(tiny, tmp_path):
    (file := tmp_path / "prompt.txt").write_bytes(saved := b"\xef\xbb\xbfthe\r\nsky\r\n")
    run = "run", tiny(), "--raw"
    expected = replies(*run, "--prompt", "the\nsky")
    assert replies(*run, stdin=saved) == expected
    assert replies(*run, "--prompt-file", file, "--prompt-file", "-", stdin=saved) == expected * 2
    assert "pipe a prompt" in invoke(*run).stderr
    with pytest.raises(ValueError, match="stdin is not UTF-8"):
        invoke(*run, stdin=b"caf\xe9")


@pytest.mark.parametrize("command", [["run", "--prompt", "sky"], ["chat"]])
def test_tools_and_options_reach_the_template(edited, tmp_path, command):
    ((folder := edited()) / "chat_template.jinja").write_text(TEMPLATE)
    (tools := tmp_path / "tools.json").write_text('[{"name": "air"}]')
    options = ["--template-option", "enable_thinking=False", "--template-option", "mood=blue"]
    model = load_model(folder)
    prompt = model.tokenizer.encode("airblue<|user|>sky<|assistant|>sun")[1:]
    found = replies(*command, folder, "--tools", tools, *options, stdin=b"sky\n")
    assert found == [list(model.generate(prompt, 6))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--template-option", "thinkng=false"], "makes no use of thinkng"),
        (["--template-option", "thinking"], "NAME=VALUE"),
        (["--template-option", "a=1", "--raw"], "--template-option needs .* --raw turns it off"),
        (["--max-tokens", -1], "--max-tokens is -1"),
    ],
)
def test_an_option_is_never_passed_over(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        invoke("run", tiny(), "--prompt", "sky", *options)


def test_advice_names_only_the_flags_that_the_command_has():
    flags = {"format": "--format", "shuffle": "--shuffle", "max_length": "--max-length"}
    advice = 'max_length is 1; pass format="csv", shuffle=False or `other` for a?format=1'
    expected = "--max-length is 1; pass --format csv, --no-shuffle or `other` for a?format=1"
    assert with_flags(advice, flags) == expected


def test_each_turn_of_a_chat_follows_the_conversation_so_far(tiny):
    def reply(messages):
        model = load_model(tiny())
        tokens = list(model.generate(model.tokenizer.encode_chat(messages), 6))
        return tokens, turn("assistant", model.tokenizer.decode(tokens))

    opening = [turn("system", "Be brief."), turn("user", "Why?")]
    first, said = reply(opening)
    second, _ = reply([*opening, said, turn("user", "the\nsky")])
    typed = b"Why?\r\n\nthe\\\nsky\n/clear\nWhy?\n/exit\nunread\n"
    assert replies("chat", tiny(), "--system", "Be brief.", stdin=typed) == [first, second, first]


def test_a_chat_says_what_it_cannot_do(tiny, edited):
    with pytest.raises(ValueError, match="context holds 1,100; write less"):
        invoke("chat", tiny(), stdin=b"7" * 2000)
    ((folder := edited()) / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match="no chat template"):
        invoke("chat", folder)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_at_a_terminal_a_chat_outlives_a_stopped_reply_and_a_refused_turn(edited):
    folder = edited(eos_token_id=None, max_position_embeddings=3000)
    (folder / "generation_config.json").unlink()
    edit = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(edit))
    child, terminal = pty.fork()
    if not child:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [sys.executable, "-m", "millpond.cli", "chat", str(folder)])

    def wait_for(is_done):
        seen = b""
        while not is_done(seen):
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096)

    try:
        wait_for(lambda seen: b">>> " in seen)
        os.write(terminal, b"sky\n")
        wait_for(lambda seen: len(seen) > 20)
        os.write(terminal, b"\x03")
        wait_for(lambda seen: b">>> " in seen)
        os.write(terminal, b"7" * 3000 + b"\n")
        wait_for(lambda seen: b">>> " in seen.partition(b"/clear")[2])
        os.write(terminal, b"/exit\n")
        assert os.waitpid(child, 0)[1] == 0
    finally:
        os.close(terminal)
