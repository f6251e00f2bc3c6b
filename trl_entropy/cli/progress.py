"""Displays entropy and reward during training, instead of transformers' printout of every logged metric."""

import sys
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

_DISPLAYED_METRICS = ("entropy", "reward", "eval_entropy", "eval_reward")


class EntropyProgress(TrainerCallback):
    """Displays a progress bar on a terminal. Otherwise, or with `disable_tqdm`, prints one line per logged step."""

    progress_bar: tqdm | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and not args.disable_tqdm and sys.stderr.isatty() and sys.stdout.isatty():
            self.progress_bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.progress_bar is not None:
            self.progress_bar.update(state.global_step - self.progress_bar.n)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        metrics = {key: logs[key] for key in _DISPLAYED_METRICS if logs.get(key) is not None}
        if pass_at_k_keys := [key for key in logs if key.startswith("eval_pass@") and key != "eval_pass@1"]:
            largest_k_key = max(pass_at_k_keys, key=lambda key: int(key.removeprefix("eval_pass@")))
            metrics[largest_k_key] = logs[largest_k_key]
        if not metrics or not state.is_world_process_zero:
            return
        text = "  ".join(f"{key} {value:.4g}" for key, value in metrics.items())
        if self.progress_bar is not None and metrics.keys() & {"entropy", "reward"}:
            self.progress_bar.set_postfix_str(text)
        else:
            tqdm.write(f"step {state.global_step}/{state.max_steps}  {text}")
            sys.stdout.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()
            self.progress_bar = None
