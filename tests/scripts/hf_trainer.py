"""Hugging Face Trainer with periodic evaluation, checkpoint rotation and auto-resume."""

import os
import time

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
from workload import Classifier, Points, make_parser, report


def main():
    parser = make_parser()
    parser.add_argument("--accumulate", type=int, default=1, help="batches in an optimizer step")
    parser.add_argument("--eval-every", type=int, default=20, help="optimizer steps between evaluations")
    args = parser.parse_args()
    model = Classifier(args.step_sleep)
    trainer = Trainer(
        model=model,
        args=TrainingArguments(
            output_dir=args.out,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=args.batch_size,
            gradient_accumulation_steps=args.accumulate,
            learning_rate=0.01,
            eval_strategy="steps",
            eval_steps=args.eval_every,
            save_steps=args.save_every,
            save_total_limit=2,
            dataloader_num_workers=0,
            dataloader_pin_memory=False,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        ),
        train_dataset=Points(args.size, args.sample_sleep),
        eval_dataset=Points(32, seed=1),
    )
    checkpoint = get_last_checkpoint(args.out) if os.path.isdir(args.out) else None
    started = time.perf_counter()
    trainer.train(resume_from_checkpoint=checkpoint)
    report(model, time.perf_counter() - started)


if __name__ == "__main__":
    main()
