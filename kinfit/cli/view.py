"""`kinfit view`."""

import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

import click

from kinfit.cli.options import add_study_options, select_provided_options
from kinfit.errors import require_extra
from kinfit.workflows.startup import prefetch_study

_SLEEP_INTERVAL_S = 3600


@click.command("view")
@click.argument("result", type=Path, default="kinfit-results")
@click.option(
    "--source",
    type=Path,
    metavar="INPUT",
    help="The input of the fit or batch. Curves and refits need it.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port on 127.0.0.1. Default: a free one.",
)
@click.option("--no-browser", is_flag=True, help="Only print the URL.")
@add_study_options
def run_view_command(
    result: Path, source: Path | None, port: int, no_browser: bool, **options: Any
) -> None:
    """Inspect a result in the browser, draw regions and refit.

    RESULT is the output directory of kinfit fit or kinfit batch. Its options are restored from
    it; repeat only those that name a file, such as --t1.
    """
    for module in ("flask", "waitress"):
        require_extra("viewer", module, "kinfit view")
    draft_directory = Path(click.get_app_dir("kinfit")) / "drafts"
    with prefetch_study(source, "kinfit.viewer.server"):
        from kinfit.viewer.server import serve_workspace
        from kinfit.viewer.workspace import Workspace

        workspace = Workspace(result, source, select_provided_options(options), draft_directory)
        workspace.verify_source()
    with serve_workspace(workspace, port) as url, suppress(KeyboardInterrupt):
        click.echo(url)
        click.echo("The viewer is running; press Ctrl+C to stop it.", err=True)
        if not no_browser:
            Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        while True:  # Unlike a lock, sleep is interrupted by Ctrl+C on Windows too.
            time.sleep(_SLEEP_INTERVAL_S)
