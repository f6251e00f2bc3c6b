"""Loads the YAML file given by `--config`.

`TrlParser`'s loader would import torch before `env` is applied, parse `1e-3` as a string and accept duplicate keys.
"""

import re
import warnings
from argparse import ArgumentParser
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MantissaNoDotYAML1_1Warning
from ruamel.yaml.resolver import VersionedResolver

from .errors import UserError, reraise_as_user_error

_MAX_DEPTH = 32


@dataclass
class ConfigFile:
    """The contents of a config file."""

    options: dict[str, Any] = field(default_factory=dict)
    # `options` with numbers and booleans left as strings, so that `run_name: 1.10` does not become "1.1".
    raw_options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


class _TypedResolver(VersionedResolver):
    """Resolves scalars by YAML 1.1 as `trl grpo` does (`no` is false), except that `string_pattern` stays a string."""

    processing_version = (1, 1)
    # `y` and `n`, dates, and leading zeros: the option's type decides whether `010` is "010" or 10. It is never 8.
    string_pattern = r"[yYnN]|\d{4}-.*|0\d+"

    def resolve(self, kind: type, value: str | None, implicit: Any) -> Any:
        if value and re.fullmatch(self.string_pattern, value):
            return self.DEFAULT_SCALAR_TAG
        # ruamel.yaml matches a float such as `.5e3` only with a digit before the point.
        return super().resolve(kind, value and re.sub(r"^([-+]?)(?=\.\d+[eE])", r"\g<1>0", value), implicit)


class _RawResolver(_TypedResolver):
    """Resolves every scalar as a string, except for null and the merge key."""

    string_pattern = r"(?!(~|null|Null|NULL|<<)$).+"


def load_config(argv: list[str]) -> tuple[ConfigFile, list[str]]:
    """Load the file that `--config` gives in `argv`, and return it (empty without that flag) with the other flags."""
    parser = ArgumentParser(prog="trl-entropy train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, action="append", default=[])
    args, flags = parser.parse_known_args(argv)
    if len(args.config) > 1:
        raise UserError("--config is given more than once. Give one file, and override its keys with flags.")
    return _read_config_file(args.config[0]) if args.config else ConfigFile(), flags


def _read_config_file(path: Path) -> ConfigFile:
    if not path.is_file():
        raise UserError(f"There is no config file {path}. Check the path given to --config.")
    _load_mapping(path, _RawResolver, "rt")  # Only the round-trip loader detects duplicate keys next to a merge key.
    options, raw_options = _load_mapping(path, _TypedResolver), _load_mapping(path, _RawResolver)
    options.pop("env", None)
    env = raw_options.pop("env", {})
    if not isinstance(env, dict) or any(isinstance(value, list | dict) for value in env.values()):
        raise UserError(f"`env` in {path} must be a mapping with one indented `NAME: value` per line.")
    env = {str(name): "" if value is None else str(value) for name, value in env.items()}
    return ConfigFile(options, raw_options, env)


def _load_mapping(path: Path, resolver: type[_TypedResolver], loader_type: str = "safe") -> dict[str, Any]:
    """Load the top-level mapping of the YAML file `path`, with the scalar types that `resolver` assigns."""
    yaml = YAML(typ=loader_type, pure=True)
    yaml.Resolver, yaml.max_depth = resolver, _MAX_DEPTH
    with reraise_as_user_error(YAMLError, OSError, ValueError, prefix=f"Cannot read {path} as YAML:"):
        try:
            with warnings.catch_warnings(action="ignore", category=MantissaNoDotYAML1_1Warning):
                mapping = yaml.load(path)
        except DuplicateKeyError as error:  # Its message would print the values, which in `env` may be secrets.
            key, line = error.problem.split('"')[1], error.problem_mark.line + 1
            raise UserError(f"{path} sets `{key}` twice, the second time on line {line}. Remove one.") from None
        except MaxDepthExceededError as error:
            line = error.problem_mark.line + 1
            raise UserError(f"{path}, line {line} nests too deeply. The limit is {_MAX_DEPTH} levels.") from None
    if not isinstance(mapping, dict):
        raise UserError(f"{path} contains no options. Write one `key: value` per line, such as `max_steps: 10`.")
    return {str(key): value for key, value in mapping.items()}
