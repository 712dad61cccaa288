"""An ordinary NeMo training script, but for the two lines that mention `td`.

python examples/configs/prepare.py
python examples/train_nemo.py +model.train_ds.batch_duration=30
"""

import lightning.pytorch as pl
from nemo.collections.asr.models import EncDecCTCModel, EncDecCTCModelBPE
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from omegaconf import DictConfig

import tarred_datasets as td


@hydra_runner(config_path="configs", config_name="asr_char")
def main(cfg: DictConfig) -> None:
    trainer = pl.Trainer(**cfg.trainer)
    exp_manager(trainer, cfg.exp_manager)
    model = (EncDecCTCModelBPE if "tokenizer" in cfg.model else EncDecCTCModel)(cfg=cfg.model, trainer=trainer)
    td.attach_to_nemo(model)
    trainer.fit(model)
    print(f"Trained {trainer.global_step} steps of a schedule of {model.lr_schedulers().max_steps}.")


if __name__ == "__main__":
    main()
