"""The `trl-entropy report` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .errors import reraise_as_user_error

DESCRIPTION = "write one offline HTML page that shows whether the runs improved the model"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's output_dir, or a directory of runs")
    parser.add_argument("--output", type=Path, metavar="PAGE", help="HTML file (default: first RUN/_report.html)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the page's figures to this .json file")


def run_report(args: Namespace) -> int:
    """Write the report on `args.runs`, print its path and return the exit code."""
    from ..report import write_report

    first_run = args.runs[0].expanduser()
    output_directory = first_run.parent if first_run.is_file() else first_run
    with reraise_as_user_error(ValueError):
        # The page contains completions, and `push_to_hub` skips names that start with an underscore.
        print(write_report(args.runs, args.output or output_directory / "_report.html", args.json))
    return 0
