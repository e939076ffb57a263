"""What a path's name says about its purpose. Nothing here touches the disk."""

import enum
import os
import re


class Purpose(enum.Enum):
    """What a file is for."""

    CHECKPOINT = enum.auto()  # or a marker that a later run could resume from
    LOG = enum.auto()
    TEXT = enum.auto()  # configs, notes, copies of the source
    PICTURE = enum.auto()  # plots and samples
    DATA = enum.auto()


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_LOG_SUFFIXES = _set(".log .out .err .lock .pid")
_TABLE_SUFFIXES = _set(".csv .tsv .jsonl .ndjson")
_TEXT_SUFFIXES = _set(".txt .json .yaml .yml .toml .ini .cfg .conf .gin .xml .md .html .py .sh .diff .patch")
_PICTURE_SUFFIXES = _set(".png .jpg .jpeg .gif .svg .pdf .webp .bmp .wav .mp4")
_WEIGHT_SUFFIXES = _set(".ckpt .distcp .onnx .gguf .pt2 .ptl .msgpack .keras")
_WEIGHT_OR_DATA_SUFFIXES = _set(".pt .pth .safetensors .bin .pkl .pickle .joblib .npz .h5 .hdf5 .tar .th")

_RESUME_WORDS = _set("checkpoint ckpt chkpt snapshot resume latest last state done finished complete completed success")
_PROGRESS_WORDS = _set("best final epoch step iter iteration progress")
_MODEL_WORDS = _set("model net weights params optimizer optim scheduler ema rng init checkpoints ckpts")
_CHECKPOINT_WORDS = _RESUME_WORDS | _PROGRESS_WORDS | _MODEL_WORDS
_LOG_WORDS = _set(
    "log logs metric metrics loss losses history stats results scalars stdout stderr hparams acc accuracy"
)
_CONFIG_WORDS = _set("config cfg args opt opts options settings overrides command cmd env gitignore")
_DATA_WORDS = _set(
    "cache cached data dataset datasets processed preprocessed features tokens tokenized vocab index labels "
    "train training val valid validation test"
)

# "metrics.json.tmp" and "train.log.3" serve the purpose of "metrics.json" and "train.log".
_DRAFT_OR_ROTATION = re.compile(r"(\.(tmp|temp|part|partial|new|bak|old|incomplete|\d[\d_-]*)|~)+$")
_CHECKPOINT_FOLDER = re.compile(
    r"(.*[-_.])?(checkpoint|ckpt|chkpt|snapshot)[-_=]?(\d+|last|latest|best)"
    r"|(global_?step|epoch|step|iter|iteration)[-_=]?\d+"
    r"|last|latest|best|.*\.ckpt"
)


def purpose_of_file(path: str, *, appending: bool = False) -> Purpose:
    stem, suffix = _split(path)
    words = _words(stem)
    if suffix in _LOG_SUFFIXES or ".tfevents." in os.path.basename(path):
        return Purpose.LOG
    if suffix in _PICTURE_SUFFIXES:
        return Purpose.PICTURE
    if suffix in _WEIGHT_SUFFIXES:
        return Purpose.CHECKPOINT
    if suffix in _WEIGHT_OR_DATA_SUFFIXES:
        return Purpose.DATA if _names_a_dataset(path) else Purpose.CHECKPOINT
    if suffix and suffix not in _TEXT_SUFFIXES | _TABLE_SUFFIXES:
        return Purpose.CHECKPOINT if _words(stem + suffix) & _CHECKPOINT_WORDS else Purpose.DATA
    if words & _RESUME_WORDS and words & _CONFIG_WORDS:
        return Purpose.TEXT
    if words & _RESUME_WORDS:
        return Purpose.CHECKPOINT
    if words & _LOG_WORDS or suffix in _TABLE_SUFFIXES or (appending and suffix in _TEXT_SUFFIXES):
        return Purpose.LOG
    if words & _CONFIG_WORDS:
        return Purpose.TEXT
    if words & _PROGRESS_WORDS:
        return Purpose.CHECKPOINT
    if suffix == ".txt" and _words(_parent_name(path)) & _LOG_WORDS:
        return Purpose.LOG
    if suffix:
        return Purpose.TEXT
    return Purpose.DATA


def is_plainly_a_log(path: str) -> bool:
    """Return True for `metrics.csv`, but not for `train.csv`, which may be a dataset."""
    stem, suffix = _split(path)
    named = suffix in _LOG_SUFFIXES or ".tfevents." in os.path.basename(path) or bool(_words(stem) & _LOG_WORDS)
    return named and purpose_of_file(path) is Purpose.LOG


def is_anonymous(path: str) -> bool:
    """Return whether no search for checkpoints would match this name from `tempfile`."""
    stem, suffix = _split(path)
    if re.fullmatch(r"\.?(tmp)?\w{8}(\.tmp)?", os.path.basename(path)):
        return True
    return not _words(stem) & _CHECKPOINT_WORDS and suffix not in _WEIGHT_SUFFIXES


def says_checkpoint(path: str) -> bool:
    """Return True for `last.pkl`, but not for `grammar.pkl`, which only has the ending of a checkpoint."""
    stem, suffix = _split(path)
    is_named = suffix in _WEIGHT_SUFFIXES or bool(_words(stem) & _CHECKPOINT_WORDS)
    return is_named and purpose_of_file(path) is Purpose.CHECKPOINT


def _names_a_dataset(path: str) -> bool:
    words, folder = _words(_split(path)[0]), _parent_name(path)
    if words & _CHECKPOINT_WORDS or _words(folder) & {"checkpoint", "checkpoints", "ckpt", "ckpts"}:
        return False
    return bool(words & _DATA_WORDS) or re.split("[-_]", folder)[-1] in _DATA_WORDS


def is_checkpoint_folder(path: str, *, training: bool) -> bool:
    """Return True for `checkpoint-500`, even when empty, but not for `checkpoints`, which only holds them."""
    name = os.path.basename(path).lower()
    if _CHECKPOINT_FOLDER.fullmatch(name):
        return True
    words = _words(name)
    if not training or words & (_LOG_WORDS | {"version", "rank"}):
        return False
    return bool(words & (_RESUME_WORDS | _PROGRESS_WORDS | {"model"})) or name[-1:].isdigit()


def _split(path: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(_DRAFT_OR_ROTATION.sub("", os.path.basename(path)))
    return stem, suffix.lower()


def _parent_name(path: str) -> str:
    return os.path.basename(os.path.dirname(path)).lower()


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
