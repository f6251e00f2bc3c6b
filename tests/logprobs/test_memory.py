"""Free memory determines which layers are recomputed, and never changes the result."""

import copy
from collections import Counter
from unittest.mock import create_autospec

import numpy as np
import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from trl_entropy import linear_logprobs_and_entropy
from trl_entropy.logprobs import ForwardPath, TokenSequence
from trl_entropy.logprobs.head import projections
from trl_entropy.logprobs.memory import activations, free
from trl_entropy.logprobs.packing import segments
from trl_entropy.logprobs.packing.layout import pack_sequences

from ..support.models import EOS_TOKEN_ID, make_tiny_model
from ..support.training import FixedRollout, make_rollouts, make_trainer, train_and_record_gradients

LAYERS = 12


def find_recomputed_layers(model, directory, **options):
    """Train one micro-batch, and return the indices of the layers that ran twice, and the gradients."""
    trainer, calls = make_trainer(model, make_rollouts(), directory, **options), Counter()
    for name, module in model.named_modules():
        if name.endswith("input_layernorm"):
            index = int(name.split(".")[-2])
            module.register_forward_pre_hook(lambda module, _, n=index: calls.update([n] * module.training))
    (gradients,) = train_and_record_gradients(trainer)
    assert set(calls.values()) <= {1, 2} and len(calls) == LAYERS
    return sorted(index for index, count in calls.items() if count == 2), gradients


@pytest.mark.parametrize("variant", ["plain", "bf16", "dropout", "lora", "reentrant"])
def test_gradients_are_bit_identical_for_any_budget(variant, tmp_path):
    model = make_tiny_model(num_hidden_layers=LAYERS, attention_dropout=0.2 * (variant == "dropout"))
    if variant == "lora":
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    options = {"bf16": variant == "bf16", "gradient_checkpointing_kwargs": {"use_reentrant": variant == "reentrant"}}
    runs = [
        find_recomputed_layers(copy.deepcopy(model), tmp_path, activation_memory_gb=budget, **options)
        for budget in (0, 0.0075, None)
    ]
    (none_kept, expected), (some_kept, _), (all_kept, _) = runs
    assert none_kept == list(range(LAYERS)) and all_kept == []
    assert 0 < len(some_kept) < LAYERS and some_kept == list(range(1, len(some_kept) + 1))
    for _, gradients in runs[1:]:
        torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def count_saved_bytes(loss):
    """Count the bytes saved for backward by traversing the autograd graph of `loss`, independently of the budget."""
    nodes, seen, sizes = [loss.grad_fn], {None}, {}
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        nodes.extend(parent for parent, _ in node.next_functions)
        for saved in (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")):
            for value in (entry.data for entry in (saved if isinstance(saved, tuple) else [saved])):
                if isinstance(value, torch.Tensor):
                    sizes[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
    return sum(sizes.values())


def measure_kept_megabytes(model, rollouts, max_megabytes, directory):
    """Return the MB that autograd holds after the forward, in excess of those at a budget of 0."""
    sizes = []
    for budget in (max_megabytes / 1e3, 0):
        trainer = make_trainer(
            copy.deepcopy(model), rollouts, directory, batch=len(rollouts), activation_memory_gb=budget
        )
        trainer.accelerator.backward = lambda loss, **_: sizes.append(count_saved_bytes(loss))
        trainer.train()
    return (sizes[0] - sizes[1]) / 1e6


@pytest.mark.parametrize("max_megabytes", [1, 5, 8, 11])
def test_saved_activations_stay_within_the_limit(max_megabytes, tmp_path):
    kept = measure_kept_megabytes(make_tiny_model(num_hidden_layers=LAYERS), make_rollouts(), max_megabytes, tmp_path)
    assert kept <= max_megabytes
    assert max_megabytes < 8 or kept > 0.4 * max_megabytes


def test_frozen_first_layer_is_measured_separately(tmp_path):
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "gate_proj", "down_proj"]
    lora = LoraConfig(target_modules=targets, lora_dropout=0.1, layers_to_transform=list(range(1, LAYERS)))
    model = get_peft_model(make_tiny_model(num_hidden_layers=LAYERS), lora)
    assert 1 < measure_kept_megabytes(model, make_rollouts(), 8, tmp_path) <= 8


def test_shared_prompt_keys_count_once_per_sequence(tmp_path, monkeypatch):
    """Without merged blocks, each sequence gets its own copy of the keys, as on a GPU."""
    monkeypatch.setattr(segments, "BLOCK_TOKENS", 0)
    prompt = make_rollouts(1, prompt=(200, 200))[0].prompt
    rollouts = [FixedRollout(prompt, [2 + index, 5, EOS_TOKEN_ID], index / 92) for index in range(92)]
    assert measure_kept_megabytes(make_tiny_model(), rollouts, 4.5, tmp_path) <= 4.5


def test_saved_tensor_subclasses_are_measured():
    """torchao's quantized weights and tensor-parallel activations have no storage of their own."""
    layer = torch.nn.Linear(8, 8)
    hidden = TwoTensor(torch.ones(4, 8), torch.ones(4, 8))
    activations._measure_saved_bytes(layer, sizes := [], layer, hidden)
    assert sizes == [2 * 4 * 8 * 4]


def test_budget_ignores_host_memory_when_weights_are_offloaded(monkeypatch):
    monkeypatch.setattr(activations, "NEGLIGIBLE_BYTES", 0)
    layout = pack_sequences([TokenSequence(np.arange(2, 9), np.arange(2, 9), np.arange(7))])
    on_host, on_device = (
        activations.ActivationBudget(
            make_tiny_model(), layout, ForwardPath(), torch.device(name), None, None
        ).get_free_bytes()
        for name in ("cpu", "meta")  # a device that reports no free memory
    )
    assert on_host > 1e6 > 2 > on_device


def test_head_queries_free_memory_again_without_checkpointing(tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "NEGLIGIBLE_BYTES", 0)
    kept = record_tile_cache_sizes(monkeypatch)
    for left in (1e9, 0):
        model, free_sizes = make_tiny_model(), [1e9]
        monkeypatch.setattr(free, "get_usable_bytes", lambda device, free_sizes=free_sizes: free_sizes[-1])
        trainer = make_trainer(model, make_rollouts(), tmp_path, gradient_checkpointing=False)
        model.model.norm.register_forward_hook(
            lambda *_, free_sizes=free_sizes, left=left: free_sizes.append(left) if torch.is_grad_enabled() else None
        )
        trainer.train()
        assert kept[-1] == bool(left)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 40 + 10),
        ({"split": 4}, 40 + 6),
        ({"idle_in_graphs": 3}, 40 + 7),
        ({"asleep": 70}, 40 + 10),
        ({"fraction": 0.5}, 40 - 30),
        ({"backend": "cudaMallocAsync"}, 40),
    ],
    ids=str,
)
def test_gpu_free_memory_follows_the_allocator_statistics(changes, expected, monkeypatch):
    """Of 80 bytes, PyTorch has reserved 40 and uses 30. The allocator's reports are as its documentation gives them."""
    state = {"split": 0, "idle_in_graphs": 0, "asleep": 0, "fraction": 1.0, "backend": "native"} | changes
    # A sleeping vLLM has given its memory back to the driver, and PyTorch still counts it as in use.
    sizes = {"reserved": 40 + state["asleep"], "allocated": 30 + state["asleep"], "inactive_split": state["split"]}
    statistics = {f"{name}_bytes": {"all": {"current": size}} for name, size in sizes.items()}
    pools = [
        {"device": 1, "segment_pool_id": (0, 0), "total_size": 35, "active_size": 30},
        {"device": 1, "segment_pool_id": (0, 2), "total_size": state["idle_in_graphs"], "active_size": 0},
        {"device": 0, "segment_pool_id": (0, 1), "total_size": 9, "active_size": 0},
    ]
    reports = {
        "mem_get_info": (40, 80),
        "get_allocator_backend": state["backend"],
        "get_per_process_memory_fraction": state["fraction"],
        "memory_stats_as_nested_dict": statistics | {"num_device_alloc": hash(str(changes)), "num_device_free": 0},
        "memory_snapshot": pools,
    }
    for name, report in reports.items():
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=report))
    assert free.get_usable_bytes(torch.device("cuda", 1)) == free.GPU_FRACTION * expected


def test_all_layers_are_recomputed_when_memory_is_low(tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "NEGLIGIBLE_BYTES", 0)
    assert find_recomputed_layers(make_tiny_model(num_hidden_layers=LAYERS), tmp_path)[0] == []
    monkeypatch.setattr(psutil, "virtual_memory", lambda real=psutil.virtual_memory: real()._replace(available=4e6))
    assert len(find_recomputed_layers(make_tiny_model(num_hidden_layers=LAYERS), tmp_path)[0]) == LAYERS


@pytest.mark.skipif(not psutil.LINUX, reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("membership", "directory", "files"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/a:b\n0::/",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_cgroup_limit_is_divided_among_local_ranks(membership, directory, files, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(membership)
    for group in ("job/task", "memory"):
        (tmp_path / group).mkdir(parents=True)
    (tmp_path / "job/task/memory.max").write_text("max\n")
    for name, text in ((files[0], "9000\n"), (files[1], "6000\n"), ("memory.stat", f"anon 5\n{files[2]} 1000\n")):
        (tmp_path / directory / name).write_text(text)
    monkeypatch.setattr(free, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(free, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert free.get_usable_bytes(torch.device("cpu")) == free.HOST_FRACTION * 4000 / 2
    (tmp_path / directory / "memory.stat").unlink()
    assert free.get_usable_bytes(torch.device("cpu")) == free.HOST_FRACTION * 3000 / 2
    (tmp_path / "cgroup").unlink()
    assert free.get_usable_bytes(torch.device("cpu")) > 0


@pytest.mark.parametrize(("cached_fraction", "matmul_count"), [(0, 4), (0.5, 3.5), (1, 3)])
def test_cached_logits_save_the_fourth_matmul_of_the_head(cached_fraction, matmul_count, monkeypatch, device):
    monkeypatch.setattr(projections, "_get_tile_shape", lambda tokens, device: (8, 64))
    torch.manual_seed(0)
    leaves = [torch.randn(n, 16, device=device, requires_grad=True) for n in (16, 256)]

    def compute_gradients(keep_bytes):
        outputs = linear_logprobs_and_entropy(*leaves, torch.arange(16), keep_bytes=keep_bytes)
        return torch.autograd.grad(sum(outputs).sum(), leaves)

    def count_addmm_flops(total, left, right, **_):
        return 2 * left[0] * left[1] * right[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: count_addmm_flops}) as counter:
        actual = compute_gradients(int(cached_fraction * 4 * 16 * 256))
    assert counter.get_total_flops() == matmul_count * 2 * 16 * 16 * 256
    torch.testing.assert_close(actual, compute_gradients(0), rtol=0, atol=0)


def record_tile_cache_sizes(monkeypatch):
    """Return a list to which the size of the tile cache is appended after each tile."""
    kept, store = [], projections.TileCache.store_if_fits
    monkeypatch.setattr(
        projections.TileCache, "store_if_fits", lambda self, *args: (store(self, *args), kept.append(len(self.tiles)))
    )
    return kept


def test_trainer_caches_logits_within_its_budget(tmp_path, monkeypatch):
    kept = record_tile_cache_sizes(monkeypatch)
    for budget, tiles in ((0, 0), (None, 1)):
        make_trainer(make_tiny_model(), make_rollouts(), tmp_path, activation_memory_gb=budget).train()
        assert kept[-1] == tiles
