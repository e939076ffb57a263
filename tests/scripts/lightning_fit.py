"""Lightning with a CSV logger, a sanity validation, periodic checkpoints and auto-resume."""

import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from workload import Classifier, Points, make_parser, report


class Task(lightning.LightningModule):
    def __init__(self, step_sleep):
        super().__init__()
        self.save_hyperparameters()
        self.model = Classifier(step_sleep)

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.model(**batch)["loss"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    parser = make_parser()
    parser.add_argument("--accumulate", type=int, default=1, help="batches in an optimizer step")
    args = parser.parse_args()
    checkpoints = Path(args.out) / "checkpoints"
    task = Task(args.step_sleep)
    train_loader = DataLoader(Points(args.size, args.sample_sleep), args.batch_size, shuffle=True, num_workers=0)
    validation_loader = DataLoader(Points(32, seed=1), batch_size=args.batch_size, num_workers=0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=args.epochs,
        accumulate_grad_batches=args.accumulate,
        logger=CSVLogger(args.out, flush_logs_every_n_steps=10),
        log_every_n_steps=5,
        callbacks=[ModelCheckpoint(checkpoints, every_n_train_steps=args.save_every, save_last=True)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = checkpoints / "last.ckpt"
    started = time.perf_counter()
    trainer.fit(task, train_loader, validation_loader, ckpt_path=last if last.exists() else None)
    report(task.model, time.perf_counter() - started)


if __name__ == "__main__":
    main()
