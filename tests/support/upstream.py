"""Helpers that compare `EntropyGRPOTrainer` with upstream `GRPOTrainer` on the same run."""

from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOTrainer

from .models import make_tiny_model
from .training import compute_max_relative_error, make_rollouts, make_trainer, train_and_record_gradients


class EventCallback(TrainerCallback):
    """Calls `action(global_step)` on each `event=action` keyword's event, such as `step_begin`."""

    def __init__(self, **actions):
        for event, action in actions.items():
            setattr(
                self, f"on_{event}", lambda args, state, control, action=action, **_: action(state.global_step) and None
            )


def set_attributes_at_step(trainer, step, **values):
    """Set `values` on `trainer` when a step begins at `global_step == step`. `args__delta` means `args.delta`."""

    def set_attributes(global_step):
        for path, value in values.items() if global_step == step else ():
            owner, _, name = path.rpartition("__")
            setattr(getattr(trainer, owner) if owner else trainer, name, value)

    trainer.add_callback(EventCallback(step_begin=set_attributes))


def override_in_subclass(trainer, **methods):
    """Override `methods` in a subclass of `trainer`. Each receives the bound overridden method instead of `self`."""
    return _insert_override_class(trainer, methods, lambda override_class: (override_class, type(trainer)))


def override_in_mixin(trainer, **methods):
    """Override `methods` like `override_in_subclass`, in a class that directly precedes `GRPOTrainer` in the MRO."""
    return _insert_override_class(
        trainer,
        methods,
        lambda override_class: (override_class,) if type(trainer) is GRPOTrainer else (type(trainer), override_class),
    )


def _insert_override_class(trainer, methods, get_bases):
    def make_override(name):
        return lambda self, *args, **kwargs: methods[name](getattr(super(override_class, self), name), *args, **kwargs)

    override_class = type("Overrides", (GRPOTrainer,), {name: make_override(name) for name in methods})
    trainer.__class__ = type("Subclass", get_bases(override_class), {})
    return trainer


def make_lora_config():
    """Return a LoRA config with nonzero B matrices, so that the policy differs from the reference policy."""
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)


def assert_matches_upstream(
    output_directory, prepare=lambda trainer: None, rollouts=None, run=train_and_record_gradients, **options
):
    """Assert that both trainers give the same gradients at every step, after `prepare(trainer)`.

    Returns:
        The `EntropyGRPOTrainer` and the `GRPOTrainer`.
    """
    trainers, runs = [], []
    for is_upstream in (False, True):
        trainer_options = {"learning_rate": 0.02} | options
        trainers.append(
            make_trainer(
                make_tiny_model(), rollouts or make_rollouts(), output_directory, is_upstream, **trainer_options
            )
        )
        prepare(trainers[-1])
        runs.append(run(trainers[-1]))
    assert max(compute_max_relative_error(*pair) for pair in zip(*runs, strict=True)) < 1e-4
    return trainers
