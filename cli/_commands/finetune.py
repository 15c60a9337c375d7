"""millpond finetune: train a LoRA adapter, or a whole model, on records at a URL."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from .._launcher import joined_job
from .._options import ConfigOption, JsonOption
from .._terminal import byte_progress, one_line
from .run import BudgetOption, DeviceOption, ModelArgument

if TYPE_CHECKING:
    from ...engine.models._finetune import TrainingRun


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
    url: ModelArgument,
    data: Annotated[
        list[str],
        typer.Option(metavar="URL", help="A file, glob or folder of records. Repeatable."),
    ],
    output: Annotated[
        str, typer.Option(metavar="URL", help="The folder to save in, and to resume from.")
    ],
    full: Annotated[
        bool, typer.Option("--full", help="Train every weight, not an adapter.")
    ] = False,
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
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field that holds text or messages.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="Train for this many steps.")] = None,
    epochs: Annotated[
        int | None, typer.Option(help="Or passes over the data.  [default: 1]")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Records in a step, over all ranks.")] = 4,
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
    device: DeviceOption = "cpu",
    memory_budget: BudgetOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a LoRA adapter or a whole model. Run it again to resume.

    Under mpiexec, the ranks divide each batch between them.
    """
    from ...engine.models import load_model
    from ...engine.models._budget import CommandBudget
    from ...engine.models._finetune import Recipe, TrainingRun, follow

    with joined_job() as (ranks, local_rank), ExitStack() as stack:
        if steps is not None and epochs is not None:
            raise ValueError("--steps and --epochs both say how long to train; give one")
        if full and (rank is not None or alpha is not None or targets):
            raise ValueError(
                "--rank, --alpha and --targets describe an adapter; --full trains none"
            )
        rank = 8 if rank is None else rank
        recipe = Recipe(
            full=full,
            rank=rank,
            alpha=2.0 * rank if alpha is None else alpha,
            targets=tuple(sorted(set(targets.replace(",", " ").split()))),
            field=field,
            batch_size=batch_size,
            max_length=max_length,
            learning_rate=(2e-5 if full else 2e-4) if learning_rate is None else learning_rate,
            schedule=schedule.lower(),
            warmup_steps=warmup_steps,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            shuffle=shuffle,
            seed=seed,
        )
        with byte_progress("Loading weights") as progress:
            model = load_model(
                url,
                device=f"cuda:{local_rank}" if ranks and device == "cuda" else device,
                memory_budget=memory_budget and CommandBudget(memory_budget),
                config=config,
                progress=None if ranks and ranks.rank else progress,
                comm=ranks,
            )
            stack.enter_context(model)
            if ranks and ranks.rank:
                return follow(model, recipe, ranks, recomputes=recompute)
            run = TrainingRun(
                model,
                recipe,
                data=data,
                format=format,
                output=output,
                steps=steps,
                epochs=1 if epochs is None else epochs,
                save_every=save_every,
                recomputes=recompute,
                config=config,
                ranks=ranks,
            )
        return _train(run, as_json=as_json)


def _train(run: "TrainingRun", *, as_json: bool) -> None:
    resumed_from, losses, started = run.place.step, [], time.perf_counter()
    say = (lambda line: None) if as_json else (lambda line: print(one_line(line), flush=True))
    if resumed_from:
        say(f"Resuming after step {resumed_from}")
    with _step_progress(resumed_from, run.total_steps) as advance:
        for step, loss, tokens, saved in run:
            losses.append(loss)
            outcome = "nothing to learn" if loss is None else f"loss {loss:.4f}  {tokens} tokens"
            say(f"step {step}/{run.total_steps}  {outcome}{'  saved' if saved else ''}")
            advance(outcome)
    if as_json:
        result = {
            "output": run.output.url,
            "steps": run.place.step,
            "resumed_from": resumed_from,
            "losses": losses,
            "truncated_records": run.examples.truncated,
            "seconds": time.perf_counter() - started,
        }
        print(json.dumps(result))
    if run.examples.truncated:
        say(f"Records cut short by --max-length or the model's context: {run.examples.truncated}")
    say(f"Saved step {run.place.step} in {run.output.url}")


@contextmanager
def _step_progress(done: int, total: int) -> Iterator[Callable[[str], None]]:
    """A bar on stderr if that is a terminal, below whatever is printed meanwhile."""
    if not sys.stderr.isatty():
        yield lambda outcome: None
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
        yield lambda outcome: bar.update(task, advance=1, description=outcome)
