"""millpond chat: a conversation with a model at a URL."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._advice import advising_flags
from .._options import ConfigOption, JsonOption
from .._prompting import (
    GenerationOption,
    SystemOption,
    TemplateOption,
    ToolsOption,
    named_values,
    template_options,
)
from .._terminal import byte_progress, one_line
from .run import (
    AdapterOption,
    BudgetOption,
    DeviceOption,
    ModelArgument,
    PrecisionOption,
    SeedOption,
    TemperatureOption,
    TopKOption,
    TopPOption,
    _print_stream,
    describe_reply,
)

if TYPE_CHECKING:
    from ...engine.models import Model

_HELP = "End a line with \\ to go on. /clear starts again, Ctrl-C stops a reply, Ctrl-D leaves."


def register(app: typer.Typer) -> None:
    app.command()(chat)


def chat(
    context: typer.Context,
    url: ModelArgument,
    system: SystemOption = None,
    tools: ToolsOption = None,
    template_option: TemplateOption = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in one reply.")] = 2048,
    temperature: TemperatureOption = 0.0,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = None,
    generation_config: GenerationOption = None,
    adapter: AdapterOption = None,
    precision: PrecisionOption = "full",
    device: DeviceOption = "cpu",
    memory_budget: BudgetOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Talk with a model. Each line of stdin is a turn, and costs only its own tokens."""
    from ...engine.models import load_model
    from ...engine.models._budget import CommandBudget

    options = template_options(template_option, tools)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    with advising_flags(context), byte_progress("Loading weights") as progress:
        model = load_model(
            url,
            device=device,
            memory_budget=memory_budget and CommandBudget(memory_budget),
            config=config,
            adapter=adapter,
            precision=precision,
            progress=progress,
            generation_config=named_values(generation_config, "--generation-config"),
        )
        try:
            conversation = _Conversation(
                model, system, options, sampling | {"max_tokens": max_tokens}
            )
            conversation.warm_up()  # the bar stays until the weights have been read
        except BaseException:
            model.close()
            raise
    with model, advising_flags(context):
        for text in _turns():
            if text.strip() == "/clear":
                conversation.clear()
            elif text.strip() in ("/exit", "/quit"):
                break
            elif text.strip():
                try:
                    conversation.reply(text, as_json=as_json)
                except ValueError as error:
                    if not sys.stdin.isatty():
                        raise
                    typer.echo(f"millpond: {one_line(str(error))}", err=True)


class _Conversation:
    """The whole of it is laid out for each turn. The model keeps what it has already read."""

    def __init__(
        self,
        model: "Model",
        system: str | None,
        options: Mapping[str, Any],
        sampling: Mapping[str, Any],
    ) -> None:
        from ...engine.models._text import stop_tokens_of

        if not model.tokenizer.has_chat_template:
            raise ValueError(
                "this model has no chat template; choose its instruction-tuned version, "
                "or continue a text with `millpond run`"
            )
        self._model, self._options = model, options
        self._opening = [] if system is None else [("system", system)]
        self._stops = stop_tokens_of(model)
        self._sampling = {**sampling, "stop_tokens": self._stops}
        self.clear()

    def clear(self) -> None:
        self._turns = list(self._opening)

    def warm_up(self) -> None:
        """Reads what comes before the first turn, and shows any mistake in the options now."""
        prompt = self._prompt("Hello")
        self._model.generate(prompt, **self._sampling).close()
        list(self._model.generate(prompt, max_tokens=1))

    def reply(self, text: str, *, as_json: bool) -> None:
        started, prompt, tokenizer = time.perf_counter(), self._prompt(text), self._model.tokenizer
        tokens: list[int] = []
        times: list[float] = []

        def words() -> Iterator[int]:
            for token in generation:
                tokens.append(token)
                times.append(time.perf_counter())
                if token not in self._stops:
                    yield token

        stopping = [KeyboardInterrupt] if sys.stdin.isatty() else []
        with (
            closing(generation := self._model.generate(prompt, **self._sampling)),
            suppress(*stopping),
        ):
            list(words()) if as_json else _print_stream(tokenizer.decode_stream(words()))
        result = describe_reply(self._model, tokens, times, stops=self._stops, started=started)
        if as_json:
            print(json.dumps(result), flush=True)
        if tokens:
            self._turns += [("user", text), ("assistant", result["text"])]

    def _prompt(self, text: str) -> list[int]:
        from ...engine.models._text import encode_turns

        prompt = encode_turns(self._model, [*self._turns, ("user", text)], self._options)
        if len(prompt) > (limit := self._model.context_length):
            raise ValueError(
                f"with this turn the conversation has {len(prompt):,} tokens, but the model's "
                f"context holds {limit:,}; write less, or start again with /clear"
            )
        return prompt


def _turns() -> Iterator[str]:
    lines: list[str] = []
    for line in _typed_lines(lines) if sys.stdin.isatty() else _piped_lines():
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines.clear()
    if lines:
        yield "\n".join(lines)


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as cause:
            raise ValueError(f"line {number} is not UTF-8 ({cause}); save it as UTF-8") from cause


def _typed_lines(unfinished: list[str]) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() its line editing and history)

    typer.echo(_HELP, err=True)
    while True:
        mark = "... " if unfinished else ">>> "
        if not sys.stdout.isatty():  # where input() would put it
            typer.echo(mark, err=True, nl=False)
        try:
            yield input(mark if sys.stdout.isatty() else "")
        except EOFError:
            return typer.echo(err=True)
