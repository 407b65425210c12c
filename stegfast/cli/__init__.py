"""The `stegfast` command. Results go to standard output, and progress to standard error.

Commands import the workflow as they need it, so that the quick ones start quickly.
"""

import sys
import traceback
import warnings

import typer

from .. import failures
from . import about, data, detection, features, training

app = typer.Typer(
    help="Fast CNN image steganalysis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(detection.detect, detection.calibrate),
    *(data.prepare, data.embed, data.check, features.features),
    *(training.train, training.evaluate, training.reproduce),
    *(about.info, about.demo),
):
    app.command()(command)


def main() -> None:
    warnings.filterwarnings("ignore", module="PIL")  # they name no file, and a bad one gets an error anyway
    try:
        app()
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:  # Python's own status, 1, would mean that something was found
        told = f"error: {failures.cause(error)}" if failures.out_of_memory(error) else traceback.format_exc()
        print(told, file=sys.stderr)
        sys.exit(2)
