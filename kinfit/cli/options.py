"""Options that several commands have, and the progress display."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kinfit.options import ENHANCEMENT_OPTIONS, OPTIONS, PREDICTION_OPTIONS, Options, format_flag

if TYPE_CHECKING:  # NumPy would slow down --help.
    from kinfit.type_aliases import ProgressCallback


def add_study_options[F: Callable[..., Any]](command: F) -> F:
    """Add every field of `Options`. The command filters them with `select_provided_options`."""
    return _add_options(command, OPTIONS)


def add_prediction_options[F: Callable[..., Any]](command: F) -> F:
    """Add the fields of `Options` that apply to a prediction."""
    return _add_options(command, PREDICTION_OPTIONS)


def add_enhancement_options[F: Callable[..., Any]](command: F) -> F:
    """Add the fields of `Options` that apply to the semi-quantitative maps."""
    return _add_options(command, ENHANCEMENT_OPTIONS)


def add_output_option[F: Callable[..., Any]](
    default: str | None = None, metavar: str = "DIR"
) -> Callable[[F], F]:
    """Return a decorator that adds `-o/--out`, which is required unless it has a `default`."""
    keywords: dict[str, Any] = (
        {"required": True} if default is None else {"default": default, "show_default": True}
    )
    return click.option(
        "-o", "--out", type=Path, metavar=metavar, help="The output directory.", **keywords
    )


def select_provided_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are present on the command line."""
    return {name: value for name, value in options.items() if value not in (None, ())}


@contextmanager
def show_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that draws one bar per stage on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        from kinfit.type_aliases import ignore_progress

        yield ignore_progress
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=True) as display:
        task_ids: dict[str, rich.progress.TaskID] = {}

        def update_bar(stage: str, completed: int, total: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = display.add_task(stage)
            display.update(task_ids[stage], completed=completed, total=total)

        yield update_bar


def _add_options[F: Callable[..., Any]](command: F, names: Iterable[str]) -> F:
    for name in reversed(list(names)):
        spec, default, flag = OPTIONS[name], getattr(Options, name), format_flag(name)
        if spec.metavar:
            help_text = f"{spec.help} Default: {default}." if default else spec.help
            add_option = click.option(
                flag, metavar=spec.metavar, help=help_text, multiple=spec.is_repeatable
            )
        else:
            declaration = f"{flag}/{format_flag('no_' + name)}" if default else flag
            add_option = click.option(declaration, is_flag=True, default=None, help=spec.help)
        command = add_option(command)
    return command
