"""Exactly the assistant's words are learned, after the prompt that the model would really see."""

import json

import numpy as np
import pyarrow.parquet
import pytest
import transformers

from millpond.engine.models import load_model, marked_records
from millpond.engine.models._finetune._examples import ExampleMaker
from millpond.engine.models._finetune._recipe import Recipe
from tests.engine.models.finetuning.records import turn, write_records

TWO_TURNS = [turn("user", "a"), turn("assistant", "b"), turn("user", "c"), turn("assistant", "d")]
ONE_CHAT = "<s><|user|>a</s>\n<|assistant|>⟦b</s>\n⟧"
TWO_CHAT = f"{ONE_CHAT}<|user|>c</s>\n<|assistant|>⟦d</s>\n⟧"
WITH_SYSTEM = ONE_CHAT.replace("<s>", "<s><|system|>s</s>\n")


@pytest.fixture
def marked(tiny, edited, tmp_path):
    def read(record, template=None, **options):
        folder = tiny() if template is None else edited()
        if template is not None:
            (folder / "chat_template.jinja").write_text(template)
        data = write_records(tmp_path / "data.jsonl", [record])
        return marked_records(folder, data=data, **options)[0]

    return read


def said(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": TWO_TURNS}, TWO_CHAT),
        ({"Messages": json.dumps(TWO_TURNS)}, TWO_CHAT),
        ({"messages": TWO_TURNS[:3]}, ONE_CHAT),
        ({"messages": [turn("User", [{"type": "text", "text": "a"}]), TWO_TURNS[1]]}, ONE_CHAT),
        ({"conversations": said(("human", "a"), ("gpt", "b")), "system": "s"}, WITH_SYSTEM),
        ({"instruction": "a", "input": "", "output": "b", "text": "### a b"}, ONE_CHAT),
        ({"instruction": "a", "input": "x", "output": "b"}, ONE_CHAT.replace(">a", ">a\n\nx")),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, TWO_CHAT),
        ({"question": "a", "answer": "b", "system": "s"}, WITH_SYSTEM),
        (
            {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
            TWO_CHAT.replace("⟦b</s>\n⟧", "b</s>\n"),
        ),
        (
            {"messages": [TWO_TURNS[0], turn("assistant", "b", weight=0), *TWO_TURNS[2:]]},
            TWO_CHAT.replace("⟦b</s>\n⟧", "b</s>\n"),
        ),
        ({"prompt": "the sky", "completion": " is blue"}, "<s>the sky⟦ is blue</s>⟧"),
        ({"prompt": "<s>1+1=", "completion": 2}, "<s>1+1=⟦2</s>⟧"),
        ({"prompt": "the", "completion": " sky</s>"}, "<s>the⟦ sky</s>⟧"),
        ({"text": "the sky"}, "<s>⟦the sky</s>⟧"),
        ({"text": "<s>the sky</s>\n"}, "<s>⟦the sky</s>\n⟧"),
        (
            {"input_ids": [1, 0, 3, 4, 1], "attention_mask": [0, 1, 1, 1, 1]},
            "<s>⟦<|user|><|assistant|></s>⟧",
        ),
        (
            {"input_ids": [0, 3, 4, 1], "labels": [-100, -100, 4, 1]},
            "<s><|user|>⟦<|assistant|></s>⟧",
        ),
        ({"text": " "}, None),
        ({"text": None}, None),
    ],
    ids=str,
)
def test_each_layout_of_record(marked, record, expected):
    assert marked(record) == ([expected] if expected else [])


def test_a_record_is_cut_to_the_length(marked):
    assert marked({"text": "0123456789"}, max_length=4) == ["<s>⟦012⟧"]
    assert marked({"messages": TWO_TURNS}, max_length=11) == [ONE_CHAT]


def test_a_model_without_a_template_learns_an_instruction_as_text(edited, tmp_path):
    ((folder := edited()) / "chat_template.jinja").unlink()
    data = write_records(tmp_path / "data.jsonl", [{"instruction": "a", "output": "b"}])
    assert marked_records(folder, data=data) == [["<s>a\n\n⟦b</s>⟧"]]


def each(body, opening="'<|assistant|>'", before="", after=""):
    """A template that writes these expressions: for each message, and to open a reply."""
    return (
        f"{before}{{% for m in messages %}}{{{{ {body} }}}}{{% endfor %}}{after}"
        f"{{{{ {opening} if add_generation_prompt }}}}"
    )


HEAD = "'<|' ~ m.role ~ '|>' ~ "
ANSWER = "m.content.split('</think>')[-1]"
THINKING = [turn(it["role"], f"<think>t</think>{it['content']}") for it in TWO_TURNS]
THINKING[::2] = TWO_TURNS[::2]
U, A = "<|user|>", "<|assistant|>"
TEMPLATES = {
    "the system text moves to the last question": (
        each(
            "'' if loop.first else m.content ~ '</s>' if m.role == 'assistant' "
            "else '[' ~ (messages[0].content if loop.last) ~ m.content ~ ']'",
            opening="''",
        ),
        [turn("system", "s"), *TWO_TURNS],
        ["[sa]⟦b</s>⟧", "[a]b</s>[sc]⟦d</s>⟧"],
    ),
    "earlier reasoning is dropped": (
        each(f"{HEAD}(m.content if loop.last else {ANSWER}) ~ '</s>'"),
        THINKING,
        [f"{U}a</s>{A}⟦b</s>⟧{U}c</s>{A}⟦<think>t</think>d</s>⟧"],
    ),
    "the prompt opens reasoning that no message keeps": (
        each(f"{HEAD}{ANSWER} ~ '</s>'", opening=f"'{A}<think>'"),
        THINKING,
        [
            f"{U}a</s>{A}<think>⟦t\n</think>\n\nb</s>⟧",
            f"{U}a</s>{A}b</s>{U}c</s>{A}<think>⟦t\n</think>\n\nd</s>⟧",
        ],
    ),
    "the prompt closes it in other words": (
        each(
            f"{HEAD}('</think>' if m.role == 'assistant') ~ m.content ~ '</s>'",
            opening=f"'{A}<think></think>'",
        ),
        TWO_TURNS[:2],
        [f"{U}a</s>{A}<think></think>⟦b</s>⟧"],
    ),
    "the prompt closes it with a tag of its own": (
        each(
            f"{HEAD}('<x:think>' ~ m.why ~ '</x:think>' if m.why) ~ m.content ~ '</s>'",
            opening="''",
            after=f"{A}<x:think></x:think>",
        ),
        [TWO_TURNS[0], turn("assistant", "b", why="t")],
        [f"{U}a</s>{A}<x:think></x:think>⟦b</s>⟧"],
    ),
    "only the last reply ends with the stop token": (
        each(f"{HEAD}m.content ~ ('</s>' if loop.last and m.role == 'assistant' else ';')"),
        TWO_TURNS,
        [f"{U}a;{A}⟦b</s>⟧", f"{U}a;{A}b;{U}c;{A}⟦d</s>⟧"],
    ),
    "the next turn ends a reply": (
        each("('</s>' if m.role == 'user' else '<|assistant|>') ~ m.content"),
        TWO_TURNS,
        [f"</s>a{A}⟦b</s>⟧c{A}⟦d</s>⟧"],
    ),
    "a reply is always opened": (
        each(f"{HEAD}m.content ~ '</s>'", opening="''", after=A),
        TWO_TURNS,
        [f"{U}a</s>{A}⟦b</s>⟧{U}c</s>{A}⟦d</s>⟧"],
    ),
    "instructions follow every chat": (
        each(f"{HEAD}m.content ~ '</s>'", after="<|system|>Answer.</s>"),
        TWO_TURNS[:2],
        [f"{U}a</s><|system|>Answer.</s>{A}⟦b</s>⟧"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_that_lay_out_a_turn_otherwise_once_it_is_past(marked, name):
    template, messages, expected = TEMPLATES[name]
    assert marked({"messages": messages}, template) == expected


def test_a_prompt_keeps_its_own_tokens_where_the_reply_would_merge_with_them(edited):
    template = each("m.role ~ ': ' ~ m.content ~ '</s>'", opening="'assistant: '")
    ((folder := edited()) / "chat_template.jinja").write_text(template)
    messages = [turn("user", "a"), turn("assistant", "blue")]
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = reference.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert reference.apply_chat_template(messages)["input_ids"][: len(prompt)] != prompt
    ((ids, learned),) = ExampleMaker(load_model(folder), Recipe())({"messages": messages}).sequences
    assert ids[: learned.index(True)] == prompt
    assert reference.decode(ids[len(prompt) :]) == "blue</s>"


TOOLS = [{"name": "depth"}]
CALLED = '[{"name": "depth"}]<|user|>a</s><|assistant|>⟦depth{"of": "pond"}</s>⟧'
CALLED += "<|tool|>3</s><|assistant|>⟦b</s>⟧"


def calling(arguments):
    call = {"type": "function", "function": {"name": "depth", "arguments": arguments}}
    return [
        TWO_TURNS[0],
        turn("assistant", None, tool_calls=[call]),
        turn("tool", "3"),
        TWO_TURNS[1],
    ]


def with_calls(arguments):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content + '' }}"
        "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
        f"{{{{ f.name + {arguments} }}}}{{% endif %}}</s>{{% endfor %}}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )


@pytest.mark.parametrize("written", ["f.arguments | tojson", "f.arguments", "f.arguments | string"])
@pytest.mark.parametrize("given", [{"of": "pond"}, '{"of": "pond"}'], ids=["object", "text"])
def test_tool_calls_are_learned_as_json_whichever_form_the_template_wants(marked, written, given):
    assert marked({"messages": calling(given), "tools": TOOLS}, with_calls(written)) == [CALLED]


def test_sharegpt_and_parquet_give_the_same_calls(marked, edited, tmp_path):
    call = json.dumps({"name": "depth", "arguments": {"of": "pond"}})
    chat = said(("human", "a"), ("function_call", call), ("observation", "3"), ("gpt", "b"))
    record = {"conversations": chat, "tools": json.dumps(TOOLS)}
    template = with_calls("f.arguments | tojson")
    assert marked(record, template) == [CALLED]
    rows = [{"messages": calling({"of": "pond"}), "tools": TOOLS}]
    rows += [{"messages": calling({"other": 1}), "tools": [{"name": "x", "about": "y"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    ((folder := edited()) / "chat_template.jinja").write_text(template)
    assert marked_records(folder, data=tmp_path / "a.parquet", count=1) == [[CALLED]]


def test_options_reach_the_template_from_the_run_and_from_a_record(marked, caplog):
    template = each(f"{HEAD}m.content ~ '</s>'", before="{{ mood }}")
    record, options = {"messages": TWO_TURNS[:2]}, {"template_options": {"mood": "x"}}
    assert marked(record, template, **options) == [f"x{U}a</s>{A}⟦b</s>⟧"]
    assert "give the same when you run" in caplog.text
    assert (
        marked(record | {"chat_template_kwargs": {"mood": "y"}}, template, **options)[0][0] == "y"
    )


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        (calling({}), each(f"{HEAD}m.content ~ '</s>'"), "leaves out a record's call of 'depth'"),
        (TWO_TURNS, each("m.content if m.role == 'user'"), "leaves out the assistant's words"),
        (
            [turn("asker", "x"), TWO_TURNS[1]],
            each(f"{HEAD}m.content if m.role != 'asker'"),
            "leaves out a record's 'asker' message",
        ),
        (  # a prompt follows every chat, and no stop token says where the reply before it ends
            TWO_TURNS,
            each(f"{HEAD}m.content ~ '<end>'", "''", after=f"{A}<think></think>"),
            "hides where the assistant's reply begins",
        ),
        (TWO_TURNS, "{{ raise_exception('no') }}", "failed: no; change the record's messages"),
    ],
)
def test_what_a_template_cannot_say_is_refused_with_the_record(marked, messages, template, message):
    with pytest.raises(ValueError, match=rf"{message}.*data\.jsonl"):
        marked({"messages": messages}, template)


@pytest.mark.parametrize(
    ("record", "options", "warning"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "run it with --raw"),
        ({"text": "a"}, {}, "run it with --raw"),
        ({"messages": TWO_TURNS, "tools": TOOLS}, {}, "no use of the records' tools"),
        ({"messages": [TWO_TURNS[0], turn("assistant", "b", reasoning="x")]}, {}, "reasoning"),
        ({"messages": [TWO_TURNS[0], turn("asistant", "b"), turn("x", "c")]}, {}, "'asistant'"),
        ({"prompt": "a", "completion": "b"}, {"chat": True}, ""),
        ({"text": f"{U}a</s>\n{A}b</s>"}, {}, ""),
        ({"messages": TWO_TURNS}, {}, ""),
    ],
)
def test_a_warning_tells_where_training_and_running_differ(
    marked, caplog, record, options, warning
):
    marked(record, **options)
    assert len(caplog.records) == bool(warning)
    assert warning in caplog.text


def test_a_warning_tells_of_reasoning_that_is_dropped_or_left_open(marked, caplog):
    marked({"messages": THINKING}, TEMPLATES["earlier reasoning is dropped"][0])
    assert "drops the reasoning of a chat's earlier turns" in caplog.text
    marked({"messages": TWO_TURNS}, each(f"{HEAD}m.content ~ '</s>'", f"'{A}<|START_THINKING|>'"))
    assert "opens each reply with <|START_THINKING|>" in caplog.text


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", b'prompt,completion\n"a\nb",3.50\nNA,1.0\n'),
        ("b.csv", b'\xef\xbb\xbfPrompt ;COMPLETION\r\n"a\r\nb";3.50\r\n;\r\nNA;1.0'),
        (
            "c.json",
            b'[{"prompt": "a\\nb", "completion": "3.50"},\n{"prompt": "NA", "completion": "1.0"}]',
        ),
    ],
)
def test_tables_and_arrays_are_learned_as_they_were_typed(tiny, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    expected = [["<s>a\nb⟦3.50</s>⟧"], ["<s>NA⟦1.0</s>⟧"]]
    assert marked_records(tiny(), data=tmp_path / name) == expected


@pytest.mark.parametrize("name", ["tokens.bin", "tokens.npy"])
def test_a_flat_file_of_tokens_is_cut_into_windows(tiny, tmp_path, name):
    ids = np.array(load_model(tiny()).tokenizer.encode("01234567"), np.uint16)
    ids.tofile(tmp_path / "tokens.bin")
    np.save(tmp_path / "tokens.npy", ids)
    dtype = "uint16" if name.endswith("bin") else None
    found = marked_records(tiny(), data=tmp_path / name, dtype=dtype, max_length=4)
    assert found == [["<s>⟦012⟧"], ["3⟦456⟧"]]


def test_advice_names_flags_for_the_command_and_arguments_for_python(tiny, command, tmp_path):
    np.arange(9, dtype=np.uint16).tofile(data := tmp_path / "tokens.bin")
    with pytest.raises(ValueError, match='pass dtype="uint16"'):
        marked_records(tiny(), data=data)
    with pytest.raises(ValueError, match="pass --dtype uint16"):
        command("finetune", tiny(), "--data", data, "--show", 1)
    (data := tmp_path / "data.csv").write_text("prompt,completion\n")
    with pytest.raises(ValueError, match="no records; check --data"):
        command("finetune", tiny(), "--data", data, "--show", 1)
    (data := tmp_path / "data.jsonl").write_text('{"text": "a"}\n{\n')
    with pytest.raises(ValueError, match=r"use --skip-damaged$"):
        command("finetune", tiny(), "--data", data, "--show", 2)


def test_the_command_shows_records_as_text_that_cannot_steer_a_terminal(tiny, command, tmp_path):
    data = write_records(tmp_path / "data.jsonl", [{"text": "\x1b[2J"}, {"text": ""}, {}])
    expected = "==> record 1 <==\n<s>⟦\\x1b[2J</s>⟧\n\n==> record 2 <==\n(nothing to learn)\n\n"
    assert command("finetune", tiny(), "--data", data, "--show", 2) == expected
