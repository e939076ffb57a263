import os
import pickle
from dataclasses import dataclass

from torch.utils.data import DataLoader

from autotune.dataset.changes import loading_snapshot
from autotune.loading.recipe import Recipe


@dataclass
class Sample:
    index: int


class Annotated:
    size: int = 4

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return Sample(index)


def test_what_python_itself_notes_on_an_annotated_class_is_no_write(monkeypatch):
    snapshot = loading_snapshot(Recipe.of_loader(DataLoader(Annotated())).fetching)
    pickle.dumps((Annotated(), Sample(0), Annotated.__annotations__))
    monkeypatch.setattr(Annotated, "size", 5)
    assert [write.path for write in snapshot.writes()] == ["Annotated.size"]


class Staged(Annotated):
    def __getitem__(self, index):
        return os.environ.get("STAGE")


def test_a_write_to_the_environment_is_named_without_its_private_parts(monkeypatch):
    snapshot = loading_snapshot(Recipe.of_loader(DataLoader(Staged())).fetching)
    monkeypatch.setenv("STAGE", "2")
    [path] = {write.path for write in snapshot.writes()}  # several, if it has just become a large container
    assert (path.startswith("os.environ"), "_data" in path) == (True, False)
