"""Compares the two public log-prob functions with float64."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from trl_entropy import linear_logprobs_and_entropy, logprobs_and_entropy
from trl_entropy.logprobs.head import fusion, projections


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(projections, "_get_tile_shape", lambda tokens, device: (7, 64))


def compute_reference(logits, targets, temperature=1.0, support=None):
    logps = (logits.double() / temperature).log_softmax(-1)
    entropy = -(logps.exp() * logps.clamp(min=-1e9)).sum(-1)
    if support is not None:
        is_supported = (support[..., None] == torch.arange(logits.size(-1), device=logits.device)).any(-2)
        logps = logps.masked_fill(~is_supported.scatter(-1, targets[..., None], True), -math.inf).log_softmax(-1)
    return logps.gather(-1, targets[..., None])[..., 0], entropy


def compute_through_linear_head(logits, targets):
    """Pass one token's `logits` as the bias of a head, so that they reach the vocabulary tiles unrounded."""
    return linear_logprobs_and_entropy(
        logits.new_zeros(1, 2), logits.new_zeros(logits.size(1), 2), targets, bias=logits[0]
    )


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


both_functions = pytest.mark.parametrize("function", [logprobs_and_entropy, compute_through_linear_head])


@both_functions
@pytest.mark.parametrize("excluded_counts", [(0, 1), (0, 9000), (9000, 0)])
def test_negative_infinity_logits_are_excluded_even_in_a_whole_tile(function, excluded_counts, device):
    before, after = excluded_counts
    logits = torch.tensor([[-math.inf] * before + [0, 0] + [-math.inf] * after], device=device, requires_grad=True)
    logps, entropy = function(logits, torch.tensor([before], device=device))
    (logps + entropy).backward()
    assert (logps.item(), entropy.item()) == pytest.approx((-math.log(2), math.log(2)))
    assert logits.grad[0].tolist() == pytest.approx([0] * before + [0.5, -0.5] + [0] * after, abs=1e-7)


@both_functions
@pytest.mark.parametrize("shift", [0, 10, 100, -100])
@pytest.mark.parametrize("margin", [0, 8, 15, 22, 27, 30.5])
def test_entropy_is_accurate_from_uniform_to_1e_minus_7(function, shift, margin, device):
    logits = torch.full((1, 50_001), float(shift), device=device)
    logits[0, 31_337] += margin
    targets = torch.tensor([31_337], device=device)
    actual = function(logits.requires_grad_(), targets)
    # In closed form: float64's `log_softmax` is itself 1e-4 off at the low end, on some processors.
    gaps = logits[0].double() - logits[0, 31_337].double()
    others = torch.cat([gaps[:31_337], gaps[31_338:]])
    rest = others.exp().sum()
    expected = (-rest.log1p(), rest.log1p() - (others * others.exp()).sum() / (1 + rest))
    for value, reference in zip(actual, expected, strict=True):
        assert value.item() == pytest.approx(reference.item(), rel=1e-4, abs=0)
        gradients = [torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (value, reference)]
        assert margin == 0 or compute_relative_error(*gradients) < 1e-3


@both_functions
def test_extreme_half_precision_logits_do_not_overflow(function, device):
    logits = torch.tensor([[65504, -65504, 65504, 0]], dtype=torch.float16, device=device, requires_grad=True)
    logps, entropy = function(logits, torch.tensor([1], device=device))
    (logps + entropy).backward()
    assert logps.dtype == entropy.dtype == torch.float32
    assert (logps.item(), entropy.item()) == pytest.approx((-131008 - math.log(2), math.log(2)))
    assert logits.grad.tolist() == [[-0.5, 1, -0.5, 0]]


def test_target_in_the_last_tile_of_a_prime_vocabulary(small_tiles):
    logits = 3 * torch.randn(1, 1009, generator=torch.Generator().manual_seed(0)) - 100
    targets = torch.tensor([1008])
    for value, reference in zip(
        compute_through_linear_head(logits, targets), compute_reference(logits, targets), strict=True
    ):
        assert compute_relative_error(value, reference) < 1e-5


def check_random_case(seed, device, **fixed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape, width, vocabulary = (rng.randint(1, 4), rng.randint(2, 9)), rng.randint(2, 16), rng.randint(3, 300)
    hidden = torch.randn(*shape, width, device=device, requires_grad=True)
    weight = torch.randn(vocabulary, width, device=device, requires_grad=True)
    targets, mask = torch.randint(vocabulary, shape, device=device), torch.rand(shape, device=device) < 0.7
    mask[0, 0] = True
    candidates = torch.rand(*shape, vocabulary + 1, device=device).argsort(-1)[..., :3] - 1
    options = {
        "bias": rng.choice([None, torch.randn(vocabulary, device=device, requires_grad=True)]),
        "softcap": rng.choice([None, 4.0]),
        "logit_scale": rng.choice([1.0, 0.4]),
        "support": rng.choice([None, candidates]),
    } | fixed
    shared = {"temperature": rng.choice([0.7, 1.0, 1.5]), "support": options.pop("support")}
    leaves = [tensor for tensor in (hidden, weight, options["bias"]) if tensor is not None]
    logits = torch.nn.functional.linear(*(leaf.double() for leaf in leaves)) * options["logit_scale"]
    logits = logits if options["softcap"] is None else 4 * torch.tanh(logits / 4)
    expected = torch.stack(compute_reference(logits, targets, **shared)) * mask
    d_output = torch.randn_like(expected)
    expected_gradients = torch.autograd.grad((expected * d_output).sum(), leaves, retain_graph=True)
    targets = targets.masked_fill(~mask, -100)
    results = [linear_logprobs_and_entropy(hidden, weight, targets, mask=mask, **shared, **options)]
    if not fixed:
        results.append(logprobs_and_entropy(logits.float(), targets, mask=mask, **shared))
    for actual in map(torch.stack, results):
        assert compute_relative_error(actual, expected) < 1e-5
        for value, reference in zip(
            torch.autograd.grad((actual * d_output).sum(), leaves), expected_gradients, strict=True
        ):
            assert compute_relative_error(value, reference) < 1e-4


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_options_match_float64(seed, small_tiles, device):
    check_random_case(seed, device)


def test_compiled_tiles_agree_and_new_shapes_reuse_them(small_tiles, monkeypatch, device):
    monkeypatch.setattr(fusion, "MIN_FUSED_LOGITS", 0)
    counters, graphs = torch._dynamo.utils.counters["stats"], []
    before = counters["unique_graphs"]
    for seed in range(24):
        check_random_case(seed, device, softcap=None, support=None)
        graphs.append(counters["unique_graphs"] - before)
    assert fusion.LazyCompiledFunction.compiler_works
    assert 2 <= graphs[-1] <= 8
    assert graphs[-1] == graphs[12]


def test_small_inputs_never_start_the_compiler(monkeypatch):
    monkeypatch.setattr(fusion.LazyCompiledFunction, "_call_compiled", lambda *_: pytest.fail("compiled"))
    logps, _ = linear_logprobs_and_entropy(torch.ones(64, 4), torch.ones(151_936, 4), torch.zeros(64).long())
    assert logps.tolist() == pytest.approx([-math.log(151_936)] * 64)


def test_head_falls_back_to_eager_without_a_compiler(tmp_path):
    script = (
        "import torch, trl_entropy\n"
        "hidden = torch.ones(512, 4, requires_grad=True)\n"
        "entropy = trl_entropy.linear_logprobs_and_entropy(hidden, torch.ones(2**15, 4), torch.zeros(512).long())[1]\n"
        "entropy.sum().backward(); print(entropy.mean().item())"
    )
    missing = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | missing, capture_output=True, text=True)
    assert result.stderr.count("runs unfused") == 1
    assert float(result.stdout) == pytest.approx(15 * math.log(2))


@pytest.mark.parametrize("weight_dtype", [torch.float32, None])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_full_logits(half, weight_dtype, device, monkeypatch):
    monkeypatch.setattr(projections, "_get_tile_shape", lambda tokens, device: (32, 128))
    torch.manual_seed(0)
    leaves = [torch.randn(n, 32).to(half).to(device, weight_dtype or half).requires_grad_() for n in (256, 4000)]
    logits = leaves[0].double() @ leaves[1].double().T
    targets = logits.softmax(-1).multinomial(1)[:, 0]
    with torch.autocast(device.type, half):
        results = [linear_logprobs_and_entropy(*leaves, targets), compute_reference(leaves[0] @ leaves[1].T, targets)]
    tiled, full, float64 = (
        torch.autograd.grad(sum(x).sum(), leaves) for x in (*results, compute_reference(logits, targets))
    )
    for actual, naive, expected in zip(tiled, full, float64, strict=True):
        assert compute_relative_error(actual, expected.double()) < 1.1 * compute_relative_error(
            naive, expected.double()
        )


@pytest.mark.parametrize(
    ("dtype", "capability", "expected"),
    [(torch.bfloat16, (7, 5), False), (torch.bfloat16, (8, 0), True), (torch.float16, (7, 5), True)],
)
def test_float32_matmul_output_requires_cublas_support(dtype, capability, expected, monkeypatch):
    """TRL's default is bf16, which transformers allows on a T4 too."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert projections.supports_float32_output(dtype, torch.device("cuda")) == expected


@pytest.mark.skipif(torch.__version__ < "2.13", reason="on tensors without data, its `addmm` takes no `out_dtype`")
def test_gpu_backward_returns_expected_shapes_and_dtypes_on_meta_tensors(small_tiles, monkeypatch):
    monkeypatch.setattr(projections, "supports_float32_output", lambda dtype, device: True)
    hidden, weight = (torch.empty(n, 16, dtype=torch.bfloat16, device="meta") for n in (20, 200))
    source = projections.LinearLogits(hidden, weight, None, dtype=torch.bfloat16, cache=projections.TileCache(0))
    targets = torch.empty(20, dtype=torch.long, device="meta")
    d_hidden, d_weight, _ = source.backward(lambda index, start, logits: logits, targets, (True, True, False))
    assert (d_hidden.shape, d_hidden.dtype) == (hidden.shape, torch.float32)
    assert (d_weight.shape, d_weight.dtype) == (weight.shape, torch.bfloat16)


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view and not function._schema.is_mutable:
            self.elements = max(self.elements, result.numel())
        return result


def test_frozen_head_allocates_neither_logits_nor_a_weight_gradient(small_tiles):
    hidden, weight = torch.randn(20, 16, requires_grad=True), torch.randn(1000, 16)
    with LargestAllocation() as largest:
        sum(linear_logprobs_and_entropy(hidden, weight, torch.arange(20))).sum().backward()
    assert 0 < largest.elements <= 7 * 64


def test_only_unmasked_tokens_are_projected():
    with FlopCounterMode(display=False) as counter:
        linear_logprobs_and_entropy(torch.randn(20, 8), torch.randn(50, 8), torch.arange(20), mask=torch.arange(20) < 3)
    assert counter.get_total_flops() == 2 * 3 * 8 * 50


def test_everything_masked_gives_zero_gradients():
    hidden, weight = torch.randn(3, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    sum(linear_logprobs_and_entropy(hidden, weight, torch.arange(3), mask=torch.zeros(3))).sum().backward()
    assert not hidden.grad.any() and not weight.grad.any()


def test_nan_logit_propagates():
    logps, entropy = logprobs_and_entropy(torch.tensor([[0, math.nan, 1]]), torch.tensor([0]))
    assert logps.isnan() and entropy.isnan()


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"temperature": 0}, "temperature"),
        ({"softcap": math.nan}, "softcap"),
        ({"targets": torch.tensor([0, 9, 1])}, "outside"),
        ({"targets": torch.tensor([0, -100, 1])}, "mask"),
        ({"targets": torch.zeros(3)}, "integer"),
        ({"mask": torch.ones(2)}, "mask"),
        ({"weight": torch.ones(4, 9)}, "weight"),
        ({"bias": torch.ones(4)}, "bias"),
        ({"support": torch.tensor([[0], [9], [1]])}, "support"),
    ],
)
def test_error_names_the_invalid_argument(changes, expected_text):
    kwargs = {"hidden": torch.ones(3, 4), "weight": torch.ones(9, 4), "targets": torch.arange(3)}
    with pytest.raises(ValueError, match=expected_text):
        linear_logprobs_and_entropy(**kwargs | changes)
