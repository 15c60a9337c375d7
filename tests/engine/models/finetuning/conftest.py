import pytest

from tests.engine.models.finetuning.records import turn, write_records


@pytest.fixture
def chats(tmp_path):
    records = [[turn("user", "sky? " * n), turn("assistant", "blue")] for n in range(1, 11)]
    return write_records(tmp_path / "chats.jsonl", [{"messages": each} for each in records])


@pytest.fixture
def finetune(tiny, chats, tmp_path, command):
    def run(*options, model=None, data=chats, output=tmp_path / "out"):
        places = model or tiny(), "--data", data, "--output", output
        return command("finetune", *places, "--json", *options)

    return run
