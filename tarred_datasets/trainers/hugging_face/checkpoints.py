"""The Loader's state in a Trainer's checkpoints.

The Trainer writes `trainer_state.json` last, and only then deletes older checkpoints. All else is made to come before
that, so a checkpoint is whole if that file is.
"""

import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.errors import StateError

_OURS = "tarred_datasets.json"
_THEIRS = "trainer_state.json"
_VERSION = 1


class Checkpointing(Trainer):  # type: ignore[misc]
    _resumed_from: Path | None = None
    _before_step: tuple[int, dict[str, Any]] | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:
            checkpoint = _newest_whole(Path(self.args.output_dir))
        elif checkpoint is not None and Path(checkpoint).is_dir() and _trainer_state(Path(checkpoint)) is None:
            raise StateError(
                f"{checkpoint} has no whole {_THEIRS}, as when a run is killed while it saves. Pass "
                "resume_from_checkpoint=True for the newest checkpoint that is whole."
            )
        self._resumed_from, self._before_step = checkpoint and Path(checkpoint), None
        return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def restore_loader(self, loader: Loader) -> tuple[int, int | None]:
        """Put the Loader where the checkpoint has it. Gives the steps taken, and those of an epoch of the schedule."""
        if self._resumed_from is None or (theirs := _trainer_state(self._resumed_from)) is None:
            return 0, None
        path = self._resumed_from / _OURS
        if not path.exists():
            if self.tarred.strict:
                raise StateError(
                    f"{self._resumed_from} has no {_OURS}, so it does not say which samples were seen. It was saved "
                    "without attach_to_trainer. Give that strict=False to go on with the next epoch."
                )
            loader.set_epoch(int(theirs["epoch"]) + (theirs["epoch"] % 1 > 0))
            return theirs["global_step"], None
        ours = _json_in(path)
        if ours is None or ours.get("version") != _VERSION:
            raise StateError(f"{path} is damaged, or from a later release. Copy it again, or upgrade tarred_datasets.")
        loader.load_state_dict(ours["loader"], self.tarred.strict)
        return theirs["global_step"], ours["scheduled_epoch_steps"]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        # A checkpoint on SIGTERM may be saved within a step, whose batches are then delivered but not learnt.
        if self.tarred_run is not None and self.args.enable_jit_checkpoint:
            self._before_step = self.state.global_step, self.tarred_run.loader.state_dict()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (run := self.tarred_run) is not None and self.args.should_save:
            step = self.state.global_step
            if self._before_step is not None and self._before_step[0] == step:
                state = self._before_step[1]
            else:
                state = run.loader.state_dict()
            folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _THEIRS).unlink(missing_ok=True)  # It would vouch for files that are being written over.
            ours = {"version": _VERSION, "loader": state, "scheduled_epoch_steps": run.scheduled_epoch_steps}
            (folder / _OURS).write_text(json.dumps(ours), encoding="utf-8")
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        """This is the last that the other ranks write."""
        super()._save_rng_state(output_dir)
        if not self.args.enable_jit_checkpoint:  # On a signal, ranks save at different moments.
            self.accelerator.wait_for_everyone()


def _newest_whole(run: Path) -> Path | None:
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    if not found:
        raise ValueError(f"resume_from_checkpoint=True, but {run} has no checkpoint")
    for path in sorted(found, key=lambda path: int(path.name.partition("-")[2]), reverse=True):
        if _trainer_state(path) is not None:
            return path
        warnings.warn(f"{path} was not saved to its end, and is passed over.", stacklevel=3)
    return None


def _trainer_state(checkpoint: Path) -> dict[str, Any] | None:
    return _json_in(checkpoint / _THEIRS)


def _json_in(path: Path) -> dict[str, Any] | None:
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return found if isinstance(found, dict) else None
