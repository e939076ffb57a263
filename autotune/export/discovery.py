"""The loader's keys in a config that no description covers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.advice import quote_argument
from autotune.export.description import Config, Places
from autotune.export.key_names import is_for_other_work, is_plain, says_training, setting_of, words_of
from autotune.export.keypath import KeyPath, show_path, value_at
from autotune.profile.unvalidated import mapping

# Sections that only hold the arguments of the one above.
_WRAPPER = re.compile(r"(init|dict)?(args|kwargs|params|parameters|options|config|cfg|settings)|")
_LOADING = re.compile(r"(train|training)?(data|datasets?|datamodule|ds|dl)?(args|config|cfg|params)?|.*loaders?.*")
_TRAINING_KEY = re.compile(r".*(batchsize|pergpu|epochs?|learningrate|datadir|dataroot|datapath)|lr|bs|batch|shuffle")
_IS_TRAINING = re.compile(r"(is|for)?train(ing)?(mode)?")
# Workers that are each given environments or devices play or train, and their count changes what is learnt.
_OTHER_WORKERS_KEY = re.compile(r".*(env|gpu|cpu|resource)s?per.*worker|.*rollout.*|numenvs")
_CLUSTER = re.compile(r"ray|dask|spark|cluster|scaling(config)?")
_CLASS_KEYS = ("target", "classpath", "class", "type")
_MOST_LISTED = 12
_IF_READ = "If your code does read one beside the batch size, add its line to the command:"


@dataclass(frozen=True)
class Candidate:
    """A worker count, with the loader's other keys beside it."""

    places: Places
    is_for_other_work: bool
    is_a_loaders: bool  # and not a count of machines, say

    @property
    def trains(self) -> bool:
        return self.is_a_loaders and not self.is_for_other_work

    @property
    def says_training(self) -> bool:
        return any(map(says_training, self.places["num_workers"][0]))


def training_places(config: Config) -> Places:
    """Return the keys of the one training loader, or raise an error that lists what could be it."""
    found = candidates_in(config)
    training = [one for one in found if one.trains]
    if len(training) == 1:
        return training[0].places
    if not found:
        raise AutotuneError(_no_keys(config))
    if all(one.is_for_other_work for one in found) and (guesses := _guesses(config)):
        raise AutotuneError(
            f"its worker counts are for other work than training. {_IF_READ}\n{guesses}\n"
            f"Or, to change one of those anyway:\n{as_options(found)}"
        )
    cause = "no place in it is clearly"
    if training:
        cause = "several places in it could be"
    raise AutotuneError(
        f"{cause} the training loader's. Add the right line to the command:\n{as_options(training or found)}"
    )


def candidates_in(config: Config) -> list[Candidate]:
    found: list[Candidate] = []
    for path, section in sections_in(config):
        for key, value in section.items():
            if setting_of(key) != "num_workers" or isinstance(value, bool):
                continue
            if not isinstance(value, dict | list):
                found.append(_candidate(path, section, key, is_a_twin=_is_twin_of_training(config, path)))
            elif is_plain(key) and not any(map(setting_of, mapping(value))):
                found += _one_for_each_split((*path, key), value)
    return found


def as_options(candidates: list[Candidate]) -> str:
    ordered = sorted(candidates, key=lambda one: (not one.trains, one.is_for_other_work, not one.says_training))
    lines = [f"  {_options(one.places)}" for one in ordered[:_MOST_LISTED]]
    if len(ordered) > _MOST_LISTED:
        lines.append(f"  and {len(ordered) - _MOST_LISTED} more")
    return "\n".join(lines)


def _options(places: Places) -> str:
    return " ".join(f"--key {quote_argument(f'{setting}={show_path(path)}')}" for setting, [path] in places.items())


def sections_in(holder: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    if isinstance(holder, dict):
        section = {key: value for key, value in holder.items() if isinstance(key, str) and key.isprintable()}
        yield path, section
        for key, inner in section.items():
            yield from sections_in(inner, (*path, key))
    elif isinstance(holder, list):
        for index, inner in enumerate(holder):
            yield from sections_in(inner, (*path, index))


def _one_for_each_split(path: KeyPath, counts: dict[str, Any] | list[Any]) -> list[Candidate]:
    """Return the candidates of a key such as `num_workers: {train: 4, val: 2}`."""
    splits = counts.items() if isinstance(counts, dict) else enumerate(counts)
    return [
        Candidate(
            places={"num_workers": [(*path, split)]},
            is_for_other_work=any(map(is_for_other_work, (*path, split))),
            is_a_loaders=says_training(split),
        )
        for split, count in splits
        if type(count) is int
    ]


def _is_twin_of_training(config: Config, path: KeyPath) -> bool:
    """Return whether it stands beside a training section, as a `query_loader` does beside a `train_loader`."""
    if not path or len(words := words_of(path[-1])) < 2 or _LOADING.fullmatch(words[0]) or says_training(words[0]):
        return False
    twins = (words_of(name) for name in value_at(config, *path[:-1]))
    is_about_data = re.search("loader|data|^d[sl]$", "".join(words[1:]))
    return bool(is_about_data) and any(twin[1:] == words[1:] and says_training(twin[0]) for twin in twins)


def _candidate(path: KeyPath, section: dict[str, Any], key: str, *, is_a_twin: bool) -> Candidate:
    places: Places = {"num_workers": [(*path, key)]}
    # torch refuses prefetch and persistence in a loader without workers, which may share those keys.
    shares_with_none = any(
        setting_of(name) == "num_workers" and name != key and value in (0, "0") for name, value in section.items()
    )
    for name in sorted(section, key=lambda name: "train" not in words_of(name)):
        setting = setting_of(name)
        is_shared = shares_with_none and setting != "pin_memory" and "train" not in words_of(name)
        if setting and is_plain(name) and not isinstance(section[name], dict | list) and not is_shared:
            places.setdefault(setting, [(*path, name)])
    section_name = next((name for name in map(_joined, reversed(path)) if not _WRAPPER.fullmatch(name)), "")
    keys = list(map(_joined, section))
    is_certain = len(places) > 1 or "loader" in section_name + _joined(key)
    has_other_workers = _CLUSTER.fullmatch(section_name) or any(map(_OTHER_WORKERS_KEY.fullmatch, keys))
    # A dataset's own workers fill its cache, as MONAI's do.
    is_a_dataset = any(_joined(name) in _CLASS_KEYS and str(section[name]).endswith("Dataset") for name in section)
    is_named_for_data = bool(section_name and _LOADING.fullmatch(section_name)) and not is_a_dataset
    is_likely = (is_named_for_data or any(map(_TRAINING_KEY.fullmatch, keys))) and not has_other_workers
    # An item of a list says what it is for in a value, as in `split: val`.
    labels = [section[name] for name in section if _joined(name) in ("split", "mode", "phase", "stage")]
    if path and isinstance(path[-1], int):
        labels.append(section.get("name"))
    is_other = any(is_for_other_work(word) for word in (*path, key, *labels) if isinstance(word, str))
    is_other |= is_a_twin or any(_IS_TRAINING.fullmatch(_joined(name)) and section[name] is False for name in section)
    if is_for_other_work(key):
        places = {"num_workers": places["num_workers"]}
    return Candidate(
        places=places,
        is_for_other_work=is_other,
        is_a_loaders=is_plain(key) and (is_certain or is_likely),
    )


def _joined(name: object) -> str:
    return "".join(words_of(name))


def _no_keys(config: Config) -> str:
    parts = ["it has no key for a worker count, and a new one might never be read."]
    if bases := [key for key in config if _joined(key) in ("defaults", "base", "extends", "include", "includes")]:
        parts.append(f"It builds on other files (`{bases[0]}`): export into the one that holds the loader's keys.")
    if guesses := _guesses(config):
        return f"{' '.join(parts)} {_IF_READ}\n{guesses}"
    return f"{' '.join(parts)} If your code does read one, add --key num_workers=PATH, or name its trainer with --for."


def _guesses(config: Config) -> str:
    """Return where a worker count would stand, if the trainer has a default for it."""
    guesses = [
        f"  {_options({'num_workers': [(*path, 'num_workers')]})}"
        for path, section in sections_in(config)
        if any(_joined(key).endswith("batchsize") for key in section)
        and not ("num_workers" in section or any(map(is_for_other_work, path)) or _is_twin_of_training(config, path))
    ]
    return "\n".join(guesses[:_MOST_LISTED])


def referring_to(path: KeyPath, config: Config) -> Iterator[KeyPath]:
    """Yield the keys that refer to `path`, in OmegaConf's form or HyperPyYAML's."""
    name = show_path(path)
    for above, section in sections_in(config):
        for key, value in section.items():
            if not isinstance(value, dict) and any(form in str(value) for form in ("${" + name + "}", f"<{name}>")):
                yield (*above, key)
