"""Launches several processes when `trl grpo` would: if launcher options are set, or the machine has several GPUs."""

import logging
import os
import socket
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from functools import cache
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import torch
from accelerate.commands import launch as accelerate_launch
from accelerate.commands.config import default_config_file, load_config_from_file
from accelerate.utils import patch_environment
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from trl.cli.accelerate_config import resolve_accelerate_config_argument
from yaml import YAMLError

from .errors import UserError, reraise_as_user_error

logger = logging.getLogger(__name__)

# Set in the child processes, which read the same config, and must not launch again.
_LAUNCHED_ENV_VAR = "TRL_ENTROPY_LAUNCHED"
_MODULE = "trl_entropy"
_LOOPBACK_ADDRESS = "127.0.0.1"
_BACKEND_FLAGS = ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm", "tpu", "mpirun_hostfile")


class LaunchSpec(NamedTuple):
    """A launcher's entry point, its parsed arguments, and the environment variables for the child processes."""

    launcher: Callable[[Namespace], None]
    args: Namespace
    env: dict[str, str]


def get_launcher_options() -> dict[str, Action]:
    """Return the argparse actions of torchrun, `accelerate launch` and TRL's `accelerate_config`, by option name."""
    actions = _get_parser_options(_get_accelerate_parser()) | _get_parser_options(_get_torchrun_parser())
    return actions | {"accelerate_config": actions["config_file"]}


def extract_option_names(flags: Iterable[str]) -> list[str]:
    """Return the option name of each long flag in `flags`: `max_steps` for `--max-steps=3`."""
    return [flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")]


def format_launcher_flags(config_values: dict[str, Any]) -> list[str]:
    """Convert the launcher options in `config_values` to command-line flags."""
    flags = []
    for key, value in config_values.items():
        if get_launcher_options()[key].nargs != 0:
            flags += [f"--{key}", str(value)]
        elif not isinstance(value, bool):
            raise UserError(f"`{key}` must be true or false, but it is {value!r}.")
        elif value:
            flags.append(f"--{key}")
    return flags


def needs_launcher(options: dict[str, Any], flags: list[str]) -> bool:
    """Return whether the training `options` or launcher `flags` require a launcher that is not already running."""
    if _LAUNCHED_ENV_VAR in os.environ:
        return False
    # `accelerate launch` sets no rank for a single process, but always exports its dynamo variables.
    if "LOCAL_RANK" in os.environ or "ACCELERATE_DYNAMO_USE_FULLGRAPH" in os.environ:
        if flags:
            logger.warning("A launcher started this process, so these options have no effect: %s", " ".join(flags))
        # It sets MASTER_ADDR when several processes are requested, even if it starts only one.
        if "MASTER_ADDR" in os.environ and not os.environ.keys() & {"LOCAL_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"}:
            logger.warning("`accelerate launch` started one process. For N, run: trl-entropy train --num_processes N")
        return False
    return bool(flags) or _count_accelerators(options) > 1


def launch_processes(options: dict[str, Any], flags: list[str], argv: list[str]) -> int:
    """Run `train` with `argv` under a launcher, and return the exit code of the first process that fails, or 0."""
    launcher, args, env = build_launch_spec(options, flags)
    args.training_script_args = ["train", *argv]
    try:
        with (
            patch_environment(**env, **{_LAUNCHED_ENV_VAR: "1"}),
            reraise_as_user_error(ValueError, ImportError, ConnectionError, prefix="Cannot launch:"),
        ):
            launcher(args)
    except CalledProcessError as error:
        return error.returncode
    except ChildFailedError as error:
        _, failure = error.get_first_failure()
        if failure.exitcode < 0:  # Killed by a signal, so the process printed no error message.
            raise
        return failure.exitcode
    return 0


def build_launch_spec(options: dict[str, Any], flags: list[str]) -> LaunchSpec:
    """Return a spec for torchrun if it accepts all of `flags`, and otherwise for `accelerate launch`."""
    if set(extract_option_names(flags)) <= _get_parser_options(_get_torchrun_parser()).keys():
        return _build_torchrun_spec(options, flags)
    return _build_accelerate_spec(options, flags)


def _build_torchrun_spec(options: dict[str, Any], flags: list[str]) -> LaunchSpec:
    # One process for each GPU, unless `flags` overrides it.
    default_flags = ["--nproc_per_node", str(max(_count_accelerators(options), 1))]
    args = _parse_launcher_flags(_get_torchrun_parser(), [*default_flags, *flags])
    with reraise_as_user_error(ValueError, RuntimeError, prefix="Check `nproc_per_node` and `nnodes`:"):
        _validate_process_count("nproc_per_node", torchrun.determine_local_world_size(args.nproc_per_node))
        _, machine_count = torchrun.parse_min_max_nnodes(args.nnodes)
    return LaunchSpec(torchrun.run, args, _configure_loopback(args) if machine_count == 1 else {})


def _build_accelerate_spec(options: dict[str, Any], flags: list[str]) -> LaunchSpec:
    # TRL recognizes only the form `--accelerate_config NAME`.
    flags = [part for flag in flags for part in (flag.split("=", 1) if flag.startswith("--") else [flag])]
    flags = ["--accelerate_config" if flag == "--accelerate-config" else flag for flag in flags]
    with reraise_as_user_error(ValueError):
        args = _parse_launcher_flags(_get_accelerate_parser(), resolve_accelerate_config_argument(flags))
    file_options = _load_accelerate_config(args)
    flag_options = {name: value for name, value in vars(args).items() if value is not None and value is not False}
    merged = file_options | flag_options
    process_count, machine_count = merged.get("num_processes", 1), merged.get("num_machines", 1)
    _validate_process_count("num_processes", process_count)

    env = {}
    if machine_count == 1:
        env = _configure_loopback(args)
        args.main_process_port = merged.get("main_process_port") or 0  # 0 picks a free port.
    has_backend = (
        any(merged.get(name) for name in _BACKEND_FLAGS)
        or file_options.get("distributed_type", "NO") not in ("NO", "MULTI_CPU")
        or file_options.get("mpirun_config")
    )
    if process_count > 1 and not has_backend:
        on_cpu = args.cpu or file_options.get("use_cpu")
        gpu_count = 0 if on_cpu else _count_accelerators(options)
        if 0 < gpu_count * machine_count < process_count:
            raise UserError(
                f"`num_processes` is {process_count}, but each process needs a GPU and this machine has {gpu_count}. "
                "Lower it, or set `use_cpu: true`."
            )
        # Without several GPUs, accelerate would start one process. Its multi-GPU mode is plain torchrun, and
        # starts CPU processes as well.
        args.multi_gpu, args.cpu = True, False
        if on_cpu:
            env["ACCELERATE_USE_CPU"] = "true"
    return LaunchSpec(accelerate_launch.launch_command, args, env)


def _load_accelerate_config(args: Namespace) -> dict[str, Any]:
    """Return the options in the config file that `accelerate launch` reads with `args`, or `{}` if there is none."""
    if args.config_file is None and (args.cpu or not os.path.isfile(default_config_file)):
        return {}
    path = args.config_file or default_config_file
    if not os.path.isfile(path):
        raise UserError(f"There is no accelerate config {path}. Check `config_file`.")
    load_errors = (ValueError, TypeError, AttributeError, YAMLError)  # accelerate parses the file with PyYAML.
    with reraise_as_user_error(*load_errors, prefix=f"Invalid accelerate config {path}:"):
        return vars(load_config_from_file(path))


def _configure_loopback(args: Namespace) -> dict[str, str]:
    """Default `args.local_addr` to loopback, and return the environment variables that bind gloo to loopback too."""
    # torchrun and gloo would otherwise use the address that the hostname resolves to.
    args.local_addr = getattr(args, "local_addr", None) or _LOOPBACK_ADDRESS
    interfaces = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", interfaces[0])} if interfaces else {}


def _count_accelerators(options: dict[str, Any]) -> int:
    return 0 if options.get("use_cpu") else torch.accelerator.device_count()


def _validate_process_count(option: str, process_count: int) -> None:
    if process_count < 1:
        raise UserError(f"`{option}` is {process_count}. Set it to 1 or more.")


def _parse_launcher_flags(parser: ArgumentParser, flags: list[str]) -> Namespace:
    parser.exit_on_error = False
    with reraise_as_user_error(ArgumentError):
        args, unknown = parser.parse_known_args([*flags, "-m", _MODULE])
    if args.training_script != _MODULE or unknown:
        raise UserError(f"Cannot launch with `{' '.join(flags)}`. Use options of torchrun or of accelerate, not both.")
    return args


def _get_parser_options(parser: ArgumentParser) -> dict[str, Action]:
    return {name: action for action in parser._actions for name in extract_option_names(action.option_strings)}


_get_accelerate_parser = cache(accelerate_launch.launch_command_parser)
_get_torchrun_parser = cache(torchrun.get_args_parser)
