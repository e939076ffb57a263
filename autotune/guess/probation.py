"""Loading a batch as the plain run does, and seeing meanwhile what code runs and what it does."""

import os
from collections.abc import Callable
from typing import Any

import torch

from autotune.dataset.generators import generator_in
from autotune.findings.finding import Finding
from autotune.guess.evidence import EVERYTHING, Evidence
from autotune.guess.sandbox import calls
from autotune.guess.state import parts
from autotune.guess.state.aliases import holds_a_handle
from autotune.guess.state.baseline import Baseline
from autotune.guess.state.opaque import Native
from autotune.guess.state.parts import Change
from autotune.guess.state.reach import Reach
from autotune.guess.state.recording import Recording
from autotune.handover.batches import tensors_in
from autotune.loading.counters import Loaded
from autotune.units import MB

# A thread has no pages of its own to tell a write by, so arrays are compared with copies before each batch.
MOST_BYTES_FOR_A_THREAD = 32 * MB
# Every collective passes through this module, and asking for the rank does not.
_COLLECTIVES = "torch.distributed.c10d_logger"


class Observation:
    """One real load. `of` must wrap the call to the dataset and nothing else of ours."""

    def __init__(self, reach: Reach, evidence: Evidence, is_recorded: bool) -> None:
        self._is_recorded = is_recorded
        self._evidence = evidence
        self.reach = reach
        self._baseline = Baseline(
            self.reach, MOST_BYTES_FOR_A_THREAD if evidence.batches else MB, ignored=set(reach.of_type(Native))
        )
        self._recording = Recording()
        self._removed: list[str] = []
        self.changes: list[Change] = []
        self.requests: list[bytes] = []  # the first line of each that went by HTTP

    def of(self, fetch: Callable[[Any], Any], ticket: Any) -> Any:
        with calls.listening(self._on_event):
            if self._is_recorded:
                return self._recording.of(lambda: fetch(ticket))
            return fetch(ticket)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.remove", "os.rmdir") and (call := calls.call_for(event, arguments)):
            self._removed += call.paths
        elif event == "http.client.send" and isinstance(arguments[1], bytes):
            self.requests.append(arguments[1][:4096].partition(b"\r")[0])

    def conclude(self, loaded: Loaded) -> None:
        evidence, recording = self._evidence, self._recording
        self.changes = self._baseline.changes()
        evidence.recording.add(recording)
        evidence.is_slow_to_record |= not recording.has_all_steps
        self._note_scratch_folders()
        self._note_writes()
        self._judge_doubted_memo()
        self._note_seeding(loaded)
        if _COLLECTIVES in recording.modules:
            evidence.hold(Finding("loading_is_collective"), EVERYTHING)
        namespaces = (part for part in self.reach.of_type(parts.Namespace) if not isinstance(part.holder, type))
        attributes = {key for part in namespaces for key in part.keys}
        is_harmless = not (self.changes or loaded.drew or loaded.error or recording.may_have_effects(attributes))
        if is_harmless and self._is_recorded and recording.has_all_steps and not self._baseline.unwatched:
            evidence.harmless.add(recording)
        elif evidence.batches == 1:
            evidence.hold(None, ["threads"], for_good=False)

    def _note_seeding(self, loaded: Loaded) -> None:
        """Where a pass seeds at its first sample, all later draws follow from that, so no batch may get other seeds."""
        evidence = self._evidence
        if evidence.earlier_loads == 0:
            evidence.first_has_seeded = self._recording.has_seeded
        elif evidence.is_on_probation and evidence.first_has_seeded and self._is_recorded:
            evidence.seeds_once = bool(loaded.drew) and not self._recording.has_seeded
            evidence.is_exact |= evidence.seeds_once

    def _judge_doubted_memo(self) -> None:
        path, self._evidence.doubted_memo = self._evidence.doubted_memo, None
        if path is None:
            return
        is_edited = any(one.part.path.startswith(f"{path}[") for one in self.changes)
        if not is_edited:
            self._evidence.plain_memos.add(path)

    def _note_scratch_folders(self) -> None:
        evidence = self._evidence
        earlier, evidence.removed = evidence.removed, self._removed
        removed = earlier + self._removed
        if earlier and self._removed and len(set(removed)) == len(removed):
            evidence.scratch_folders |= {os.path.dirname(path) for path in removed}

    def _note_writes(self) -> None:
        evidence = self._evidence
        keyed = [one for one in self.changes if one.key is not None and not isinstance(one.part, parts.Numbers)]
        handles = [one for one in keyed if one.fills_a_gap and holds_a_handle(one.new)]
        if evidence.earlier_loads:
            for one in keyed:  # what changes again was no first use
                evidence.first_uses.pop(one.slot, None)
            evidence.assigned |= {one.slot for one in keyed if one.is_of_an_attribute}
        elif handles:
            # With the flags that go with them, such as the process that opened one.
            opened_in = {one.part for one in handles}
            flags = [one for one in keyed if isinstance(one.part, parts.Namespace) and one.part in opened_in]
            handles += [one for one in flags if not generator_in("", one.new)]
        evidence.first_uses |= {one.slot: one.old for one in handles}


def look_at_batch(batch: Any, evidence: Evidence, copied_to: torch.device | None) -> None:
    """`copied_to` is where we may have put it ourselves."""
    tensors = tensors_in(batch)
    evidence.batch_bytes = max(evidence.batch_bytes, sum(one.numel() * one.element_size() for one in tensors))
    if device := next((one.device for one in tensors if not one.is_cpu and not copied_to), None):
        evidence.hold(Finding("batches_on_device", device=device.type), EVERYTHING)
