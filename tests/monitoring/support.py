"""Helpers shared by the tests of monitoring and of the methods."""

from transformers import TrainerCallback

from trl_entropy.monitoring import runlog

from ..support.models import make_tiny_model


def read_records(output_dir, *kinds):
    return [record for record in runlog.read(output_dir / runlog.FILE_NAME) if record["kind"] in kinds]


def make_low_entropy_model(likely_tokens=(2, 3, 4), **config):
    """Return a model that mostly samples `likely_tokens` for any prompt: by default 1.5 nats, of a maximum of 4.6."""
    model = make_tiny_model("phi", initializer_range=0.05, **config)
    model.lm_head.bias.data[:] = 0
    model.lm_head.bias.data[list(likely_tokens)] = 6
    return model


class RunAfterStep(TrainerCallback):
    """Calls `actions[step]()` after each optimizer step that is a key of `actions`."""

    def __init__(self, actions):
        self.actions = actions

    def on_step_end(self, args, state, control, **_):
        self.actions.get(state.global_step, lambda: None)()
