"""The `kinfit` command and the process entry point."""

import gc
import sys
from typing import Any

import click

from kinfit.cli import cohort, export, learn, study, view
from kinfit.errors import KinfitError
from kinfit.version import __version__
from kinfit.workflows.startup import configure_interpreter

# The libraries create many long-lived objects. With the default threshold, searching them for
# cycles takes a sixth of a small fit's time.
_GC_THRESHOLD = 500_000


class _CommandGroup(click.Group):
    """Lists commands in registration order, and reports a user's error without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KinfitError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("Out of memory; crop the series or free memory.") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            location = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{location}{error.strerror or error}.") from None


@click.group(
    cls=_CommandGroup,
    commands=[
        study.run_demo_command,
        study.run_inspect_command,
        study.run_fit_command,
        view.run_view_command,
        study.run_aif_command,
        study.run_t1_command,
        study.run_enhancement_command,
        export.run_export_command,
        cohort.run_batch_command,
        study.run_simulate_command,
        cohort.run_labels_command,
        learn.run_train_command,
        learn.run_predict_command,
        learn.run_evaluate_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="kinfit")
def main() -> None:
    """Maps of Ktrans, ve and vp from DCE-MRI, without a measured arterial input function."""


def run() -> None:
    """Run `main` as a process, with the interpreter tuned for a short run."""
    gc.set_threshold(_GC_THRESHOLD)
    configure_interpreter()
    try:
        main()
    finally:
        # Frozen objects are not searched for cycles at exit.
        if "torch" not in sys.modules:  # Triton would report the frozen objects as leaks.
            gc.freeze()
