"""millpond finetune: train a LoRA adapter, or a whole model, on records at a URL."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from .._advice import advising_flags
from .._launcher import joined_job
from .._options import ConfigOption, JsonOption
from .._prompting import TemplateOption, template_options
from .._terminal import byte_progress, one_line, printable
from .run import BudgetOption, DeviceOption, ModelArgument, PrecisionOption

if TYPE_CHECKING:
    from ...engine.models._finetune import StepReport


class _JobCommand(TyperCommand):
    """A rank whose options are refused tells the others, which would wait for it to start."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.Exit:  # after --help
            raise
        except Exception as error:
            with suppress(ValueError, ImportError, SystemExit), joined_job():
                raise ValueError(str(error)) from None
            raise


def register(app: typer.Typer) -> None:
    app.command(cls=_JobCommand)(finetune)


def finetune(
    context: typer.Context,
    url: ModelArgument,
    data: Annotated[
        list[str],
        typer.Option(metavar="URL", help="A file, glob or folder of records. Repeatable."),
    ],
    output: Annotated[
        str | None, typer.Option(metavar="URL", help="The folder to save in, and to resume from.")
    ] = None,
    show: Annotated[
        int | None,
        typer.Option(metavar="N", help="Only print N records, with what is learned marked."),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Train every weight, not an adapter.")
    ] = False,
    adapter: Annotated[
        str | None, typer.Option(metavar="URL", help="Start from this adapter.")
    ] = None,
    rank: Annotated[int | None, typer.Option(help="The adapter's rank.  [default: 8]")] = None,
    alpha: Annotated[
        float | None, typer.Option(help="Scales it by alpha / rank.  [default: twice the rank]")
    ] = None,
    targets: Annotated[
        str, typer.Option(metavar="NAMES", help="Projections to adapt, such as q_proj,v_proj.")
    ] = "",
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="The data's, if its names do not tell it.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a folder's splits, this one.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Of a flat token file, such as uint16.")
    ] = None,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Leave out records that cannot be read.")
    ] = False,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field that holds text or messages.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Lay out a prompt and its completion as two turns.")
    ] = False,
    template_option: TemplateOption = None,
    validation: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Records to measure the loss on. Repeatable."),
    ] = None,
    validation_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Or this split of the data.")
    ] = None,
    hold_out: Annotated[
        float, typer.Option(metavar="N", help="Or so many of its records, or this share of them.")
    ] = 0,
    validate_every: Annotated[
        int | None, typer.Option(help="Steps between validations.  [default: as --save-every]")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="Train for this many steps.")] = None,
    epochs: Annotated[
        int | None, typer.Option(help="Or passes over the data.  [default: 1]")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Records in a batch, over all ranks.")] = 4,
    accumulate: Annotated[int, typer.Option(help="Batches whose gradients make a step.")] = 1,
    pack: Annotated[
        bool, typer.Option("--pack", help="Fill each batch's tokens with as many records as fit.")
    ] = False,
    max_length: Annotated[int, typer.Option(help="Cut records to this many tokens.")] = 512,
    learning_rate: Annotated[
        float | None, typer.Option(help="AdamW's.  [default: 2e-4, or 2e-5 with --full]")
    ] = None,
    schedule: Annotated[
        str, typer.Option(metavar="NAME", help="constant, linear or cosine.")
    ] = "constant",
    warmup_steps: Annotated[int, typer.Option(help="Steps over which the rate rises.")] = 0,
    weight_decay: Annotated[float, typer.Option(help="AdamW's.")] = 0.0,
    max_grad_norm: Annotated[float, typer.Option(help="Clip gradients; 0 does not.")] = 1.0,
    shuffle: Annotated[bool, typer.Option(help="Shuffle the records each epoch.")] = True,
    seed: Annotated[int, typer.Option(help="For the order and the adapter's start.")] = 0,
    save_every: Annotated[int, typer.Option(help="Steps between saves.")] = 100,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Save memory by running each layer twice.")
    ] = False,
    precision: PrecisionOption = "full",
    device: DeviceOption = "cpu",
    memory_budget: BudgetOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a LoRA adapter or a whole model. Run it again to resume.

    Under mpiexec, the ranks divide each batch between them.
    """
    from ...engine import models
    from ...engine.models._budget import CommandBudget

    flags = advising_flags(context, template_options="--template-option", count="--show")
    with flags, joined_job() as (ranks, local_rank), ExitStack() as bars:
        is_first = not (ranks and ranks.rank)
        reading: dict[str, Any] = {"data": data, "format": format, "split": split, "dtype": dtype}
        reading |= {"field": field, "chat": chat, "max_length": max_length, "config": config}
        reading["template_options"] = template_options(template_option)
        reading["on_damage"] = "skip" if skip_damaged else "raise"
        if show is not None:
            records = models.marked_records(url, count=show, **reading) if is_first else []
            _print_records(records, as_json=as_json)
            return
        if output is None:
            raise ValueError("--output is missing; name a folder, or look at records with --show")
        display = _Display(bars, is_silent=as_json)
        result = models.finetune(
            url,
            **reading,
            output=output,
            full=full,
            adapter=adapter,
            rank=rank,
            alpha=alpha,
            targets=targets,
            validation=validation,
            validation_split=validation_split,
            hold_out=hold_out,
            validate_every=validate_every,
            steps=steps,
            epochs=epochs,
            batch_size=batch_size,
            accumulate=accumulate,
            pack=pack,
            learning_rate=learning_rate,
            schedule=schedule,
            warmup_steps=warmup_steps,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            shuffle=shuffle,
            seed=seed,
            save_every=save_every,
            recompute=recompute,
            precision=precision,
            device=f"cuda:{local_rank}" if ranks and device == "cuda" else device,
            memory_budget=memory_budget and CommandBudget(memory_budget),
            progress=bars.enter_context(byte_progress("Loading weights")) if is_first else None,
            on_step=display.show,
            comm=ranks,
        )
    if is_first and as_json:
        print(json.dumps(dataclasses.asdict(result)))
    elif is_first:
        if cut := result.truncated_records:
            display.say(f"Records cut short by --max-length or the model's context: {cut}")
        display.say(f"Saved step {result.steps} in {result.output}")


def _print_records(records: list[list[str]], *, as_json: bool) -> None:
    for number, sequences in enumerate(records, 1):
        if as_json:
            print(json.dumps({"sequences": sequences}))
            continue
        for part, text in enumerate(sequences or ["(nothing to learn)"], 1):
            which = f", sequence {part} of {len(sequences)}" if sequences[1:] else ""
            print(f"==> record {number}{which} <==\n{printable(text)}\n")


class _Display:
    """A line for each step. At the first, the bar for the weights gives way to one for steps."""

    def __init__(self, bars: ExitStack, *, is_silent: bool) -> None:
        self._bars, self._is_silent = bars, is_silent
        self._advance: Callable[[int, str], None] | None = None

    def say(self, line: str) -> None:
        if not self._is_silent:
            print(one_line(line), flush=True)

    def show(self, report: "StepReport") -> None:
        if self._advance is None:
            self._bars.close()
            bar = _step_progress(report.step, report.total_steps)
            self._advance = self._bars.enter_context(bar)
            if report.step > 1:
                self.say(f"Resuming after step {report.step - 1}")
        parts = ["nothing to learn"] if report.step else []
        if report.loss is not None:
            parts = [f"loss {report.loss:.4f}", f"{report.tokens} tokens"]
        self._advance(report.step, "  ".join(parts))
        if report.validation_loss is not None:
            parts.append(f"validation loss {report.validation_loss:.4f}")
        parts += ["saved"] if report.saved else []
        self.say("  ".join([f"step {report.step}/{report.total_steps}", *parts]))


@contextmanager
def _step_progress(done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    """A bar on stderr if that is a terminal, below whatever is printed meanwhile."""
    if not sys.stderr.isatty():
        yield lambda step, outcome: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=2,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda step, outcome: bar.update(task, completed=step, description=outcome)
