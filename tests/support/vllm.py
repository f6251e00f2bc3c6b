"""A fake vLLM engine, colocated or as a server. TRL's code around the engine runs unmodified.

Like the real engine, it samples from its own copy of the weights and discards them in sleep mode. Its logits differ
slightly from the trainer's, to simulate different kernels.
"""

from functools import partial
from types import SimpleNamespace

import torch
from packaging.version import Version
from transformers import AutoModelForCausalLM
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

VLLM_VERSION = Version("0.28.0")


class FakeEngine:
    def __init__(self, model, **_):
        with torch.random.fork_rng():
            self.model = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
        self.generator = torch.Generator().manual_seed(0)
        self.logit_error = 0.1 * torch.randn(self.model.config.vocab_size, generator=self.generator)
        self.sleeping_tags = set()
        self.sync_count = 0

    def load_weights(self, weights):
        assert "weights" not in self.sleeping_tags
        self.model.load_state_dict(dict(weights))
        self.sync_count += 1

    def sample_completion(self, prompt, temperature, top_k, max_tokens, stop_token_ids, **_):
        """Return the sampled token ids, their log-probs over the top-k candidates, and the candidate ids."""
        assert not self.sleeping_tags
        ids, logprobs, candidates = [], [], []
        while len(ids) < max_tokens and not set(ids[-1:]) & set(stop_token_ids):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1] + self.logit_error
            logits[stop_token_ids] += 0.5
            logits, candidate_ids = (logits / temperature).topk(top_k or len(logits))
            choice = torch.multinomial(logits.softmax(0), 1, generator=self.generator).item()
            ids.append(candidate_ids[choice].item())
            logprobs.append(logits.log_softmax(0)[choice].item())
            candidates.append(candidate_ids.tolist())
        return ids, logprobs, candidates

    def reset_prefix_cache(self):
        """Do nothing: the fake engine has no cache."""

    reset_encoder_cache = reset_prefix_cache


class FakeColocatedEngine(FakeEngine):
    @property
    def llm_engine(self):
        runner = SimpleNamespace(reload_weights=lambda weights_iterator, **_: self.load_weights(weights_iterator))
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        return SimpleNamespace(model_executor=executor, reset_encoder_cache=self.reset_encoder_cache)

    def sleep(self, level):
        self.sleeping_tags = {"weights", "kv_cache"}
        for weight in self.model.parameters():
            weight.fill_(torch.nan)

    def wake_up(self, tags):
        self.sleeping_tags -= set(tags)

    def generate(self, prompts, sampling_params, **_):
        requests = []
        for prompt in prompts:
            ids, logprobs, candidates = self.sample_completion(prompt["prompt_token_ids"], **sampling_params)
            entries = [
                {token: SimpleNamespace(logprob=logprob, rank=1)} for token, logprob in zip(ids, logprobs, strict=True)
            ]
            output = SimpleNamespace(
                token_ids=ids, logprobs=entries, sampling_mask=SimpleNamespace(token_ids=candidates)
            )
            requests.append(SimpleNamespace(**prompt, outputs=[output]))
        return requests


class FakeServerClient(FakeEngine):
    def get_server_info(self):
        return {
            "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True},
            "lora_config": None,
        }

    def init_communicator(self, device):
        """Do nothing: weights are transferred within the process."""

    def update_named_params(self, metadata, weights):
        self.load_weights(weights)

    def generate(self, prompts, n, generation_kwargs, return_sampling_mask, **options):
        samples = [
            self.sample_completion(prompt, **options | generation_kwargs) for prompt in prompts for _ in range(n)
        ]
        ids, logprobs, candidates = map(list, zip(*samples, strict=True))
        return {
            "prompt_ids": prompts,
            "completion_ids": ids,
            "logprobs": [[[logprob] for logprob in sequence_logprobs] for sequence_logprobs in logprobs],
            "sampling_mask": candidates if return_sampling_mask else None,
        }


def install_fake_vllm(monkeypatch, model_directory):
    """Patch TRL to use the fake engines. The fake server loads its model from `model_directory`."""

    def is_available(min_version="0"):
        return Version(min_version) <= VLLM_VERSION

    for module in (vllm_generation, grpo_trainer):
        monkeypatch.setattr(module, "is_vllm_available", is_available)
    monkeypatch.setattr(vllm_generation, "LLM", FakeColocatedEngine, raising=False)
    monkeypatch.setattr(vllm_generation, "SamplingParams", dict, raising=False)
    monkeypatch.setattr(vllm_generation, "VLLMClient", partial(FakeServerClient, model_directory))
    # The colocated path sets launcher environment variables, which would leak into later tests.
    monkeypatch.setattr(vllm_generation, "os", SimpleNamespace(**vars(vllm_generation.os) | {"environ": {}}))
    monkeypatch.setattr(vllm_generation, "ensure_master_addr_port", lambda: None)


def get_engine(trainer):
    generation = trainer.vllm_generation
    return generation.llm if generation.mode == "colocate" else generation.vllm_client
