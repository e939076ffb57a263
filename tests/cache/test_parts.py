"""Caching beneath the augmentation. Each dataset here draws, so that its samples cannot be kept whole."""

import copy
import io
import itertools
import multiprocessing
import os
import pickle
import sys
import warnings
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageOps, PngImagePlugin
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchvision import datasets, tv_tensors
from torchvision import io as vision
from torchvision import transforms as v1
from torchvision.transforms import v2

import autotune
from autotune import wrap
from autotune.cache.caches import open_cache, through_cache
from autotune.cache.estimate import Survey, take_left
from autotune.dataset.digest import digest
from autotune.dataset.fetching import Fetching
from autotune.job.record import record_of
from tests.cache.fixtures import settle
from tests.datasets import pipeline

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:autotune")
COUNT = 6
DECODES = multiprocessing.get_context("fork").Value("i", 0) if hasattr(os, "fork") else None


def picture(seed, mode="RGB", size=(48, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 4), dtype=np.uint8)
    if mode == "I;16":
        return Image.fromarray(pixels[..., 0].astype(np.uint16) * 200)
    return Image.fromarray(pixels) if mode == "RGBA" else Image.fromarray(pixels[..., :3]).convert(mode)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bilder-größe")
    turned = Image.Exif()
    turned[274] = 6
    for index in range(COUNT):
        (folder / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        picture(index, "L" if index == 3 else "RGB", (320, 240)).save(folder / f"photos/{index % 2}/{index}.jpg")
        picture(index).save(folder / f"{index}.png")
        np.save(folder / f"{index}.npy", np.random.default_rng(index).random((5, 7)))
        torch.save(torch.ones(99), folder / f"{index}.pt")
    for name, mode, options in KINDS:
        picture(1, mode).save(folder / name, **{**options, **({"exif": turned} if "turned" in name else {})})
    settle()
    return folder


def text_chunks():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("title", "größe")
    return chunks


KINDS = [
    ("rgb.jpg", "RGB", {}),
    ("turned.jpg", "RGB", {}),
    ("grey.jpg", "L", {"progressive": True}),
    ("cmyk.jpg", "CMYK", {}),
    ("pair.mpo", "RGB", {"save_all": True, "append_images": [picture(2)]}),
    ("text.png", "RGB", {"pnginfo": text_chunks()}),
    ("alpha.png", "RGBA", {}),
    ("mask.png", "P", {}),
    ("clear.png", "P", {"transparency": 3}),
    ("faint.png", "P", {"transparency": bytes(range(200))}),
    ("bits.png", "1", {}),
    ("depth.png", "I;16", {}),
    ("moving.png", "RGB", {"save_all": True, "append_images": [picture(2)]}),
    ("lossy.webp", "RGB", {}),
    ("packed.tif", "RGB", {"compression": "tiff_lzw"}),
    ("turned.tif", "RGB", {"compression": "tiff_lzw"}),
    ("raw.tif", "L", {}),
    ("raw.bmp", "RGB", {}),
    ("still.gif", "P", {}),
]


class Drawing(Dataset):
    def __init__(self, read, length=COUNT):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index), torch.rand(1)


def counting(monkeypatch, owner, name):
    original = getattr(owner, name)

    def counted(*arguments, **options):
        with DECODES.get_lock():
            DECODES.value += 1
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)


def count_in(action):
    before = DECODES.value
    action()
    return DECODES.value - before


def epochs(loader, count=3, between=lambda _: None):
    torch.manual_seed(0)
    return [(between(epoch), [digest(batch) for batch in loader])[1] for epoch in range(count)]


def cached(dataset, gigabytes=0.1):
    return wrap(DataLoader(dataset, None, collate_fn=same), pipeline(cache_ram_gb=gigabytes))


def same(sample):
    return sample


def store_of(loader):
    return record_of(loader).plan.cache.store


def hits_of(loader):
    record = record_of(loader)
    return record.tuner.known.state.survey.hits + record._stream_state.survey.hits


def assert_like_uncached(dataset, count=4, between=lambda _: None):
    loader = cached(dataset)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(not caching|stopped caching the samples)")
        assert epochs(loader, count, between) == epochs(DataLoader(dataset, None, collate_fn=same), count, between)
    return loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("tools", [v1, v2], ids=["v1", "v2"])
def test_an_augmented_image_folder_is_decoded_once_and_kept_at_its_resized_size(folder, monkeypatch, tools, workers):
    steps = [tools.Resize(32), tools.RandomCrop(24), tools.RandomHorizontalFlip(), tools.PILToTensor()]
    photos = Subset(datasets.ImageFolder(folder / "photos", tools.Compose(steps)), range(COUNT))
    plain = DataLoader(photos, 2, shuffle=True, num_workers=workers)
    loader = wrap(plain, pipeline(workers, cache_ram_gb=0.1))
    assert epochs(loader) == epochs(plain)
    counting(monkeypatch, Image, "_getdecoder")
    # Each kept picture is unpacked by a decoder of raw bytes.
    assert count_in(lambda: list(loader)) == COUNT
    counting(monkeypatch, ImageFile.ImageFile, "load_prepare")
    assert count_in(lambda: list(loader)) == COUNT
    assert store_of(loader).held_bytes < 320 * 240


@pytest.mark.parametrize("is_cropped", [True, False], ids=["a random box", "a random size"])
def test_a_picture_that_is_resized_at_random_is_kept_whole_from_its_first_load(folder, monkeypatch, is_cropped):
    def read(index):
        image, side = Image.open(folder / f"photos/{index % 2}/{index}.jpg").convert("RGB"), next(sides)
        return image.resize((32, 32), box=(0, 0, side, side)) if is_cropped else image.resize((side, side))

    sides = itertools.count(20)
    monkeypatch.setattr("autotune.cache.parts._MOST_USUAL_CALLS", 2)
    loader = cached(Drawing(lambda index: np.array(read(index))))
    list(loader)
    assert store_of(loader).held_bytes > (COUNT - 3) * 320 * 240 * 3


def interrupted(load, call_number, interruption):
    """The result of `load`, with `interruption` run before that step of Pillow's. None if it makes fewer."""
    calls = itertools.count()

    def on_event(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("convert", "load", "resize") and next(calls) == call_number:
            interruption()

    sys.setprofile(on_event)
    try:
        result = load()
    finally:
        sys.setprofile(None)
    return result if next(calls) > call_number else None


@pytest.mark.parametrize("opening", [Image.open, datasets.folder.pil_loader], ids=["opened", "converted"])
def test_whenever_another_worker_gives_up_on_whole_samples_a_photo_is_right_and_not_kept_at_full_size(folder, opening):
    photos = datasets.ImageFolder(folder / "photos", v2.Compose([v2.Resize(32), v2.RandomCrop(24)]), loader=opening)
    torch.manual_seed(0)
    expected = digest(photos[0])
    for call_number in itertools.count():
        cache = open_cache(photos, 0.01)
        fetch = through_cache(Fetching(photos, False, same, False), cache).start()
        torch.manual_seed(0)
        if (sample := interrupted(partial(fetch, 0), call_number, partial(cache.follow, None))) is None:
            break
        assert digest(sample) == expected
        assert cache.store.held_bytes < 320 * 240
    assert call_number > 2


class Drawn(Drawing):
    def __getitem__(self, index):
        return self.read[index], torch.rand(1)


class Fixed(Drawing):
    def __getitem__(self, index):
        return self.read[index]


class Rows(Drawing):
    def __getitem__(self, index):
        return int(np.load(self.read)[0])


@pytest.mark.parametrize("asked", [0, 19], ids=["kept before", "kept meanwhile"])
@pytest.mark.parametrize("outer", [Drawn, Fixed], ids=["parts", "samples"])
def test_a_cache_inside_a_cache_hides_no_file_from_either(tmp_path, outer, asked):
    rewrite(path := tmp_path / "a.npy", 1)
    settle()
    inner = autotune.cached(Rows(path, 20), ram_gb=0.01)
    inner[0]
    dataset = outer(inner, 20)
    fetch = through_cache(Fetching(dataset, False, same, False), open_cache(dataset, 0.01)).start()
    fetch(1), fetch(1)  # by the second load, the outer cache has settled on what it keeps
    for index in range(20):
        fetch(index)
    rewrite(path, 2)
    with pytest.warns(UserWarning, match="a.npy has changed"):
        assert tree_leaves(fetch(asked))[0] == 2


def observed(image):
    """All that a caller can see of it."""
    if not isinstance(image, Image.Image):
        return image
    pixels = image.tobytes()
    return type(image).__name__, image.mode, image.size, pixels, repr(image.info), image.getpalette(), image.readonly


def drawn_on(image):
    ImageDraw.Draw(image).point((1, 1), 1)
    return image


def drafted(image):
    image.draft("L", (12, 10))
    return image


def with_info(image):
    image.info["note"] = "mine"
    return image


def next_frame(image):
    image.seek(getattr(image, "n_frames", 1) - 1)
    return image


def loaded(image):
    image.load()
    return image


def thumbnail(image):
    image.thumbnail((9, 9))
    return image


ACTIONS = [
    lambda image: image.convert("RGB"),
    lambda image: image.convert("RGBA"),
    lambda image: image.convert("L"),
    lambda image: image.convert("PA"),
    lambda image: image.quantize(7),
    lambda image: image.convert("P", dither=Image.Dither.NONE),
    lambda image: pickle.loads(pickle.dumps(image.convert("RGB"))),
    lambda image: image.crop((2, 2, 20, 20)),
    lambda image: image.resize((20, 30)),
    lambda image: image.transpose(Image.Transpose.ROTATE_90),
    lambda image: (image, image.load().__setitem__((0, 0), 1))[0] if not image.readonly else image,
    v1.Compose([v1.Resize(16), v1.RandomHorizontalFlip()]),
    lambda image: loaded(v2.Compose([v2.Resize((40, 48)), v2.RandomVerticalFlip()])(image)),  # it keeps its size
    v2.Compose([v2.Compose([v2.Pad(2)]), v2.CenterCrop(30)]),
    ImageOps.exif_transpose,
    copy.copy,
    drawn_on,
    drafted,
    with_info,
    next_frame,
    loaded,
    thumbnail,
]


@settings(
    max_examples=int(os.environ.get("SEQUENCES", "100")),
    deadline=None,
    derandomize=True,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    name=st.sampled_from([name for name, *_ in KINDS]),
    opening=st.sampled_from([str, partial(open, mode="rb"), lambda path: io.BytesIO(path.read_bytes())]),
    plans=st.lists(
        st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), max_size=4), min_size=1, max_size=2
    ),
)
def test_whatever_is_done_to_an_image_it_is_as_without_the_cache(folder, name, opening, plans):
    def read(index):
        source, seen = opening(folder / name), []
        with Image.open(source) as image:
            images = [image]
            for action, which in plans[index % len(plans)]:
                try:
                    images.append(action(images[-1 - which % len(images)]))
                except (ValueError, OSError, TypeError) as error:
                    seen.append(repr(error))
            seen.append(image.fp is None)
        getattr(source, "close", str)()
        for one in images:  # the file is closed by now
            try:
                seen.append(observed(one))
            except (ValueError, AssertionError, AttributeError):
                seen.append("never loaded")
        return seen

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Palette images")
        assert_like_uncached(Drawing(read, 3), 2)


@pytest.mark.parametrize(
    "name", [name for name, *_ in KINDS if not any(map(name.count, ("raw", "gif", "moving", "turned.t")))]
)
def test_each_compressed_format_is_decoded_once(folder, monkeypatch, name):
    loader = assert_like_uncached(Drawing(lambda _: observed(Image.open(folder / name)), 2), 2)
    counting(monkeypatch, ImageFile.ImageFile, "load_prepare")
    assert count_in(lambda: list(loader)) == 0


@pytest.mark.parametrize("first", [v2.Pad(2), v1.CenterCrop(99), v1.CenterCrop(9), v2.Resize(9)], ids=repr)
def test_what_loading_adds_to_an_images_info_reaches_only_the_steps_after_it(folder, monkeypatch, first):
    def read(_):
        image = Image.open(folder / "lossy.webp")
        return observed(v1.Compose([first, v1.Resize(8)])(image)), repr(image.info)

    loader = assert_like_uncached(Drawing(read, 2))
    counting(monkeypatch, Image.Image, "resize")
    assert count_in(lambda: list(loader)) == 0


def rewrite(path, seed):
    """Of the same size and with the same time of writing, as `cp -p` or `rsync` can leave it."""
    status = path.stat() if path.exists() else None
    if path.suffix == ".png":
        picture(seed).save(path, compress_level=0)
    else:
        (np.save(path, np.full(9, seed)) if path.suffix == ".npy" else torch.save(torch.full([9], seed), path))
    if status:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("pause", [settle, str], ids=["later", "at once"])
@pytest.mark.parametrize("draws", [True, False], ids=["parts", "samples"])
@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("a.png", lambda path: v1.Compose([v1.Resize(8)])(Image.open(path).convert("RGB"))),
        ("a.png", lambda path: cv2.imread(str(path))),
        ("a.npy", np.load),
        ("a.pt", torch.load),
    ],
)
def test_a_rewritten_file_is_never_served_stale(tmp_path, name, decode, draws, pause):
    class Reading(Drawing):
        def __getitem__(self, index):
            return self.read(tmp_path / name), draws and torch.rand(1)

    assert_like_uncached(Reading(decode, 3), between=lambda epoch: (rewrite(tmp_path / name, epoch), pause()))


def test_labels_that_the_loop_writes_through_a_memory_map_are_never_stale(tmp_path):
    labels = np.lib.format.open_memmap(path := tmp_path / "labels.npy", "w+", int, (3,))
    assert_like_uncached(Drawing(lambda _: np.load(path), 3), between=lambda epoch: (labels.fill(epoch), settle()))


def test_a_conversion_does_not_see_later_edits_of_its_source_nor_the_source_its(folder):
    def read(index):
        image = Image.open(folder / f"{index}.png")
        same_mode, grey = image.convert("RGB"), image.convert("L")
        twice = same_mode.convert("RGB")
        (image, same_mode)[index % 2].paste(0, (0, 0, 9, 9))
        return [observed(one) for one in (twice, grey, same_mode, image)]

    assert_like_uncached(Drawing(read))


def test_a_changed_transform_is_never_served_stale(folder):
    compose = v1.Compose([v1.Resize(16), v1.RandomCrop(8)])

    def change(epoch):
        resize = compose.transforms[0]
        if epoch in (0, 5):
            compose.transforms[:] = v1.Resize(16), v1.RandomCrop(8)
        elif epoch == 2:
            resize.size = 20
        elif epoch == 3:
            resize.interpolation = v1.InterpolationMode.NEAREST
        elif epoch == 4:
            resize.register_forward_hook(lambda _, __, image: ImageOps.invert(image))

    assert_like_uncached(datasets.ImageFolder(folder / "photos", compose), 6, change)


def test_a_subclass_of_resize_that_draws_is_not_frozen(folder):
    class Jittered(v1.Resize):
        def forward(self, image):
            return image.resize((int(torch.randint(8, 30, ())), 8))

    assert_like_uncached(datasets.ImageFolder(folder / "photos", v1.Compose([Jittered(8), v1.CenterCrop(9)])))


def test_v2_keeps_an_image_with_its_mask_and_boxes_and_passes_the_rest_through(folder, monkeypatch):
    compose = v2.Compose([v2.ToImage(), v2.Resize(20), v2.CenterCrop(16), v2.RandomHorizontalFlip()])
    label = ["any", torch.tensor(1)]

    def read(index):
        boxes = tv_tensors.BoundingBoxes([[index, 2, 30, 30]], format="XYXY", canvas_size=(40, 48))
        target = {"boxes": boxes, "mask": tv_tensors.Mask(torch.eye(40, 48)), "label": label}
        image, target = compose(Image.open(folder / f"{index}.png"), target)
        assert target["label"][1] is label[1]
        return image, target, type(image).__name__, image.stride(), target["boxes"].canvas_size

    loader = assert_like_uncached(Drawing(read))
    counting(monkeypatch, v2.Resize, "transform")
    assert count_in(lambda: list(loader)) == 0


def test_pictures_in_memory_are_known_by_their_content(monkeypatch):
    compose, pictures = v1.Compose([v1.Resize(64), v1.RandomCrop(8)]), [picture(seed) for seed in range(COUNT)]
    loader = assert_like_uncached(
        Drawing(lambda index: compose(pictures[index])),
        between=lambda epoch: pictures[0].paste(epoch // 2, (0, 0, 48, 40)),
    )
    counting(monkeypatch, Image.Image, "resize")
    assert count_in(lambda: list(loader)) == 0


def test_inputs_that_never_come_again_do_not_fill_the_cache():
    compose = v2.Compose([v2.Resize(50)])
    loader = cached(Drawing(lambda _: compose(torch.rand(1, 8, 8)), 10))
    epochs(loader, 3)
    assert store_of(loader).held_bytes < 50 * 50 * 4


def by_hand(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB").resize((32, 24), Image.Resampling.LANCZOS)


@pytest.mark.parametrize("name", ["photos/0/0.jpg", "photos/1/3.jpg", "turned.jpg", "text.png"])
def test_of_a_chain_written_by_hand_only_the_resized_picture_is_kept(folder, monkeypatch, name):
    def read(_):
        return observed(ImageOps.mirror(by_hand(folder / name)) if torch.rand(1) < 0.5 else by_hand(folder / name))

    monkeypatch.setattr("autotune.cache.functions._call", lambda _parts, _standing, call, given, _: call(*given))
    loader = assert_like_uncached(Drawing(read))
    counting(monkeypatch, ImageFile.ImageFile, "load_prepare")
    assert count_in(lambda: list(loader)) == 0
    assert store_of(loader).held_bytes < 2 * 32 * 24 * 3


def test_a_random_resize_leaves_the_decoded_picture_and_one_wrong_guess(folder, monkeypatch):
    def read(_):
        width, height = torch.randint(100, 200, (2,)).tolist()
        return Image.open(folder / "photos/0/0.jpg").convert("RGB").resize((width, height))

    loader = assert_like_uncached(Drawing(read))
    counting(monkeypatch, ImageFile.ImageFile, "load_prepare")
    assert count_in(lambda: list(loader)) == 0
    assert store_of(loader).held_bytes < 3 * (320 * 240 + 200 * 200)


def test_an_image_that_was_opened_before_its_file_changed_spoils_no_later_one(tmp_path):
    def read(index):
        if index:
            return observed(Image.open(path))
        picture(1, size=(9, 9)).save(path, compress_level=0), settle()
        early = Image.open(path)
        picture(2, size=(9, 9)).save(path, compress_level=0), settle()
        return observed(early)

    path = tmp_path / "a.png"
    assert_like_uncached(Drawing(read, 2), 2)


def test_a_call_that_warns_is_not_kept_and_so_warns_each_time(tmp_path):
    def read(_):
        image = Image.open(path)
        image.info["transparency"] = bytes(range(200))
        return steps(image)

    picture(0, "P").save(path := tmp_path / "a.png")
    settle()
    steps = v1.Compose([v1.Grayscale(), v1.Resize(8)])
    with pytest.warns(UserWarning, match="Palette images") as warned:
        epochs(cached(Drawing(read, 3)))
    assert sum("Palette images" in str(one.message) for one in warned) == 9


def test_a_decoder_that_logs_is_not_kept_and_so_logs_each_time(folder, caplog):
    loader = cached(Drawing(lambda _: Image.open(folder / "packed.tif").tobytes(), 2))
    with caplog.at_level("DEBUG", "PIL.TiffImagePlugin"):
        epochs(loader)
        count = len(caplog.records)
        epochs(DataLoader(loader.dataset, None))
    assert len(caplog.records) == 2 * count


def test_a_broken_file_raises_where_it_would_have(tmp_path):
    picture(0, size=(200, 200)).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:5000])
    settle()

    def read(_):
        try:
            image = Image.open(path).convert("RGB")
        except OSError as error:
            return str(error), cv2.imread(str(tmp_path / "absent.png"))
        return image

    try:
        assert_like_uncached(
            Drawing(read), between=lambda epoch: setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", epoch == 1)
        )
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False


def test_what_no_key_shows_is_caught_by_loading_again(folder, monkeypatch):
    loader = cached(datasets.ImageFolder(folder / "photos", v1.Compose([v1.Resize(8), v1.RandomCrop(4)])))
    epochs(loader, 2)
    monkeypatch.setattr("autotune.cache.parts.HITS_BETWEEN_CHECKS", 2)
    monkeypatch.setattr(v1.Resize, "forward", lambda _, image: Image.new("RGB", (8, 8)))
    with pytest.warns(UserWarning, match="stopped caching"):
        list(loader)
    with pytest.warns(UserWarning, match="was dropped"):
        assert not any(image.getbbox() for image, _ in loader)


class Frames(IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        return (np.load(self.folder / f"{index}.npy") for index in range(COUNT))


def test_a_streams_files_are_kept_too(folder):
    assert hits_of(assert_like_uncached(Frames(folder))) == 3 * COUNT


def test_the_queues_thread_keeps_parts_too(folder):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(dataset.__getitem__, range(COUNT))

    dataset = Drawing(lambda index: np.load(folder / f"{index}.npy"))
    loader = wrap(DataLoader(Stream(), 2), pipeline(cache_ram_gb=0.1, collation_queue_size=2))
    assert len({repr(epoch) for epoch in epochs(loader)}) == 3
    assert hits_of(loader) >= 2 * COUNT - 1


def test_a_dataset_that_took_hold_of_a_decoder_before_the_patch_still_pickles(folder):
    convert = Image.Image.convert
    open_cache(Frames(folder), 0.01)
    for decoder in (convert, cv2.imread.__wrapped__, cv2.imread, np.load, torch.load, vision.read_image):
        assert pickle.loads(pickle.dumps(decoder)) is decoder
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        assert torch.jit.script(vision.decode_png)(vision.read_file(str(folder / "0.png"))).shape == (3, 40, 48)


def test_spawned_workers_share_the_cache(folder):
    files = datasets.DatasetFolder(folder / "photos", vision.read_image, (".jpg",), v1.RandomCrop(4))
    spawning = DataLoader(files, 1, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    loader = wrap(spawning, pipeline(1, cache_ram_gb=0.1))
    assert epochs(loader) == epochs(DataLoader(files, 1, num_workers=1, persistent_workers=True))
    assert hits_of(loader) >= 2 * COUNT - 1


def test_the_trainers_own_decoding_is_left_alone(folder):
    loader = cached(Drawing(lambda _: np.load(folder / "0.npy")))
    for _ in loader:
        torch.load(folder / "0.pt"), Image.open(folder / "0.png").load()
    assert store_of(loader).held_bytes < 1000


@pytest.mark.parametrize(("files", "order"), [(400, "shuffled"), (100, "shuffled"), (4, "shuffled"), (10, "in turn")])
def test_a_few_samples_foresee_the_size_whether_or_not_samples_share_files(tmp_path, files, order):
    for index in range(files):
        np.save(tmp_path / f"{index}.npy", np.zeros(10_000, np.uint8))
    settle()
    dataset = Drawing(lambda index: np.load(tmp_path / f"{index * files // 400}.npy"), 400)
    cache, survey = open_cache(dataset, 0.1, keeps_samples=False), Survey(entries=[])
    cache.lists_entries = True
    fetch = through_cache(Fetching(dataset, False, same, False), cache).start()
    for index in (np.random.default_rng(0).permutation(400) if order == "shuffled" else range(400))[:128]:
        fetch(index)
        survey.add(take_left())
    assert 1 <= survey.needed_bytes(400) / (files * 10_000) < 1.5
