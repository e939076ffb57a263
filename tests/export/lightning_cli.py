"""A LightningCLI whose data module takes the loader's settings."""

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI


class Photos(LightningDataModule):
    def __init__(
        self,
        num_workers: int = 1,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = False,
    ):
        super().__init__()
        self.save_hyperparameters()


class Net(LightningModule):
    pass


def datamodule(arguments):
    quiet = ["--trainer.logger=false", "--trainer.accelerator=cpu"]
    return LightningCLI(Net, Photos, args=[*arguments, *quiet], run=False, seed_everything_default=False).datamodule
