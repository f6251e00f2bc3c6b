"""Float64 reference objective: the model's own forward on one unpadded sequence at a time, without `trl_entropy`."""

import copy
import math
from types import SimpleNamespace

import torch

from .training import GROUP_SIZE


def copy_to_float64(model):
    """Return a float64 CPU copy of `model`. Call this before a trainer patches `model`."""
    model = copy.deepcopy(model).cpu().double().eval()
    model.config._experts_implementation = "eager"
    return model


def compute_advantages(rollouts):
    rewards = torch.tensor([rollout.reward for rollout in rollouts], dtype=torch.float64).view(-1, GROUP_SIZE)
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def compute_logprobs_and_entropy(model, rollouts, temperature=1.0):
    """Return the log-probs and entropies of the loss tokens of `rollouts`, each concatenated to shape (tokens,)."""
    logps, entropy = [], []
    for rollout in rollouts:
        ids = torch.tensor([rollout.prompt + rollout.completion])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
        vocabulary_logps = (logits[-len(rollout.completion) - 1 : -1].double() / temperature).log_softmax(-1)
        loss_mask = torch.tensor(rollout.env_mask or [1] * len(rollout.completion)).bool()
        logps.append(vocabulary_logps[range(len(rollout.completion)), rollout.completion][loss_mask])
        entropy.append(-(vocabulary_logps.exp() * vocabulary_logps).sum(-1)[loss_mask])
    return torch.cat(logps), torch.cat(entropy)


def expand_to_tokens(values, rollouts):
    return values.repeat_interleave(
        torch.tensor([sum(rollout.env_mask or [1] * len(rollout.completion)) for rollout in rollouts])
    )


def compute_objective(
    model,
    rollouts,
    *,
    advantages=None,
    old=None,
    ref=None,
    temperature=1.0,
    entropy_coef=0.0,
    beta=0.0,
    top_entropy_quantile=1.0,
    kl_cov_ratio=0.0,
    dropped=None,
):
    """Compute TRL's default loss (`dapo`) with the entropy methods; return gradients, metrics and per-token values."""
    logps, entropy = compute_logprobs_and_entropy(model, rollouts, temperature)
    advantages = expand_to_tokens(compute_advantages(rollouts) if advantages is None else advantages, rollouts)
    old = logps.detach() if old is None else old
    ratio = (logps - old).exp()
    cov = ((advantages - advantages.mean()) * (logps - logps.mean())).detach()
    kept = entropy >= torch.quantile(entropy.detach(), 1 - top_entropy_quantile)
    token_losses = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * kept
    if dropped is not None:
        token_losses = token_losses * ~dropped
    kl = torch.zeros(()) if ref is None else ((ref - logps).exp() - (ref - logps) - 1) * ratio
    policy_loss = (token_losses + beta * kl).mean()
    if kl_cov_ratio:
        top_indices = cov.argsort(descending=True)[: max(1, math.floor(kl_cov_ratio * len(cov)))]
        policy_loss = policy_loss + (logps - old)[top_indices].abs().sum() / len(cov)
    entropy_loss = -entropy_coef * entropy[kept].mean()
    model.zero_grad()
    (policy_loss + entropy_loss).backward()
    return SimpleNamespace(
        gradients={name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None},
        metrics={
            "entropy": entropy.mean().item(),
            "policy_loss": policy_loss.item(),
            "entropy_loss": entropy_loss.item(),
            "loss": (policy_loss + entropy_loss).item(),
            "entropy/covariance": cov.mean().item(),
        }
        | ({} if ref is None else {"kl": kl.mean().item()}),
        logps=logps.detach(),
        entropy=entropy.detach(),
        advantages=advantages,
        cov=cov,
        kept=kept,
    )


def apply_sgd_step(model, gradients, learning_rate):
    """Apply one SGD step with `gradients` to `model` in place."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name in gradients:
                parameter -= learning_rate * gradients[name]
