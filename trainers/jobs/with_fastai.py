"""A Learner. fastai's loader is no DataLoader, but borrows torch's iterators."""

from fastai.vision import all as fastai
from support import BATCH_SIZE, EPOCHS, classifier, report, slowly

if __name__ == "__main__":
    fastai.set_seed(0)
    block = fastai.DataBlock(
        (fastai.ImageBlock, fastai.CategoryBlock),
        get_items=lambda folder: fastai.get_image_files(folder).sorted(),
        get_x=lambda path: slowly(path),
        get_y=fastai.parent_label,
        splitter=fastai.RandomSplitter(0.1, seed=0),
        item_tfms=fastai.RandomCrop(32),
    )
    learner = fastai.Learner(block.dataloaders("data", bs=BATCH_SIZE, num_workers=1), classifier(), model_dir="out")
    learner.fit_one_cycle(EPOCHS)
    learner.save("last")
    report(learner.model)
