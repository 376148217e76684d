"""`hf-contrastive sweep`."""

from argparse import Namespace
from itertools import product
from pathlib import Path
from typing import Any

from ..cache import compute_digest
from ..errors import ContrastiveError, TrainingFailed, create_option_error
from ..evaluation import charts
from ..log import logger
from ..output.directories import lock_directory, stage_directory
from ..readers.values import to_list
from ..schema.canonical import iterate_tables
from ..sweep import SweepState, run_trial
from .job import create_config, create_trainer
from .job_data import JobData
from .job_parser import JobParser
from .output_directory import check_model_files, reject_existing_model

# These determine the evaluation data, which must be the same in every trial.
_DATA_FLAGS = ("eval_data", "eval_split", "train_data", "train_split", "hold_out", "data_config", "header", "encoding")


def main(argv: list[str]) -> None:
    parser = JobParser("sweep")
    options = parser.parse_job(argv)
    grid = _parse_grid(options.grid or ["temperature=0.01,0.05,0.1"])
    if conflicts := [name for name in grid if any(argument.partition("=")[0] == f"--{name}" for argument in argv)]:
        parser.error(f"--{conflicts[0]} is also in --grid. Remove one of them")
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    jobs = [parser.parse_job(argv + [f"--{name}={value}" for name, value in point.items()]) for point in points]
    # Validate the options of every trial before the first one trains.
    configs = [create_config(job, compare_with_base=True) for job in jobs]
    if configs[0].world_size > 1 or not options.compare_with_base:
        raise ContrastiveError("sweep requires a single process, with no launcher, and --compare_with_base true.")
    if any(config.push_to_hub for config in configs):
        raise ContrastiveError("--push_to_hub would upload every trial. Run `hf-contrastive push` on the best model.")
    directory, data = Path(configs[0].output_dir), JobData(options)
    if not any({"positive", "label"} & set(dataset.column_names) for dataset in data.evaluation.values()):
        raise ContrastiveError("sweep needs evaluation data with positives or labels to rank trials. Pass --eval_data.")

    fingerprint, overwrite = _compute_fingerprint(options, grid, data), options.overwrite_output_dir
    with lock_directory(directory, "command"):
        state = SweepState(directory, fingerprint, _find_model_directories(jobs))
        if state.best_directory.exists():
            with lock_directory(state.best_directory, "command"):
                if not (overwrite or state.path.exists()):
                    reject_existing_model(state.best_directory, ", or add --overwrite_output_dir")
                check_model_files(state.best_directory, state.inputs, overwrite)
        state.load_trials(overwrite)
        for point, job in zip(points, jobs, strict=True):
            label = " ".join(f"{name}={value}" for name, value in point.items())
            if label not in state.trials:
                logger.info(f"Trial {label}")
                output_directory = str(state.get_trial_directory(label))
                config = create_config(job, output_dir=output_directory, resume_from_checkpoint=None)
                state.trials[label] = {"options": point, **run_trial(create_trainer(job.model, config, data))}
                state.save()
        _report_results(state, list(grid))


def _find_model_directories(jobs: list[Namespace]) -> list[Path]:
    return [path for path in {Path(job.model).expanduser() for job in jobs} if path.is_dir()]


def _parse_grid(items: list[str] | dict[str, list[Any]]) -> dict[str, list[str]]:
    if isinstance(items, dict):  # A recipe gives a mapping.
        items = [f"{name}={','.join(map(str, to_list(values)))}" for name, values in items.items()]
    grid = {}
    for item in items:
        name, _, values = item.partition("=")
        if not values or name in ("output_dir", *_DATA_FLAGS) or name.endswith(("_column", "_meaning")):
            raise create_option_error("grid", item, "a training option with values, as in learning_rate=2e-5,5e-5")
        grid[name] = values.split(",")
    return grid


def _compute_fingerprint(options: Namespace, grid: dict[str, list[str]], data: JobData) -> str:
    ignored = {"grid", "output_dir", "hub_token", "overwrite_output_dir", "resume_from_checkpoint", *grid}
    # Omit default values, so that a later version with more options can resume the sweep.
    defaults = vars(JobParser("sweep").parse_args([]))
    non_default = {name: value for name, value in vars(options).items() if value != defaults.get(name)}
    fixed = sorted((name, repr(value)) for name, value in non_default.items() if name not in ignored)
    datasets = [*data.train.values(), *data.evaluation.values()]
    chunks = (repr(table.to_pylist()).encode() for dataset in datasets for table in iterate_tables(dataset))
    return compute_digest(fixed, sorted(grid), chunks=chunks)


def _report_results(state: SweepState, option_names: list[str]) -> None:
    """Print and plot every saved trial, including those of earlier invocations with other grid values."""
    trials = state.trials
    scores = {label: None if trial["score"] is None else 100 * trial["score"] for label, trial in trials.items()}
    best: dict[str, Any] = trials[state.best_label] if state.best_label else {"metric": "score"}
    column_width = max(map(len, [*trials, "base model"])) + 2
    print(f"{'trial':{column_width}}{best['metric']:>18}  against the base model")
    for label, score in scores.items():
        print(f"{label:{column_width}}{'-' if score is None else f'{score:.2f}':>18}  {trials[label]['verdict']}")
    if state.best_label is None:
        raise TrainingFailed("Every trial diverged, so no model was saved. Lower --learning_rate.")
    print(f"{'base model':{column_width}}{100 * best['base']:18.2f}")
    points = {"\n".join(trials[label]["options"].values()): score for label, score in scores.items()}
    figure = charts.plot_trials(points, ", ".join(option_names), best["metric"], 100 * best["base"])
    with stage_directory(state.directory) as write:
        figure.savefig(write.path / "sweep.png", dpi=120, bbox_inches="tight")
    print(f"Best: {state.best_label}, saved in {state.best_directory}. Plot: {state.directory / 'sweep.png'}")
    print("This trial was selected on the dev data, so its score is biased upward. Confirm it on test data.")
