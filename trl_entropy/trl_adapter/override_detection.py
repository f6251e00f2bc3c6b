"""Detection of the trainer methods that a subclass, a mixin or a patch overrides."""

from typing import Any, NamedTuple

from trl import GRPOTrainer

LOGPROB_METHOD = "_get_per_token_logps_and_entropies"
SAMPLING_METHOD = "_generate_and_score_completions"
LOSS_METHOD = "_compute_loss"
# An override of any of these can change the loss of a micro-batch.
MICRO_BATCH_METHODS = (
    *("_prepare_inputs", "compute_loss", LOSS_METHOD, LOGPROB_METHOD),
    *("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights"),
)
# The modules that define the original methods, and their decorators.
_ORIGINAL_MODULES = {
    *("transformers.trainer", "trl.trainer.grpo_trainer", "trl.extras.profiling", "torch.utils._contextlib"),
    *("trl_entropy.trainer", "trl_entropy.trl_adapter.trainer_adapter"),
}


def _is_original_method(method: Any) -> bool:
    """Test the module of the code of `method`. `functools.wraps` lets a patch copy `__name__` and `__module__`."""
    function = getattr(method, "__func__", method)
    if getattr(function, "__globals__", {}).get("__name__") not in _ORIGINAL_MODULES:
        return False
    return not hasattr(function, "__wrapped__") or _is_original_method(function.__wrapped__)


def _find_overrides(owners: list[Any], *names: str) -> list[str]:
    """Return those of the method `names` that one of the instances or classes `owners` overrides."""
    return [name for name in names if any(name in vars(x) and not _is_original_method(vars(x)[name]) for x in owners)]


def may_create_prompts(trainer: GRPOTrainer) -> bool:
    """Return whether `trainer` overrides a method that could add the `prompt` column to the dataset rows."""
    owners = [trainer, *type(trainer).__mro__]
    return bool(_find_overrides(owners, SAMPLING_METHOD, "_prepare_inputs", "get_train_dataloader"))


class Overrides(NamedTuple):
    """The overridden methods. A *mixin* is a class between the adapter and TRL's in the MRO, or a patch of TRL's."""

    loss_methods: list[str]  # these receive TRL's own micro-batches, and may change them
    logprob_methods: list[str]  # with these, TRL's loss cannot take precomputed log-probs and masks
    has_logprob_mixin: bool
    has_sampling_mixin: bool

    @classmethod
    def from_trainer(cls, trainer: GRPOTrainer, adapter_class: type) -> "Overrides":
        owners = [trainer, *type(trainer).__mro__]
        mixins = owners[owners.index(adapter_class) + 1 :]
        return cls(
            _find_overrides(owners, *MICRO_BATCH_METHODS),
            _find_overrides(mixins, LOSS_METHOD) + _find_overrides(owners, LOGPROB_METHOD, "get_high_entropy_mask"),
            bool(_find_overrides(mixins, LOGPROB_METHOD)),
            bool(_find_overrides(mixins, SAMPLING_METHOD)),
        )

    def describe_disabled_optimizations(self) -> str:
        """Return one line that names each overridden method and the optimizations that it disables."""
        effects = [
            (
                self.loss_methods,
                "regrouping sequences across micro-batches and ranks, skipping the backward of zero-variance groups "
                "and, unless `activation_memory_gb` is set, selective activation checkpointing",
            ),
            (self.logprob_methods, "the reuse of log-probs in TRL's loss, which costs a second forward"),
            ([LOGPROB_METHOD] * self.has_logprob_mixin, "sequence packing and the tiled output layer"),
        ]
        return " ".join(f"Overriding `{'`, `'.join(names)}` disables {effect}." for names, effect in effects if names)
