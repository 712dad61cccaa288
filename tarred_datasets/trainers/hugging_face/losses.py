"""Losses in which each label counts alike, however the labels are spread over batches and ranks.

The Trainer tells a model how many labels a step has, but Whisper and many others take that and give their batch's mean
all the same. So the model is asked for its mean, which is then weighted here.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import find_batch_size

from tarred_datasets.engine.collation.padding import IGNORED
from tarred_datasets.trainers.hugging_face.inputs import bare_model


class LossUnit:
    """What a model's loss is a mean over: the labels that it predicts, or else the rows."""

    def __init__(self, trainer: Any) -> None:
        model = bare_model(trainer)
        self._ctc_reduction = getattr(getattr(model, "config", None), "ctc_loss_reduction", None)
        if "CTC" not in type(model).__name__:  # The other heads of an encoder share its config.
            self._ctc_reduction = None
        # The Trainer's own test misses the causal models with other names, such as GPT2LMHeadModel.
        is_causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        self._shifts = is_causal or getattr(trainer, "_loss_shifts_labels", False)

    def count(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if self._ctc_reduction or not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return torch.tensor(find_batch_size(inputs))
        if self._shifts and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return labels.ne(IGNORED).sum()

    def total(self, loss: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        """The sum that a batch's loss stands for. The mean of no labels is NaN, and their sum is 0."""
        if self._ctc_reduction == "sum":
            return loss
        return torch.where(count.to(loss.device) > 0, loss, 0) * count


class Weighing(Trainer):  # type: ignore[misc]
    loss_unit: LossUnit | None = None
    """Set while the model is to give plain means, for batches of ours."""

    _weight_of_one: torch.Tensor | float = 1.0

    def has_own_loss(self) -> bool:
        """Whether the user's code computes the loss. It is then given the count of labels, as by any Trainer."""
        is_overridden = super().compute_loss.__func__ is not Trainer.compute_loss
        is_scaled = bool(getattr(self, "loss_is_scaled_for_ga", False))
        return is_overridden or is_scaled or self.compute_loss_func is not None

    def weigh_step(self, batches: list[dict[str, Any]]) -> None:
        """Count the labels of an optimizer step, before its first batch is run."""
        if self.loss_unit is None or not batches:
            return
        count, ranks = torch.stack(list(map(self.loss_unit.count, batches))).sum().to(self.args.device), 1
        if self.args.average_tokens_across_devices:
            count, ranks = self.accelerator.reduce(count, "sum"), self.args.world_size
        # The Trainer goes on to divide by the batches, and gradients are averaged over the ranks.
        self._weight_of_one = len(batches) * ranks / count.clamp(min=1)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        return None if self.loss_unit else super()._get_num_items_in_batch(batch_samples, device)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.loss_unit is None or not model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        count = self.loss_unit.count(inputs)  # Label smoothing takes the labels out of the inputs.
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        return self.loss_unit.total(loss, count) * self._weight_of_one
