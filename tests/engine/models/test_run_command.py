"""`millpond run`, as a person at a terminal or a script meets it."""

import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
import transformers

from millpond.cli._commands import run as run_command
from tests.support.tiny_models import reference_model, save_tiny_model

PROMPT = "Why is the sky blue?"


@pytest.mark.parametrize("options", [[], ["--raw"], ["--system", "Be brief."]])
def test_the_result_is_what_transformers_generates(tiny, command, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    system = [{"role": "system", "content": options[1]}] if len(options) == 2 else []
    chat = [*system, {"role": "user", "content": PROMPT}]
    if options == ["--raw"]:
        prompt = tokenizer(PROMPT)["input_ids"]
    else:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    generated = reference_model(tiny()).generate(torch.tensor([prompt]), max_new_tokens=12)
    expected = generated[0, len(prompt) :].tolist()

    arguments = "run", tiny(), "--prompt", PROMPT, "--max-tokens", 12, *options
    result = command(*arguments, "--json")
    assert result.keys() == {"text", "token_ids", "seconds_to_first_token", "tokens_per_second"}
    assert result["token_ids"] == expected
    assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert min(result["seconds_to_first_token"], result["tokens_per_second"]) > 0
    assert command(*arguments) == result["text"].replace("\r\n", "\n") + "\n"


def test_sampling_is_repeatable_with_a_seed(tiny, command):
    arguments = "run", tiny(), "--prompt", PROMPT, "--temperature", 1, "--top-k", 50, "--top-p", 0.9
    first, again, other = (command(*arguments, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_system_message_is_never_dropped(tiny, command):
    with pytest.raises(ValueError, match="--system needs a chat template"):
        command("run", tiny(), "--prompt", PROMPT, "--raw", "--system", "Be brief.")


def test_generated_text_cannot_steer_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run_command._print_stream(["a\x1b[2J", "\nb"])
    assert capsys.readouterr().out == "a\\x1b[2J\nb\n"


def test_a_second_run_moves_no_data(tiny, origin, millpond):
    shutil.copytree(tiny(), origin.bucket / "model")
    arguments = "run", origin.s3("model"), "--prompt", PROMPT, "--max-tokens", 8
    first = millpond(*arguments, errors="replace")
    assert (first.returncode, first.stderr) == (0, "")
    origin.reset()
    assert millpond(*arguments, errors="replace").stdout == first.stdout
    assert origin.stats()["bytes"] == 0


def mistype(folder, origin):
    folder.rename(folder.with_name("modle"))
    return "bucket/model"


def lose_a_shard(folder, origin):
    (folder / "model.safetensors").unlink()
    shard = sorted(save_tiny_model(folder, max_shard_size="200KB").glob("model-*"))[1]
    shard.unlink()
    return f"{shard.name} is missing"


def truncate(folder, origin):
    os.truncate(folder / "model.safetensors", 100_000)
    return "model.safetensors"


def change_the_architecture(folder, origin):
    (folder / "config.json").write_text('{"model_type": "t5"}')
    return "'t5', which is not supported"


def shrink_the_context(folder, origin):
    config = folder / "config.json"
    config.write_text(config.read_text().replace("1100", "4"))
    return "but the context"


def take_the_store_down(folder, origin):
    origin.set(down=1)
    return "503"


@pytest.mark.parametrize(
    "spoil",
    [
        mistype,
        lose_a_shard,
        truncate,
        change_the_architecture,
        shrink_the_context,
        take_the_store_down,
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(tiny, origin, millpond, spoil):
    cause = spoil(shutil.copytree(tiny(), origin.bucket / "model"), origin)
    result = millpond("run", origin.http("model"), "--prompt", PROMPT)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert cause in line


@contextmanager
def in_a_terminal(*arguments):
    """Yields the process, and `read_until(text)`, which returns all that was shown so far."""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "millpond.cli", *map(str, arguments)]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    shown = bytearray()

    def read_until(is_enough):
        deadline = time.monotonic() + 60
        while not is_enough(shown):
            assert time.monotonic() < deadline, shown
            while select.select([screen], [], [], 0.02)[0] and not is_enough(shown):
                shown.extend(os.read(screen, 65536))
        return shown

    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        try:
            yield process, read_until
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)


def test_ctrl_c_stops_a_fetch_and_the_next_run_keeps_its_blocks(tiny, origin, command, monkeypatch):
    size = (shutil.copytree(tiny(), origin.bucket / "model") / "model.safetensors").stat().st_size
    monkeypatch.setenv("MILLPOND_BLOCK_SIZE", "16KiB")
    monkeypatch.setenv("MILLPOND_CONCURRENCY", "1")
    origin.set(total_mbs=0.1)
    arguments = "--prompt", PROMPT, "--max-tokens", 8
    with in_a_terminal("run", origin.http("model"), *arguments) as (process, read_until):
        read_until(lambda shown: b"Loading weights" in shown and origin.stats()["bytes"] > size / 2)
        process.send_signal(signal.SIGINT)
        shown = read_until(lambda shown: b"\x1b[?25h" in shown)  # the cursor is given back
        assert process.wait(10) == 130
        assert b"Traceback" not in shown
    assert origin.stats()["bytes"] < size

    origin.set(total_mbs=0)
    origin.reset()
    assert command("run", origin.http("model"), *arguments) == command("run", tiny(), *arguments)
    assert 0 < origin.stats()["bytes"] < size * 0.75
