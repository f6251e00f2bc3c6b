"""Loads the configured dataset splits: the built-in task, a file, a directory, a Hub dataset or a mixture."""

import glob
import io
import logging
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, IterableDataset
from datasets.exceptions import DatasetsError
from pyarrow import ArrowException
from trl import get_dataset
from trl.scripts.utils import DatasetConfig

from .. import sentence_task
from .arguments import Arguments
from .columns import AnyDataset, build_datasets
from .data_files import TEXT_SUFFIXES, read_rows
from .errors import UserError, reraise_as_user_error

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")


def load_splits(args: Arguments) -> dict[str, AnyDataset]:
    """Load the dataset that `args` specifies, and return its splits by name, with `test_split_size` applied."""
    script, mixture = args.script, args.mixture
    option = "datasets" if mixture.datasets else "dataset_name"
    prefix = f"Cannot load the dataset. Check `{option}`:"
    with reraise_as_user_error(OSError, ValueError, DatasetsError, ArrowException, prefix=prefix):
        if mixture.datasets:
            entries = _resolve_mixture_entries(mixture.datasets, script.prompt_column)
            splits = dict(get_dataset(replace(mixture, datasets=entries, test_split_size=None)))
        elif script.dataset_name:
            splits = _load_named_dataset(args)
        else:
            splits = dict(sentence_task.load_dataset())
    if mixture.test_split_size is not None:
        splits |= _create_test_split(splits, args)
    return splits


def get_split(splits: dict[str, AnyDataset], name: str, remedy: str) -> AnyDataset:
    """Return `splits[name]`, or raise a `UserError` that lists the splits and ends with `remedy`."""
    if name not in splits:
        raise UserError(f"The dataset has no `{name}` split, only: {', '.join(splits)}. {remedy}")
    return splits[name]


def _create_test_split(splits: dict[str, AnyDataset], args: Arguments) -> dict[str, AnyDataset]:
    """Return new train and test splits, cut from the train split, or `{}` if `splits` already has a test split.

    The run's `seed` selects the rows, so every rank and every resumed run gets the same split.
    """
    train_name, test_name = args.script.dataset_train_split, args.script.dataset_test_split
    size = args.mixture.test_split_size
    if test_name in splits:
        logger.warning("`test_split_size` has no effect, because the dataset has a `%s` split.", test_name)
        return {}
    dataset = get_split(splits, train_name, "Set `dataset_train_split`.")
    if isinstance(dataset, IterableDataset):
        raise UserError("A streaming dataset cannot be split. Remove `test_split_size`, or disable streaming.")
    with reraise_as_user_error(ValueError, prefix="Check `test_split_size`:"):
        parts = dataset.train_test_split(test_size=int(size) if size >= 1 else size, seed=args.training.seed)
    return {train_name: parts["train"], test_name: parts["test"]}


def _load_named_dataset(args: Arguments) -> dict[str, AnyDataset]:
    """Load the splits of `dataset_name`: local text files with `read_rows`, and anything else with `load_dataset`."""
    script = args.script
    source = DatasetConfig(script.dataset_name, name=script.dataset_config)
    files = _find_local_text_files(source)
    if not files:
        return dict(datasets.load_dataset(**_get_load_kwargs(source), streaming=script.dataset_streaming))
    splits = dict(zip(files, _read_file_groups(list(files.values()), script.prompt_column), strict=True))
    return {name: split.to_iterable_dataset() for name, split in splits.items()} if script.dataset_streaming else splits


def _get_load_kwargs(source: DatasetConfig) -> dict[str, Any]:
    """Return the `load_dataset` keyword arguments for `source`. A path to a single file is loaded as Parquet."""
    path = Path(source.path).expanduser()
    if path.is_file():
        return {"path": "parquet", "data_files": glob.escape(str(path))}
    return {
        "path": str(path) if path.is_dir() else source.path,
        "name": source.name,
        "data_dir": source.data_dir,
        "data_files": source.data_files,
    }


def _find_local_text_files(source: DatasetConfig) -> dict[str, list[Path]]:
    """Return the files of each split of `source` if all are local JSON or CSV files, and otherwise `{}`."""
    path = Path(source.path).expanduser()
    suffix = path.suffix.lower()
    if path.is_file():
        if suffix not in _FILE_SUFFIXES:
            raise UserError(f"Cannot read {path}. Save it as a .jsonl, .json, .csv, .tsv or .parquet file.")
        if source.name or source.data_dir or source.data_files:
            raise UserError(f"{path} is one file, so it takes no `dataset_config`, `name`, `data_dir` or `data_files`.")
        return {"train": [path]} if suffix in TEXT_SUFFIXES else {}
    if not path.is_dir() and (suffix in _FILE_SUFFIXES or source.path.startswith((".", "/", "~"))):
        raise UserError(f"There is no data file or directory {path}. Relative paths start at {Path.cwd()}.")
    if not path.is_dir() and source.path not in ("csv", "json"):
        return {}
    builder = datasets.load_dataset_builder(**_get_load_kwargs(source))
    files = {str(split): list(map(Path, names)) for split, names in (builder.config.data_files or {}).items()}
    is_text = [file.suffix.lower() in TEXT_SUFFIXES and file.is_file() for paths in files.values() for file in paths]
    # `field` selects the key of a JSON document that contains the rows, which only `datasets` supports.
    return files if all(is_text) and not getattr(builder.config, "field", None) else {}


def _read_file_groups(file_groups: list[list[Path]], prompt_column: str) -> list[Dataset]:
    """Read each of `file_groups` into one dataset, with matching column types."""
    tables = [[row for path in paths for row in read_rows(path, prompt_column)] for paths in file_groups]
    names = ", ".join(str(paths[0]) for paths in file_groups)
    with (
        reraise_as_user_error(ArrowException, OverflowError, prefix=f"In {names}, use one value type per column:"),
        reraise_as_user_error(UnicodeEncodeError, prefix=f"In {names}, remove the unpaired \\u surrogate:"),
    ):
        return build_datasets(tables, prompt_column)


def _resolve_mixture_entries(entries: list[DatasetConfig], prompt_column: str) -> list[DatasetConfig]:
    """Return `entries` with local text files replaced by Parquet copies, because TRL loads them with `load_dataset`."""
    files = {index: paths for index, entry in enumerate(entries) if (paths := _find_entry_files(entry))}
    tables = dict(zip(files, _read_file_groups(list(files.values()), prompt_column), strict=True))
    return [
        _cache_as_parquet(entry, tables[index]) if index in tables else replace(entry, **_get_load_kwargs(entry))
        for index, entry in enumerate(entries)
    ]


def _find_entry_files(entry: DatasetConfig) -> list[Path]:
    """Return the local text files of the split that `entry` selects, or `[]` for any other source."""
    files = _find_local_text_files(entry)
    split = _get_split_name(entry)
    if files and split not in files:
        raise UserError(f"{entry.path} has no `{split}` split, only: {', '.join(files)}. Set its `split`.")
    return files.get(split, [])


def _get_split_name(entry: DatasetConfig) -> str:
    """Return `entry.split` without its slice: `train` for `train[:8]`."""
    return entry.split.partition("[")[0]


def _cache_as_parquet(entry: DatasetConfig, dataset: Dataset) -> DatasetConfig:
    """Write `dataset` to the datasets cache as Parquet, and return a copy of `entry` that points to that file."""
    content = io.BytesIO()
    dataset.to_parquet(content)
    cache_file = Path(
        datasets.config.HF_DATASETS_CACHE, "trl_entropy", f"{sha256(content.getvalue()).hexdigest()}.parquet"
    )
    if not cache_file.exists() or cache_file.stat().st_size != content.getbuffer().nbytes:
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_bytes(content.getvalue())
    return replace(
        entry, path="parquet", name=None, data_dir=None, data_files={_get_split_name(entry): str(cache_file)}
    )
