"""The `trl-entropy` command. Only training imports torch, so `--help` and `report` start quickly."""

import os
import sys
from argparse import ArgumentParser

from .. import require_supported_trl
from . import report
from .config_file import load_config
from .errors import UserError, reraise_as_user_error
from .train_help import format_train_help


def main(argv: list[str] | None = None) -> int:
    """Run the command line.

    Args:
        argv: The arguments after the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit code, which is 2 for invalid input.
    """
    argv = sys.argv[1:] if argv is None else argv
    try:
        return _run_train_command(argv[1:]) if argv[:1] == ["train"] else _run_report_command(argv)
    except UserError as error:
        print(f"trl-entropy: error: {error}", file=sys.stderr)
        return 2


def _run_train_command(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(format_train_help())
        return 0
    config, flags = load_config(argv)
    # Must precede the imports below, which read variables such as CUDA_VISIBLE_DEVICES and HF_HOME.
    with reraise_as_user_error(ValueError, OSError, prefix="Check `env`:"):
        os.environ.update(config.env)
    with reraise_as_user_error(ImportError):
        require_supported_trl()

    from .arguments import build_arguments, parse_options
    from .launch import launch_processes, needs_launcher
    from .train import run_training

    options, launcher_flags = parse_options(config, flags)
    if needs_launcher(options, launcher_flags):
        return launch_processes(options, launcher_flags, argv)
    run_training(build_arguments(options))
    return 0


def _run_report_command(argv: list[str]) -> int:
    """Run `report` with `argv`, or print the top-level help or usage error if `argv` names no valid command."""
    parser = ArgumentParser(prog="trl-entropy", description="Train with entropy-controlled GRPO, and report on runs.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="{train,report}")
    commands.add_parser("train", help="train from a YAML config and flags, or on the built-in task")
    report.add_arguments(commands.add_parser("report", help=report.DESCRIPTION, description=report.DESCRIPTION))
    return report.run_report(parser.parse_args(argv or ["--help"]))
