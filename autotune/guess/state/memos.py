"""The `functools` caches in a worker that we added. Their entries stay there, so none may come from a random draw."""

from collections.abc import Iterable
from typing import Any

from autotune.dataset.contents import table_of
from autotune.dataset.generators import Generator, marks, states_kept
from autotune.guess.state import parts


class Memos:
    """The caches that loading reaches, and which of them a batch has added to."""

    def __init__(self, memos: Iterable[parts.Memo], generators: list[Generator]) -> None:
        self._generators = generators
        self._misses = {memo: memo.holder.cache_info().misses for memo in memos}
        self._tried: set[parts.Memo] = set()

    def filled(self) -> list[parts.Memo]:
        """Return those that have missed since the last call."""
        before, self._misses = self._misses, {memo: memo.holder.cache_info().misses for memo in self._misses}
        return [memo for memo in before if before[memo] != self._misses[memo] and memo.holder.cache_info().currsize]

    def untried(self, memos: list[parts.Memo]) -> list[parts.Memo]:
        return [memo for memo in memos if memo not in self._tried]

    def draws(self, memo: parts.Memo) -> bool:
        """Make its newest entry again, which tells its own draws from those of the rest of the batch."""
        self._tried.add(memo)
        with states_kept(self._generators):
            before = marks(self._generators)
            try:
                arguments, options = _newest_call(memo.holder)
                memo.holder.__wrapped__(*arguments, **options)
            except Exception:  # then nothing has been shown
                return True
            return marks(self._generators) != before


def _newest_call(memo: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key has the arguments, then a bare object and each name with its value, then perhaps the type of each value."""
    key = next(reversed(table_of(memo)))
    if type(key) is not tuple:
        return (key,), {}
    is_typed = memo.cache_parameters()["typed"]
    mark = next((at for at, one in enumerate(key) if type(one) is object), None)
    if mark is None:
        return key[: len(key) // (1 + is_typed)], {}
    named = (len(key) - 1 - mark * (1 + is_typed)) // (2 + is_typed)
    pairs = key[mark + 1 : mark + 1 + 2 * named]
    return key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True))
