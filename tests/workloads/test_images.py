import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from autotune.errors import AutotuneError
from autotune.search.workloads.generated import generated_images, generated_text
from autotune.search.workloads.image_folder import labelled_images
from autotune.search.workloads.images import ImageFiles


def save(name, mode="RGB", size=(9, 5)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size).save(name)
    return name


def found():
    return [(Path(path).name, label) for path, label in labelled_images(Path("data"))]


def test_subfolders_are_classes_and_stray_files_are_ignored():
    for name in ("cat/a.JPG", "cat/deep/b.png", "dog/c.webp", "dog/._c.jpg", "__MACOSX/d.jpg", ".checkpoints/e.png"):
        save(f"data/{name}")
    Path("data/cat/a.txt").write_text("a caption")
    assert found() == [("a.JPG", 0), ("b.png", 0), ("c.webp", 1)]


def test_only_the_train_split_is_used():
    for name in ("train/cat/a.png", "train/dog/b.png", "val/cat/c.png"):
        save(f"data/{name}")
    assert found() == [("a.png", 0), ("b.png", 1)]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_links_are_followed_but_not_in_circles():
    save("data/a.png")
    save("elsewhere/b.png")
    Path("data/linked").symlink_to("../elsewhere")
    Path("data/loop").symlink_to(".")
    assert found() == [("a.png", 0), ("b.png", 1)]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16"])
@pytest.mark.parametrize("size", [(1, 1), (40, 3)])
def test_any_colour_mode_and_size_gives_the_same_shape(mode, size):
    image, label = ImageFiles([(save("a.tif", mode, size), 3)], 8)[0]
    assert (image.shape, label) == ((3, 8, 8), 3)
    assert image.abs().max() <= 1


@pytest.mark.filterwarnings("ignore:Cannot read the image")
def test_the_next_image_stands_in_for_a_broken_one_unless_all_are_broken():
    Path("bad.jpg").write_text("<html>404</html>")
    with pytest.warns(UserWarning, match=r"bad\.jpg"):
        assert ImageFiles([(save("good.png"), 0), ("bad.jpg", 1)], 8)[1][1] == 0
    with pytest.raises(AutotuneError, match=r"bad\.jpg"):
        ImageFiles([("bad.jpg", 1)], 8)[0]


def test_generated_images_are_kept_and_a_lost_one_is_made_again():
    kept, lost = (Path(path) for path, _ in generated_images()[:2])
    written, content = kept.stat().st_mtime_ns, lost.read_bytes()
    lost.unlink()
    generated_images()
    assert (kept.stat().st_mtime_ns, lost.read_bytes()) == (written, content)


def test_generated_data_goes_to_the_temporary_folder_when_the_cache_cannot_be_written(monkeypatch, tmp_path):
    Path("a-file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a-file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    assert generated_text().is_relative_to(tmp_path / "temp")
