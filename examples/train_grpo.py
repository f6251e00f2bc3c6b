"""GRPO on the sentence task. Coming from TRL, the two class names are all that changes.

python examples/train_grpo.py                               # reward rises to 1, entropy falls from about 3 nats
python examples/train_grpo.py --config configs/target.yaml  # entropy is held at half its start
"""

from transformers import PrinterCallback
from trl import TrlParser

from trl_entropy import EntropyGRPOConfig, EntropyGRPOTrainer, sentence_task  # from trl import GRPOConfig, GRPOTrainer
from trl_entropy.cli.progress import EntropyProgress
from trl_entropy.hardware import device_settings

parser = TrlParser(EntropyGRPOConfig)
parser.set_defaults(**sentence_task.SETTINGS, **device_settings())
parser.set_defaults(output_dir="runs/plain", save_strategy="no", disable_tqdm=True)
(config,) = parser.parse_args_and_config()

trainer = EntropyGRPOTrainer(
    model=sentence_task.MODEL,
    reward_funcs=sentence_task.sentence_reward,
    args=config,
    train_dataset=sentence_task.load_dataset()["train"],
    callbacks=[EntropyProgress()],  # a line of entropy and reward for each step
)
trainer.remove_callback(PrinterCallback)
trainer.train()
