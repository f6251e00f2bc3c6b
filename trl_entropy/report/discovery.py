"""Find the file that stores each run, and derive unique run names."""

from pathlib import Path

from ..checkpoint import discovery
from ..checkpoint.files import TRAINER_STATE_FILE
from ..monitoring import runlog


def _find_latest_run_file(output_dir: Path) -> Path | None:
    """Return the run log or trainer state of the latest run in `output_dir`, if there is one."""
    states, log_path = discovery.list_trainer_states(output_dir), output_dir / runlog.FILE_NAME
    run_id = next((saved.run_id for saved in states if saved.run_id), None)
    if log_path.is_file():  # only upstream TRL leaves an earlier run's log behind when it reuses the directory
        states = [saved for saved in states if saved.is_from_upstream]
        headers = [record for record in runlog.read(log_path) if record["kind"] == "run"] if states else []
        run_id = headers[-1].get("stamp") if headers else None
    state_paths = (saved.path / TRAINER_STATE_FILE for saved in states if not discovery.predates_run(saved, run_id))
    return next((path for path in (*state_paths, log_path, output_dir / TRAINER_STATE_FILE) if path.is_file()), None)


def find_run_files(path: Path) -> list[Path]:
    """Return the file of the run at `path` or, if it is not a run, the files of the runs in its subdirectories."""
    if not path.exists():
        raise ValueError(f"{path} does not exist. Pass the output_dir of a training run.")
    if not path.is_dir():
        if path.suffix not in (".json", ".jsonl"):
            raise ValueError(
                f"{path} is not a run. Pass an output_dir, a {runlog.FILE_NAME} or a {TRAINER_STATE_FILE}."
            )
        return [path]
    if file := _find_latest_run_file(path):
        return [file]
    if files := [file for child in sorted(path.iterdir()) if child.is_dir() and (file := _find_latest_run_file(child))]:
        return files
    remedy = "Pass the output_dir of a training run; an upstream TRL run needs a saved checkpoint."
    raise ValueError(f"{path} is not a run: it has no {runlog.FILE_NAME} or {TRAINER_STATE_FILE}. {remedy}")


def derive_run_names(files: list[Path]) -> list[str]:
    """Name the run in each of `files` by the shortest suffix of its output directory that is unique."""
    roots = [file.parent if file.name in (runlog.FILE_NAME, TRAINER_STATE_FILE) else file for file in files]
    roots = [root.parent if root.name.startswith("checkpoint-") else root for root in roots]
    all_parts = [(root if roots.count(root) == 1 else file).parts for root, file in zip(roots, files, strict=True)]
    names = []
    for parts in all_parts:
        length = 1
        while sum(other[-length:] == parts[-length:] for other in all_parts) > 1:
            length += 1
        names.append(str(Path(*parts[-length:])))
    return names
