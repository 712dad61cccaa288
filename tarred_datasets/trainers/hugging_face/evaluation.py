"""Evaluation in which ranks keep their outputs until the end, since their batches differ in size."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, denumpify_detensorize

from tarred_datasets.engine.loader.scoring import Scored, ScoringPass
from tarred_datasets.errors import ConfigError
from tarred_datasets.trainers.hugging_face.inputs import ModelInputs
from tarred_datasets.trainers.hugging_face.loaders import evaluation_loader, is_ours
from tarred_datasets.trainers.hugging_face.losses import LossUnit
from tarred_datasets.trainers.hugging_face.outputs import BatchOutput, batch_by_batch, in_dataset_order, on_cpu


class KeyedPredictions(PredictionOutput):  # type: ignore[misc]
    """It unpacks into three, as any output of `predict` does. `keys` has the key of each row."""

    keys: list[str]


class Scorer:
    """Stands in for a DataLoader in the Trainer's loop, and keeps what the model gives for each batch."""

    def __init__(self, trainer: Any, data: Any) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._pass = ScoringPass(evaluation_loader(trainer, data), trainer.args.process_index, trainer.args.world_size)
        self.dataset = self._pass.dataset
        self.unit = LossUnit(trainer)
        self.keeps_arrays = True
        self._included = trainer.args.include_for_metrics
        self._current = Scored(None, [], [])
        self._outputs: list[BatchOutput] = []
        self._unmeasured: BatchOutput | None = None

    def __len__(self) -> int:
        return len(self._pass)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        inputs = ModelInputs(self._trainer)
        for scored in self._pass:
            self._current = scored
            yield inputs(scored.batch)

    def record(self, inputs: dict[str, Any], loss: Any, predictions: Any, labels: Any) -> None:
        own = [self._output(inputs, loss, predictions, labels)] if self._current.keys else []
        if self._args.batch_eval_metrics and self._trainer.compute_metrics is not None:
            for output in gather_object(own):  # Each waits for the next, since the last one gives the result.
                self._measure_batch(is_last=False)
                self._unmeasured = output
        self._outputs += own if self.keeps_arrays else [output._replace(arrays={}) for output in own]

    def finish(self, prefix: str) -> tuple[EvalLoopOutput, list[str]]:
        """The result, which is the same on all ranks, and the keys of its rows."""
        outputs: list[BatchOutput] = gather_object(self._outputs)
        if not outputs:
            raise ConfigError("None of the samples to evaluate could be read. Run `tarred verify` on them.")
        keys, arrays = (in_dataset_order if self._args.eval_do_concat_batches else batch_by_batch)(outputs)
        metrics = self._measure_batch(is_last=True) if self._args.batch_eval_metrics else self._measure(keys, arrays)
        metrics = denumpify_detensorize(metrics)
        if losses := [output.loss for output in outputs if output.loss is not None]:
            count = sum(output.weight for output in outputs)
            metrics[f"{prefix}_loss"] = math.fsum(losses) / count if count else math.nan
        metrics = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": own for name, own in metrics.items()}
        return EvalLoopOutput(arrays.get("predictions"), arrays.get("label_ids"), metrics, len(keys)), keys

    def _output(self, inputs: dict[str, Any], loss: Any, predictions: Any, labels: Any) -> BatchOutput:
        trainer, keys, count = self._trainer, self._current.keys, self.unit.count(inputs)
        arrays = {}
        if predictions is not None:
            if trainer.preprocess_logits_for_metrics is not None:
                predictions = trainer.preprocess_logits_for_metrics(predictions, labels)
            arrays = {"predictions": predictions, "label_ids": labels}
            if "inputs" in self._included:
                arrays["inputs"] = inputs[getattr(trainer.model, "main_input_name", "input_ids")]
            if "loss" in self._included and loss is not None:
                arrays["losses"] = loss.repeat(len(keys))
        total = None if loss is None else float(self.unit.total(loss.cpu().double(), count))
        arrays = {name: on_cpu(value) for name, value in arrays.items() if value is not None}
        return BatchOutput(keys, self._current.indices, total, int(count), arrays)

    def _measure_batch(self, is_last: bool) -> dict[str, Any]:
        output = self._unmeasured
        return {} if output is None else self._measure(output.keys, output.arrays, compute_result=is_last)

    def _measure(self, keys: list[str], arrays: dict[str, Any], **options: bool) -> dict[str, Any]:
        if self._trainer.compute_metrics is None or "label_ids" not in arrays:
            return {}
        prediction = EvalPrediction(**arrays)
        prediction.keys = keys
        return dict(self._trainer.compute_metrics(prediction, **options) or {})


class Evaluating(Trainer):  # type: ignore[misc]
    loss_unit: LossUnit | None
    _scorer: Scorer | None = None
    _scored_keys: list[str]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        return Scorer(self, data) if is_ours(data) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return Scorer(self, test_dataset) if is_ours(test_dataset) else super().get_test_dataloader(test_dataset)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().predict(test_dataset, *args, **kwargs)
        if is_ours(test_dataset):
            output = KeyedPredictions(*output)
            output.keys = self._scored_keys
        return output

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The Trainer's own loop still prepares the model and calls the callbacks, but it is given no outputs."""
        scorer = dataloader if isinstance(dataloader, Scorer) else None
        if scorer is not None:
            scorer.keeps_arrays = description == "Prediction" or not self.args.batch_eval_metrics
        with self._scoring_with(scorer):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        if scorer is None:
            return output
        result, self._scored_keys = scorer.finish(metric_key_prefix)
        return result._replace(metrics=output.metrics | result.metrics)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._scorer is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        self._scorer.record(inputs, *super().prediction_step(model, dict(inputs), *args, **kwargs))
        return None, None, None

    @contextlib.contextmanager
    def _scoring_with(self, scorer: Scorer | None) -> Iterator[None]:
        """Keep the Trainer from gathering counts or inputs from other ranks, and leave the training run as it was."""
        args = self.args
        before = self.loss_unit, args.average_tokens_across_devices, args.include_for_metrics
        self._scorer, self.loss_unit = scorer, None if scorer is None or self.has_own_loss() else scorer.unit
        if scorer is not None:
            args.average_tokens_across_devices, args.include_for_metrics = False, []
        try:
            # wav2vec2 draws numbers even here, and a resumed run does not repeat the evaluation after its checkpoint.
            with torch.random.fork_rng([], enabled=self.is_in_train):
                yield
        finally:
            self._scorer = None
            self.loss_unit, args.average_tokens_across_devices, args.include_for_metrics = before
