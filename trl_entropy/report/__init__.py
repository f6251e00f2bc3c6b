"""Report on training runs as one offline HTML page or as JSON. This package imports neither torch nor TRL."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .analysis import analyze_runs
from .loading import load_runs
from .page import render_page
from .summary import serialize_analysis

__all__ = ["summarize", "write_report"]


def write_report(runs: Sequence[str | Path], output: str | Path, json_output: str | Path | None = None) -> Path:
    """Write the HTML report on `runs`.

    Args:
        runs: For each run, its `output_dir`, `_entropy_log.jsonl` or `trainer_state.json`. A directory of output
            directories selects all of them.
        output: Path of the HTML file.
        json_output: Path of a JSON file that receives the result of `summarize`.

    Returns:
        The path of the HTML file.

    Raises:
        ValueError: If a run cannot be read or an output cannot be written.
    """
    output = Path(output).expanduser()
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The output {output} is not an HTML file name. Use a name such as report.html.")
    json_path = None if json_output is None else _validate_json_path(Path(json_output).expanduser())
    analysis = analyze_runs(load_runs(runs))
    _write_file(output, render_page(analysis))
    if json_path:
        _write_file(json_path, json.dumps(serialize_analysis(analysis), indent=1, allow_nan=False) + "\n")
    return output


def summarize(runs: Sequence[str | Path]) -> dict[str, Any]:
    """Compute the report's figures without writing a file.

    Args:
        runs: As for `write_report`.

    Returns:
        The headline, comparisons, held-out results and verdicts as JSON values, in the format of docs/report.md.
    """
    return serialize_analysis(analyze_runs(load_runs(runs)))


def _validate_json_path(path: Path) -> Path:
    """Return `path` unless writing it would overwrite a file that is not a report, such as a run's `config.json`."""
    if path.suffix.lower() != ".json":
        raise ValueError(f"The output {path} is not a JSON file name. Use a name such as report.json.")
    try:
        existing = path.read_bytes() if path.is_file() else b""
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another output path.") from error
    if existing and b'"headline":' not in existing[:100]:
        raise ValueError(f"{path} exists and is not a report's JSON. Choose another path, or delete that file.")
    return path


def _write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Model text may contain a lone surrogate, which UTF-8 cannot encode.
        path.write_text(text, encoding="utf-8", errors="xmlcharrefreplace")
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another output path.") from error
