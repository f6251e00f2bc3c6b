"""`trl-entropy train`: loading prompts from files, directories and mixtures."""

import json
import random
from pathlib import Path

import datasets
import pytest
import yaml
from transformers import GPT2Config, MambaConfig, Qwen2Config

from trl_entropy.cli import main
from trl_entropy.cli.prompt_validator import get_context_length
from trl_entropy.cli.prompts import load_prompt_datasets
from trl_entropy.cli.reward_functions import load_rewards
from trl_entropy.cli.train import prepare_datasets

from ..support.commands import parse_arguments

ROWS = [
    {"prompt": "Bond's number, in digits?", "solution": "007"},
    {"prompt": "日本の首都は\n🙂", "solution": "NA"},
    {"prompt": "a\u2028b; c", "solution": "1.50"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,solution\n"Bond\'s number, in digits?",007\n"日本の首都は\n🙂",NA\na\u2028b; c,1.50\n'
SEMICOLON_CSV = 'prompt;solution\nBond\'s number, in digits?;007\n"日本の首都は\n🙂";NA\n"a\u2028b; c";1.50\n'


def write_config_flags(**options):
    """Write `options` to a config and return its flags. The model is missing, so data must be validated first."""
    defaults = {"model_name_or_path": "./absent", "reward_funcs": ["length_reward"], "use_cpu": True}
    Path("run.yaml").write_text(yaml.safe_dump(defaults | options))
    return ["--config", "run.yaml"]


def load_prompt_rows(**options):
    return [
        None if dataset is None else list(dataset)
        for dataset in load_prompt_datasets(parse_arguments(write_config_flags(**options)))
    ]


@pytest.fixture
def load_trainer_rows(model_path):
    """A function that returns the training and evaluation rows that the trainer receives for given options."""

    def load_rows(**options):
        args = parse_arguments(write_config_flags(model_name_or_path=model_path, max_steps=1, **options))
        return [None if dataset is None else list(dataset) for dataset in prepare_datasets(args, load_rewards(args))]

    return load_rows


def write_answers(path, literals, column="answer"):
    Path(path).write_text("".join(f'{{"prompt": "q", "{column}": {literal}}}\n' for literal in literals))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n \r\n")),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace(",s", ", s").replace('",', '", ').replace(",1", ", 1")),
        ("a.CSV", "\ufeff\r\n" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", SEMICOLON_CSV),
        ("a.csv", CSV.replace("prompt,solution", "Prompt,SOLUTION")),
        ("a.csv", "Prompt\n" + CSV + "prompt,solution\n"),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.csv", "My prompts, second try\n\n" + SEMICOLON_CSV),
        ("a.tsv", SEMICOLON_CSV.replace(";0", "\t0").replace(";s", "\ts").replace('";', '"\t')),
    ],
    ids=[
        "jsonl",
        "jsonl-windows",
        "json-lines",
        "json",
        "csv",
        "padded",
        "csv-windows",
        "semicolons",
        "capitals",
        "title-and-repeat",
        "jsonl-array",
        "title",
        "tabs",
    ],
)
def test_every_file_format_gives_same_rows(name, text):
    Path(name).write_bytes(text.encode())
    assert load_prompt_rows(dataset_name=name) == [ROWS, None]


def test_parquet_loads_with_and_without_streaming():
    datasets.Dataset.from_list(ROWS).to_parquet("a.parquet")
    assert load_prompt_rows(dataset_name="a.parquet")[0] == ROWS
    stream, _ = load_prompt_datasets(
        parse_arguments(write_config_flags(dataset_name="a.parquet", dataset_streaming=True, max_steps=1))
    )
    assert isinstance(stream, datasets.IterableDataset)
    assert list(stream) == ROWS


def test_directory_splits_are_inferred_from_file_names():
    Path("data").mkdir()
    Path("data/train.csv").write_bytes(CSV.encode())
    Path("data/test.csv").write_text("prompt,solution\nheld out,010\n")
    assert load_prompt_rows(dataset_name="data", eval_strategy="epoch") == [
        ROWS,
        [{"prompt": "held out", "solution": "010"}],
    ]


def test_mixture_preserves_strings_and_has_deterministic_test_split():
    Path("a.csv").write_text("prompt,solution\n" + "".join(f"q{i},00{i}\n" for i in range(9)))
    Path("b.jsonl").write_bytes(JSONL.encode())
    entries = [{"path": "csv", "data_files": "a.csv", "split": "train[:8]"}, {"path": "b.jsonl"}]
    train, test = load_prompt_rows(datasets=entries, test_split_size=4, eval_strategy="epoch")
    assert len(test) == 4
    assert sorted(row["solution"] for row in train + test) == [*(f"00{i}" for i in range(8)), "007", "1.50", "NA"]
    assert load_prompt_rows(datasets=entries, test_split_size=4, eval_strategy="epoch") == [train, test]


@pytest.mark.parametrize("streaming", [False, True])
def test_prompt_as_chat_wraps_prompt_column_in_user_turn(streaming):
    Path("a.csv").write_text("prompt,question\nunused,Why?\n")
    options = {"prompt_column": "question", "prompt_as_chat": True, "dataset_streaming": streaming, "max_steps": 1}
    (row,), _ = load_prompt_rows(dataset_name="a.csv", **options)
    assert row == {"question": "Why?", "prompt": [{"role": "user", "content": "Why?"}]}


def test_csv_cell_keeps_whitespace():
    Path("a.csv").write_text("prompt,answer\n    return, Paris \n")
    assert load_prompt_rows(dataset_name="a.csv")[0] == [{"prompt": "    return", "answer": " Paris "}]


@pytest.mark.parametrize(
    "source",
    [
        {"dataset_name": "a.jsonl"},
        {"dataset_name": "a.jsonl", "dataset_streaming": True},
        {"datasets": [{"path": "a.jsonl"}]},
    ],
    ids=["file", "stream", "mixture"],
)
def test_json_values_keep_types_and_precision(load_trainer_rows, source):
    generator = random.Random(0)
    columns = {
        "int_and_float": [7, 2.5, None],
        "huge": [2**70, -(2**63) - 1, 1],
        "too_long_for_a_float": [2**53 + 1, 0.5, 1],
        "digits": [generator.random(), generator.random() * 1e-300, 3],
        "floats": [0.1, 7.0, 1e-5],
        "bool_and_int": [True, 1, 0],
        "lists": [[7, 2.5], [], [1, "a"]],
        "nested": [{"truth": 7}, {"truth": "1/2"}, {"truth": 2.5}],
        "dates": ["2020-01-01", "2020-01-02", "2020-01-03"],
        "prompt": ["a", "b", "c"],
    }
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    loaded, _ = load_trainer_rows(**source)
    assert json.dumps(loaded, sort_keys=True) == json.dumps(rows, sort_keys=True)  # as text, since 7 == 7.0


def test_numbers_in_string_column_keep_their_literals():
    literals = ["0.00001", "1.50", "1E3", "7", str(2**70), "true"]
    write_answers("a.jsonl", [*literals, '"1/2"', "null"])
    assert [row["answer"] for row in load_prompt_rows(dataset_name="a.jsonl")[0]] == [*literals, "1/2", None]


def test_column_type_is_consistent_across_splits_and_mixtures(load_trainer_rows):
    Path("data").mkdir()
    write_answers("data/train.json", ["7", '"1/2"'])
    write_answers("data/test.json", ["2.50"])
    _, test = load_trainer_rows(dataset_name="data", eval_strategy="epoch")
    assert test[0]["answer"] == "2.50"
    write_answers("integers.jsonl", ["7"])
    train, _ = load_trainer_rows(datasets=[{"path": "integers.jsonl"}, {"path": "data/test.json"}])
    assert [repr(row["answer"]) for row in train] == ["7", "2.5"]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("literals", [["7", "8"], ["7", "2.5", str(2**70)], ["0.00001", "2.5"], ["null", "7"]])
def test_numeric_solutions_become_strings_for_accuracy_reward(load_trainer_rows, literals, streaming):
    write_answers("a.jsonl", literals, column="solution")
    options = {"prompt_as_chat": True, "dataset_streaming": streaming, "reward_funcs": "accuracy_reward"}
    rows, _ = load_trainer_rows(dataset_name="a.jsonl", **options)
    assert [row["solution"] or "null" for row in rows] == literals


def test_float32_solutions_are_formatted_without_extra_digits(load_trainer_rows):
    dataset = datasets.Dataset.from_dict({"prompt": ["q", "q"], "solution": [0.1, 1e-7]})
    dataset.cast_column("solution", datasets.Value("float32")).to_parquet("a[1].parquet")
    rows, _ = load_trainer_rows(dataset_name="a[1].parquet", prompt_as_chat=True, reward_funcs="accuracy_reward")
    assert [row["solution"] for row in rows] == ["0.1", "0.0000001"]


@pytest.mark.parametrize("options", [{}, {"prompt_as_chat": True}, {"dataset_streaming": True}])
def test_prompt_that_fills_context_is_rejected(load_trainer_rows, options):
    Path("a.csv").write_text("prompt\nshort\n" + "é" * 16_384)
    with pytest.raises(ValueError, match=r"row 2 of the `train` split has 32,768 tokens.* allows 32,768"):
        load_trainer_rows(dataset_name="a.csv", **options)


def test_context_limit_applies_to_evaluation_and_respects_overrides(load_trainer_rows, caplog):
    Path("data").mkdir()
    Path("data/train.csv").write_text("prompt\nshort")
    Path("data/test.csv").write_text("prompt\n" + "a" * 100)
    options = {"dataset_name": "data", "eval_strategy": "epoch", "max_completion_length": 8}
    with pytest.raises(ValueError, match=r"`test` split has 100 tokens.* allows 64"):
        load_trainer_rows(**options, model_init_kwargs={"max_position_embeddings": 64})
    with pytest.raises(ValueError, match="`vllm_max_model_length` allows 50"):
        load_trainer_rows(**options, use_vllm=True, vllm_mode="colocate", vllm_max_model_length=50)
    load_trainer_rows(**options, model_init_kwargs={"max_position_embeddings": 108})
    assert "would exceed it" not in caplog.text
    load_trainer_rows(**options, model_init_kwargs={"max_position_embeddings": 107})
    assert "would exceed it" in caplog.text


def test_get_context_length_handles_yarn_gpt2_and_mamba():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768, "rope_theta": 1e6}
    assert get_context_length(Qwen2Config(max_position_embeddings=32_768, rope_parameters=yarn)) == 131_072
    assert get_context_length(GPT2Config()) == 1024
    assert get_context_length(MambaConfig()) is None


def make_nested_row(depth):
    return b'{"prompt": "q", "a": ' + b"[" * (depth - 1) + b"[1]" + b"]" * (depth - 1) + b"}"


def test_row_at_max_nesting_depth_loads():
    Path("a.jsonl").write_bytes(make_nested_row(31))
    assert load_prompt_rows(datasets=[{"path": "a.jsonl"}])[0] == [json.loads(make_nested_row(31))]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", b"question;answer\nq;1", {}, "columns are: question, answer. Set `prompt_column`"),
        ("a.jsonl", b'{"question": "q", "answer": 1}', {}, "columns are: question, answer. Set `prompt_column`"),
        ("a.csv", b"prompt,answer\nq,1\n  ,2", {}, "row 2 of the `train` split is empty"),
        ("a.jsonl", b'{"prompt": "q"}\n{"other": 1}', {}, "row 2 of the `train` split is empty"),
        ("a.jsonl", b'{"prompt": [{"role": "user", "content": ""}]}', {}, "row 1 of the `train` split is empty"),
        ("a.jsonl", b'{"prompt": 3}', {}, "neither text nor a list of messages"),
        ("a.jsonl", b'{"prompt": "q"}\n{"prompt": [{"role": "user"}]}', {}, "one value type per column"),
        ("a.jsonl", b'{"prompt": "q"}\n\n{"prompt": "cut', {}, "a.jsonl, line 3"),
        pytest.param("a.jsonl", make_nested_row(5000), {}, "line 1 nests lists or objects too deeply", id="5000 deep"),
        pytest.param("a.json", b"[%s]" % make_nested_row(32), {}, "The limit is 32 levels", id="33 deep"),
        ("a.jsonl", b'{"prompt": "q", "a": {"b": 1, "b": 2}}', {}, "a.jsonl, line 1: an object sets `b` twice"),
        ("a.jsonl", rb'{"prompt": "cut \ud83d"}', {}, r"unpaired \u surrogate"),
        ("a.json", b'[{"prompt": "q"},\n{"prompt": }]', {}, "a.json, line 2, column 12"),
        ("a.csv", b"prompt,answer\none, two,3", {}, "line 2 has 3 cells, but the header has 2"),
        ("a.csv", b"title\n\nprompt,answer\nq,1\nq", {}, "line 5 has 1 cells"),
        ("a.csv", b'prompt,answer\n"open,3\nq,4', {}, "Close each quote"),
        ("a.csv", b"prompt,prompt\nq,r", {}, "two columns named `prompt`"),
        ("a.csv", b"prompt\ncaf\xe9", {}, "Save it as UTF-8"),
        ("a.csv", b"prompt\n", {}, "has no rows"),
        ("a.csv", b"", {}, "is empty"),
        ("a.xlsx", b"", {}, "Save it as a .jsonl"),
        ("a.parquet", b"prompt\nq", {}, "Cannot load the dataset"),
        ("a.csv", b"prompt\nq", {"dataset_name": "b.csv"}, "no data file or directory b.csv"),
        ("a.csv", b"prompt\nq", {"eval_strategy": "epoch"}, "no `test` split, only: train"),
        ("a.csv", b"prompt\nq", {"num_generations": 2}, "needs 4 prompts, but the dataset has 1"),
        ("a.csv", b"prompt\nq", {"dataset_streaming": True}, "Set `max_steps`"),
        ("a.csv", b"prompt\nq", {"reward_funcs": None}, "No reward is set"),
        ("a.csv", b"prompt\nq", {"reward_funcs": "accuracy_reward"}, "needs a `solution` column"),
        ("a.csv", b"prompt,solution\nq,1", {"reward_funcs": "accuracy_reward"}, "Set `prompt_as_chat: true`"),
        ("a.csv", b"prompt\nq", {}, "Check `model_name_or_path`"),
    ],
)
def test_invalid_dataset_exits_with_short_error(capsys, name, content, options, message):
    Path(name).write_bytes(content)
    assert main(["train", *write_config_flags(**{"dataset_name": name} | options)]) == 2
    error = capsys.readouterr().err.partition("trl-entropy: error: ")[2]
    assert message in error
    assert len(error) < 400
