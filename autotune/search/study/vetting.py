"""Checking settings, and remembering what speaks against them."""

from autotune.findings.finding import Finding
from autotune.search.study.options import Options
from autotune.search.study.timer import Timer
from autotune.tuning.measure import Check, Facts, Measure, TrialFailed
from autotune.tuning.settings import LEAST_FREE_VRAM_SHARE, Settings
from autotune.tuning.vetoes import Vetoes

# What the loop was seen to do is held against the most that could be missed.
_PERSISTENT = Settings().updated(num_workers=2, persistent_workers=True)
# What the report names as rejected, for a finding that was made on no setting in particular.
_EXAMPLES = {
    "any_thread": Settings(stock=False, collation_queue_size=2),
    "pinning": Settings(pin_memory=True),
    "pooled": Settings(stock=False).updated(num_workers=2),
}


class Vetting:
    """The safety of settings. Each kind is rehearsed once, and a veto reaches all that share its cause."""

    def __init__(self, measure: Measure, facts: Facts, options: Options, timer: Timer) -> None:
        self._measure = measure
        self._facts = facts
        self._options = options
        self._timer = timer
        self._checked: dict[tuple[Settings, Settings], Finding | None] = {}
        self.vetoes = Vetoes()
        self.skipped: dict[Settings, Finding] = {}  # by the memory forecast
        self.unchecked: list[str] = []
        self.draws_randomly = False  # a stream does
        self.check_seconds = 0.0

    @property
    def may_pin(self) -> bool:
        is_ruled_out = any(finding.scope == "pinning" for finding in self._timer.findings)
        if not self._facts.can_pin or self._options.pin_memory == "never" or is_ruled_out:
            return False
        has_headroom = (self._timer.free_vram_share or 0) >= LEAST_FREE_VRAM_SHARE
        return self._options.pin_memory == "allow" or not self._facts.vram_can_spill or has_headroom

    def objection(self, settings: Settings) -> Finding | None:
        """Return what is known against a setting without running it."""
        if settings.pin_memory and self._facts.can_pin and not self.may_pin and not self.is_forced_to_pin(settings):
            return Finding("pinning_ruled_out")
        for finding in self._timer.findings:
            if finding.scope != "pinning" or self._facts.can_pin:
                self.vetoes.add(_EXAMPLES.get(finding.scope, _PERSISTENT), finding)
        return self.vetoes.against(settings) or self._timer.forecast.veto(settings)

    def is_forced_to_pin(self, settings: Settings) -> bool:
        constrain = self._options.constrain
        return constrain is not None and constrain(settings.updated(pin_memory=False)).pin_memory

    def skip(self, settings: Settings, finding: Finding) -> None:
        """Remember for the report what was left untried, without ruling out any other setting."""
        self.skipped.setdefault(settings, finding)

    def verify(self, settings: Settings, baseline: Settings) -> Finding | None:
        """Return what the data checks hold against a setting. They run once for each kind."""
        kind, reference = self._kind_of(settings), self._kind_of(baseline)
        if baseline.num_workers == 1 and settings.num_workers != 1:  # one worker shares nothing, so proves nothing
            reference = reference.updated(num_workers=1)
        if kind != reference and (kind, reference) not in self._checked:
            self._checked[kind, reference] = self._check(kind, reference)
        return self._checked.get((kind, reference)) or self._against_draws(settings)

    def _against_draws(self, settings: Settings) -> Finding | None:
        if self.draws_randomly and settings.family == "queue" and settings.batches_ahead and not self._options.threads:
            return Finding("thread_would_draw")
        return None

    def _kind_of(self, settings: Settings) -> Settings:
        workers = settings.num_workers
        # How a stream is split depends on the exact count; for a map-style dataset two workers stand for any.
        if not self._facts.is_stream:
            if not settings.processes:  # each batch of a thread is checked, in its trial as in the job
                return Settings()
            workers = 2
        return settings.updated(
            num_workers=workers,
            prefetch_factor=2,
            pin_memory=False,
            cache_ram_gb=0,
            cap_native_threads=False,
            load_between_steps=False,
            collation_queue_size=int(settings.collation_queue_size > 0 and not workers),
            stock=settings.stock or not settings.batches_ahead,
        )

    def _check(self, kind: Settings, reference: Settings) -> Finding | None:
        try:
            return self.check(kind, reference).veto
        except TrialFailed as failure:
            if kind.processes and not self._facts.is_stream and failure.veto.scope == "this_many":
                return failure.veto.scoped("processes")
            return failure.veto

    def check(self, settings: Settings, reference: Settings) -> Check:
        began = self._measure.now()
        check = self._measure.check(settings, reference)
        self.check_seconds += self._measure.now() - began
        self.draws_randomly |= check.draws_randomly
        self._timer.learn_from(settings, check)
        self.unchecked += check.unchecked
        return check
