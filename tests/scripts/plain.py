"""A hand-written loop: a schedule of fixed length, periodic saves, a save in `finally`, and auto-resume."""

import json
import time
from pathlib import Path

import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader
from workload import Classifier, Points, make_parser, report


@torch.no_grad()
def validate(model, loader):
    model.eval()
    loss = sum(model(**batch)["loss"].item() for batch in loader) / len(loader)
    model.train()
    return loss


def main():
    parser = make_parser()
    parser.add_argument("--accumulate", type=int, default=1, help="batches in an optimizer step")
    args = parser.parse_args()
    out = Path(args.out)
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(vars(args)))

    model = Classifier(args.step_sleep)
    validation_loader = DataLoader(Points(32, seed=1), batch_size=args.batch_size, num_workers=0)
    train_loader = DataLoader(Points(args.size, args.sample_sleep), args.batch_size, shuffle=True, num_workers=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    total_steps = args.epochs * (len(train_loader) // args.accumulate)
    scheduler = OneCycleLR(optimizer, max_lr=0.1, total_steps=total_steps)
    parts = {"model": model, "optimizer": optimizer}

    step = 0
    if (out / "last.pt").exists():
        state = torch.load(out / "last.pt", weights_only=False)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        step = min(state["step"], total_steps)
        # Rebuilt, not loaded, so that a run may be resumed with more epochs.
        scheduler = OneCycleLR(optimizer, max_lr=0.1, total_steps=total_steps, last_epoch=step - 1)
        print(f"resumed at step {step}")

    def save():
        torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, out / "last.pt")

    print(f"validation before training: {validate(model, validation_loader):.4f}")
    started = time.perf_counter()
    try:
        while step < total_steps:
            optimizer.zero_grad()
            for number, batch in enumerate(train_loader, start=1):
                (model(**batch)["loss"] / args.accumulate).backward()
                if number % args.accumulate:
                    continue
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                step += 1
                if step % args.save_every == 0:
                    save()
                if step == total_steps and number < len(train_loader):
                    break
            with (out / "train.log").open("a") as log:
                print(f"step {step}: validation {validate(model, validation_loader):.4f}", file=log)
    finally:
        save()
    report(model, time.perf_counter() - started)


if __name__ == "__main__":
    main()
