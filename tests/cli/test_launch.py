"""`trl-entropy train`: launcher options, and two real processes on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import launch_command
from torch.distributed.run import run as torchrun

from trl_entropy.cli import launch, main
from trl_entropy.cli.arguments import parse_options
from trl_entropy.cli.config_file import load_config

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def set_gpu_count(monkeypatch):
    """A function that sets the GPU count that torch reports. The initial count is 0."""
    monkeypatch.setattr(launch, "default_config_file", "absent.yaml")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)

    def set_count(gpu_count):
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpu_count)

    set_count(0)
    return set_count


def parse_launch_spec(*argv):
    options, flags = parse_options(*load_config(list(argv)))
    assert launch.needs_launcher(options, flags)
    return launch.build_launch_spec(options, flags)


def test_torchrun_options_select_torchrun_and_flags_override_config(write_config):
    launcher, args, _ = parse_launch_spec(
        *write_config("nproc_per_node: 2\nstandalone: true\nseed: 1"), "--nproc-per-node=3"
    )
    assert (launcher, args.nproc_per_node, args.standalone) == (torchrun, "3", True)


def test_launch_starts_one_process_per_gpu_unless_use_cpu(set_gpu_count):
    set_gpu_count(4)
    assert parse_launch_spec().args.nproc_per_node == "4"
    assert parse_launch_spec("--use_cpu", "--standalone").args.nproc_per_node == "1"
    assert not launch.needs_launcher({"use_cpu": True}, [])


@pytest.mark.parametrize("flag", ["--accelerate_config=zero2", "--accelerate-config=zero2"])
def test_named_trl_accelerate_config_keeps_its_backend(flag):
    launcher, args, _ = parse_launch_spec(flag)
    assert (launcher, Path(args.config_file).name, args.multi_gpu) == (launch_command, "zero2.yaml", False)


@pytest.mark.parametrize("directory", ["configs", "tests/cli/released_configs"])
def test_every_shipped_and_released_accelerate_config_loads(directory):
    paths = list((ROOT / directory / "accelerate").iterdir())
    assert len(paths) >= 5
    for path in paths:
        assert parse_launch_spec("--config_file", str(path)).args.config_file == str(path)


@pytest.mark.parametrize(
    ("gpu_count", "argv", "forces_cpu"),
    [
        (0, ["--num_processes", "2"], False),
        (1, ["--num_processes", "2", "--use_cpu"], False),
        (1, ["--num_processes", "2", "--cpu"], True),
        (1, ["--config_file", "cpu.yaml"], True),
    ],
)
def test_accelerate_uses_multi_gpu_mode_for_several_cpu_processes(set_gpu_count, gpu_count, argv, forces_cpu):
    set_gpu_count(gpu_count)
    Path("cpu.yaml").write_text("distributed_type: MULTI_CPU\nnum_processes: 2\nuse_cpu: true\n")
    _, args, env = parse_launch_spec(*argv)
    assert (args.multi_gpu, args.cpu, "ACCELERATE_USE_CPU" in env) == (True, False, forces_cpu)


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
@pytest.mark.parametrize(
    ("process_flag", "machine_flag"), [("--nproc_per_node", "--nnodes"), ("--num_processes", "--num_machines")]
)
def test_loopback_is_used_only_on_single_machine(process_flag, machine_flag):
    _, args, env = parse_launch_spec(process_flag, "2")
    assert (args.local_addr, env) == ("127.0.0.1", {"GLOO_SOCKET_IFNAME": "lo"})
    _, args, env = parse_launch_spec(process_flag, "2", machine_flag, "2")
    assert (getattr(args, "local_addr", None), env) == (None, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_processes: 2\nnproc_per_node: 2", "not both"),
        ("num_processes: 2", "each process needs a GPU and this machine has 1"),
        ("num_processes: 0", "`num_processes` is 0"),
        ("num_processes: two", "--num_processes"),
        ("nproc_per_node: 0", "`nproc_per_node` is 0"),
        ("nproc_per_node: two", "Check `nproc_per_node`"),
        ("standalone: 'false'", "`standalone` must be true or false"),
        ("accelerate_config: absent", "absent is neither a file"),
        ("config_file: absent", "no accelerate config absent"),
        ("config_file: run.yaml", "Invalid accelerate config run.yaml"),
    ],
)
def test_invalid_launcher_option_exits_with_short_error(write_config, set_gpu_count, capsys, text, message):
    set_gpu_count(1)
    assert main(["train", *write_config(text)]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error) < 400


def test_process_under_launcher_does_not_launch_again(monkeypatch, caplog):
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert not launch.needs_launcher({}, ["--num_processes", "2"])
    assert "have no effect" in caplog.text


def test_warns_when_accelerate_starts_one_process_instead_of_several(monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "False")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert not launch.needs_launcher({}, [])
    assert "started one process" in caplog.text


def run_command(*argv):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    env |= {"HF_HOME": str(Path("home").resolve()), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "trl_entropy", "train", *argv]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.engines
def test_two_cpu_processes_train_together(model_path, write_config):
    Path("a.csv").write_text("prompt\nfirst\nsecond\n")
    Path("ranks.py").write_text(
        "import os\nimport torch.distributed as dist\n\n"
        "def reward(prompts, **_):\n"
        "    assert os.environ['MASTER_ADDR'] == '127.0.0.1'\n"
        "    return [float(dist.get_rank())] * len(prompts)\n"
    )
    argv = write_config(
        f"model_name_or_path: {model_path}\ndataset_name: a.csv\nreward_funcs: ranks.reward\noutput_dir: out\n"
        "bf16: false\n"
        "per_device_train_batch_size: 2\nnum_generations: 4\nmax_completion_length: 4\nmax_steps: 1\nlogging_steps: 1\n"
    )
    result = run_command(*argv, "--num_processes", "2")
    assert result.returncode == 0, result.stderr
    (log,) = json.loads(Path("out/checkpoint-1/trainer_state.json").read_text())["log_history"]
    assert log["reward"] == 0.5  # the mean of ranks 0 and 1
    assert result.stdout.count("Saved the model") == 1


@pytest.mark.engines
def test_user_error_in_child_process_keeps_message_and_exit_code():
    result = run_command("--nproc_per_node", "1", "--reward_funcs", "acuracy_reward")
    assert result.returncode == 2
    assert "Did you mean `accuracy_reward`?" in result.stderr
    assert "Traceback" not in result.stderr
