"""Argument parsing for CLI tests."""

from trl_entropy.cli.arguments import build_arguments, parse_options
from trl_entropy.cli.config_file import load_config


def parse_arguments(argv):
    """Return the `Arguments` that `trl-entropy train` builds from `argv`, without training."""
    options, _ = parse_options(*load_config(argv))
    return build_arguments(options)
