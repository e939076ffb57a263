import pytest

from autotune.search.guard.names import Purpose, is_checkpoint_folder, purpose_of_file

EXAMPLES = {
    Purpose.CHECKPOINT: "out/a.pt data/model.pth out/last.pt.tmp out/latest out/epoch.txt out/DONE out/weights.npy",
    Purpose.LOG: "out/latest.log out/train.log.2 out/progress.csv out/log.txt logs/run.txt out/events.out.tfevents.1.a",
    Purpose.TEXT: "out/config.json .hydra/overrides.yaml out/checkpoint_config.yaml out/model.py out/.gitignore",
    Purpose.PICTURE: "out/epoch_3.png",
    Purpose.DATA: "data/train.bin cache/0.pt processed/graphs.pkl out/shard.arrow data/train-images-idx3-ubyte",
}


@pytest.mark.parametrize(
    ("path", "purpose"), [(path, key) for key, paths in EXAMPLES.items() for path in paths.split()]
)
def test_a_name_tells_the_purpose_of_a_file(path, purpose):
    assert purpose_of_file(path) is purpose


@pytest.mark.parametrize(
    ("name", "at_start_up", "while_training"),
    [
        ("checkpoint-500", True, True),
        ("tmp-checkpoint-500", True, True),
        ("global_step10", True, True),
        ("checkpoint", False, True),
        ("resnet50", False, True),
        ("checkpoints", False, False),
        ("version_3", False, False),
    ],
)
def test_more_folder_names_count_as_checkpoints_once_training_has_begun(name, at_start_up, while_training):
    assert is_checkpoint_folder(name, training=False) is at_start_up
    assert is_checkpoint_folder(name, training=True) is while_training
