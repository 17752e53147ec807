"""Several schedules on the same prompts and seeds.

Processes share the work by taking batches in turn, and none ever waits for another: the first, when it has done its own
share, does whatever is still missing, and then reads all the scores.
"""

import dataclasses
import logging
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.data.images import as_bytes, square
from fastguide.data.selection import Pick, Selection
from fastguide.evaluation.estimates import Estimate, Sums
from fastguide.evaluation.metrics import Metric
from fastguide.evaluation.parts import Parts
from fastguide.evaluation.scoring import distances_only, estimates, number_images
from fastguide.runtime import processes
from fastguide.runtime.fingerprints import fingerprint
from fastguide.schedules import Schedule
from fastguide.workflows.generation import generate, ready_to_sample
from fastguide.workflows.loaded import Loaded, takes
from fastguide.workflows.options import PAPER_NEGATIVE
from fastguide.workflows.prompt_memory import PromptMemory

log = logging.getLogger(__name__)

SHOWN_IMAGES = 8
SHOWN_SIDE = 256


class Row(NamedTuple):
    name: str
    estimates: dict[str, Estimate]
    passes: float  # of the backbone, for one image
    seconds: float  # for one image, from encoded prompt to pixels
    shown: Tensor  # the first images, [N, 3, H, W] uint8


@dataclasses.dataclass(frozen=True)
class Protocol:
    """All that the schedules share."""

    seed: int
    batch_size: int
    steps: int | None
    negative_prompt: str


def shared_negative(schedules: Mapping[str, Schedule], given: str | None) -> tuple[str, list[str]]:
    """The negative prompt for all schedules, and a remark for each one that was trained under another."""
    own = {name: text for name, each in schedules.items() if (text := each.provenance.negative_prompt) is not None}
    if given is None and len(set(own.values())) > 1:
        raise ValueError(
            f"the schedules were trained under different negative prompts ({own}), and a comparison uses one: "
            "compare them in separate runs, or choose it with --negative-prompt"
        )
    negative = next(iter(own.values()), PAPER_NEGATIVE) if given is None else given
    remarks = [
        f"{name} was trained under the negative prompt {text!r}, and is run under {negative!r}."
        for name, text in own.items()
        if text != negative
    ]
    for remark in remarks:
        log.warning("%s", remark)
    return negative, remarks


def _mine(number: int) -> bool:
    return number % processes.count() == processes.rank()


def _progress(items: Iterable[Any], title: str, total: int | None = None) -> Iterable[Any]:
    return tqdm(items, title, total, unit="batch", disable=processes.rank() > 0)


class Evaluation:
    def __init__(
        self,
        backbone: Loaded,
        metrics: Mapping[str, Metric],
        protocol: Protocol,
        out: Path,
        planning: Mapping[str, Any] | None = None,
    ) -> None:
        self.backbone, self.metrics, self.protocol, self.parts = backbone, metrics, protocol, Parts(out / "parts")
        judges = [(name, fingerprint(*metric.models)) for name, metric in sorted(metrics.items())]
        self.key = fingerprint(*backbone.components("").values(), backbone.size, backbone.text_length, judges)
        self.prompts: list[str] = []
        self.planning = planning or {}

    def _measure_real(self, data: Selection, everything: bool = False) -> dict[str, list[Pick]]:
        """Measures the real images, cropped and resized as the samples are. Returns the images of each part."""
        parts, size = {}, self.protocol.batch_size
        batches = _progress(data.batches(size, self.backbone.size), "real images", -(-len(data) // size))
        for number, batch in enumerate(batches):
            parts[key := fingerprint(self.key, [pick.digest for pick in batch])] = list(batch)
            if (everything or _mine(number)) and key not in self.parts:
                images, captions = list(batch.values()), [pick.caption for pick in batch]
                distances = distances_only(self.metrics)
                self.parts[key] = {name: metric.measure(images, captions) for name, metric in distances.items()}
        return parts

    def _batch(self, first: int) -> tuple[list[str], range]:
        """The prompts and seeds of the batch that starts at sample `first`."""
        prompts, seed = self.prompts[first : first + self.protocol.batch_size], self.protocol.seed + first
        return prompts, range(seed, seed + len(prompts))

    def _sample(self, schedule: Schedule, first: int, memory: PromptMemory) -> dict[str, Tensor]:
        """The scores and the cost of one batch."""
        protocol, (prompts, seeds) = self.protocol, self._batch(first)
        options: dict[str, Any] = {"num_inference_steps": protocol.steps, "negative_prompt": protocol.negative_prompt}
        options = {name: value for name, value in options.items() if takes(self.backbone.pipe, name)}
        start = time.perf_counter()
        images, report = generate(self.backbone, schedule, prompts, seeds, planning=self.planning, **options)
        tensors = {"cost": torch.tensor([len(prompts), report.rows, time.perf_counter() - max(start, memory.finished)])}
        tensors |= {name: metric.measure(images, prompts) for name, metric in self.metrics.items()}
        if first < SHOWN_IMAGES:
            tensors["shown"] = as_bytes(square(image, min(image.width, SHOWN_SIDE)) for image in images[:SHOWN_IMAGES])
        return tensors

    def _measure(self, schedules: Mapping[str, Schedule]) -> dict[str, list[str]]:
        """A batch goes through all schedules in turn, so that its prompts are encoded once. Returns their parts."""
        protocol, memory = self.protocol, ready_to_sample(self.backbone)
        firsts, keys = range(0, len(self.prompts), protocol.batch_size), {}
        for name, each in schedules.items():
            key = fingerprint(self.key, protocol.steps, protocol.negative_prompt, each, each.kind, each.arguments())
            if self.planning:
                key = fingerprint(key, self.planning["plan"].content(), self.planning["max_error"])
            keys[name] = [fingerprint(key, self._batch(first), first < SHOWN_IMAGES) for first in firsts]
        numbers = [number for number in range(len(firsts)) if _mine(number)]
        if processes.rank() == 0:  # from the end, so that it repeats at most one batch of each other process
            numbers += [number for number in reversed(range(len(firsts))) if not _mine(number)]
        for number in _progress(numbers, "sampling"):
            for name, schedule in schedules.items():
                if keys[name][number] not in self.parts:
                    self.parts[keys[name][number]] = self._sample(schedule, firsts[number], memory)
        return keys

    def _real_sums(self, data: Selection, parts: dict[str, list[Pick]]) -> dict[str, Sums]:
        if not all(key in self.parts for key in parts):
            self._measure_real(data, everything=True)
        sums = {name: Sums() for name in distances_only(self.metrics)}
        numbers = number_images(pick for picks in parts.values() for pick in picks)
        for key, picks in parts.items():
            for name, values in self.parts[key].items():
                sums[name].add(values, [numbers[pick.digest] for pick in picks])
        return sums

    def _row(self, name: str, keys: list[str], real: dict[str, Sums]) -> Row:
        sums, costs, shown = {metric: Sums() for metric in self.metrics}, [], []
        for key in keys:
            tensors = self.parts[key]
            for metric in sums:
                sums[metric].add(tensors[metric])
            costs.append(tensors["cost"].double())
            shown += list(tensors.get("shown", ()))
        counts, passes, seconds = torch.stack(costs).T
        # The median, since whichever schedule runs first pays for compiling and warming up.
        cost = float(passes.sum() / counts.sum()), float((seconds / counts).median())
        return Row(name, estimates(sums, real), *cost, torch.stack(shown[:SHOWN_IMAGES]))

    def run(self, data: Selection, schedules: Mapping[str, Schedule]) -> list[Row]:
        """The rows, in the first process. The others get none."""
        real_parts = self._measure_real(data)
        self.prompts = [pick.caption for pick in sorted(pick for picks in real_parts.values() for pick in picks)]
        keys = self._measure(schedules)
        if processes.rank() > 0:
            return []
        real = self._real_sums(data, real_parts)
        return [self._row(name, keys[name], real) for name in schedules]
