"""Detection, with validation, and with a mosaic augmentation that ends before the last epoch."""

from pathlib import Path

from support import BATCH_SIZE, EPOCHS, report, slowly
from ultralytics import YOLO

if __name__ == "__main__":
    model = YOLO("data/detector.yaml")
    # It uses workers only with a GPU.
    model.add_callback("on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", 1))
    model.add_callback("on_train_start", lambda trainer: trainer.train_loader.dataset.transforms.append(slowly))
    sizes = {"epochs": EPOCHS, "imgsz": 64, "batch": BATCH_SIZE, "nbs": BATCH_SIZE, "close_mosaic": 1}
    model.train(data="data/boxes.yaml", project=str(Path("out").absolute()), plots=False, amp=False, **sizes)
    report(model.trainer.model)
