"""What the name of a key or an option says, in any letter case and however its words are joined."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SETTINGS = {
    "persistent_workers": re.compile(r"persist.*workers?"),
    "prefetch_factor": re.compile(r"prefetchfactor"),
    "pin_memory": re.compile(r"pin(ned)?mem(ory)?"),
    "num_workers": re.compile(r"(num|n)workers?|workers?(count|num)|workers"),
}
# What may stand beside the setting's own words in the name of a loader's key.
_PLAIN = "(num|number|of|n|max|use|data|dataset|loader|loading|dl|train|training|per(gpu|device|process))*"
_OTHER_WORK = re.compile(
    r"val|valid|validation|validate|dev|eval\w*|test|testing|predict\w*|infer\w*|serve|server|serving|preprocess\w*"
)


def words_of(name: object) -> list[str]:
    return [word.lower() for word in _WORD.findall(str(name))]


def setting_of(name: object) -> str | None:
    """Return the loader setting that the name mentions, whoever it is for."""
    joined = "".join(words_of(name))
    return next((setting for setting, pattern in _SETTINGS.items() if pattern.search(joined)), None)


def is_plain(name: object) -> bool:
    """Return whether it names a setting and no other purpose, as `render_workers` and `val_workers` do."""
    setting = setting_of(name)
    if setting is None or is_for_other_work(name):
        return False
    return bool(re.fullmatch(f"{_PLAIN}({_SETTINGS[setting].pattern}){_PLAIN}", "".join(words_of(name))))


def is_for_other_work(name: object) -> bool:
    """Return whether it speaks of validation, inference or the like, and not of training as well."""
    return any(map(_OTHER_WORK.fullmatch, words_of(name))) and not says_training(name)


def says_training(name: object) -> bool:
    return bool({"train", "training", "tr", "trn"} & set(words_of(name)))
