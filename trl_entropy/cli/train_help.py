"""Formats `train --help`. Options are parsed from the dataclasses' source, because importing them loads torch."""

import ast
import textwrap
from collections.abc import Iterator
from pathlib import Path

_HEADER = """\
usage: trl-entropy train [--config FILE.yaml] [--OPTION VALUE ...]

Train with GRPO. Every option is both a flag and a key of the YAML file; flags take precedence.
With no model and no dataset, it trains the built-in sentence task into runs/sentence.

model, data and rewards:
  --model_name_or_path
      A model on the Hub, or a local directory.
  --dataset_name
      A dataset on the Hub, a local directory, or a .jsonl, .csv, .tsv or .parquet file.
  --reward_funcs
      One or more of accuracy_reward, reasoning_accuracy_reward, think_format_reward,
      get_soft_overlong_punishment, length_reward, sentence_reward, or an import path
      such as my_rewards.exact_match.
  --resume_from_checkpoint
      A checkpoint directory, or true for the last one in output_dir."""

_FOOTER = """
Every other option of `trl grpo` works too (GRPOConfig, LoRA, quantization, dataset
mixtures, the launcher). To list them, run: trl grpo --help"""


def format_train_help() -> str:
    directory = Path(__file__).parent
    script_help = _format_option_help(directory / "arguments.py", "ScriptArguments")
    entropy_help = _format_option_help(directory.parent / "config.py", "EntropyGRPOConfig")
    return "\n".join([_HEADER, *script_help, "\nentropy options:", *entropy_help, _FOOTER])


def _format_option_help(source_file: Path, class_name: str) -> Iterator[str]:
    """Yield help lines for each `HfArg(default=..., help=...)` of `class_name` in `source_file`."""
    module = ast.parse(source_file.read_bytes())
    (body,) = (node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == class_name)
    for node in body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call):
            keywords = {keyword.arg: keyword.value for keyword in node.value.keywords}
            yield f"  --{ast.unparse(node.target)} (default: {ast.unparse(keywords['default'])})"
            text = ast.literal_eval(keywords["help"]).replace("%%", "%")
            yield textwrap.indent(textwrap.fill(text, 82), " " * 6)
