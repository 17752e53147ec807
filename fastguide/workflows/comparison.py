"""Several schedules on the same prompts and seeds.

Each batch's scores go to a file named by a hash of all that decides them. So a rerun resumes, processes share the work
by taking batches in turn, and a changed setting can never pick up another's results.
"""

import dataclasses
import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.data.images import as_bytes, square
from fastguide.data.sources import in_batches, read_images
from fastguide.evaluation.estimates import Estimate, Sums
from fastguide.evaluation.metrics import Metric
from fastguide.evaluation.scoring import distances_only, estimates
from fastguide.pipelines.identity import check_backbone
from fastguide.runtime import processes
from fastguide.runtime.files import write_atomically
from fastguide.runtime.fingerprints import fingerprint
from fastguide.schedules import Schedule
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.generation import generate
from fastguide.workflows.prompt_memory import PromptMemory, remember_prompts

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

    data: Path
    samples: int
    seed: int
    batch_size: int
    steps: int | None
    negative_prompt: str
    weights: Mapping[str, str]  # of the metrics


class Comparison:
    def __init__(self, backbone: Backbone, metrics: Mapping[str, Metric], protocol: Protocol, out: Path) -> None:
        self.backbone, self.metrics, self.protocol, self.parts = backbone, metrics, protocol, out / "parts"
        models = backbone.components("").values()
        local = [
            (p.stat().st_size, p.stat().st_mtime_ns)
            for w in protocol.weights.values()
            if w and (p := Path(w.rpartition(":")[2])).exists()
        ]
        self.key = fingerprint(*models, backbone.size, backbone.text_length, sorted(metrics), protocol.weights, local)
        self.prompts: list[list[str]] = []

    def _mine(self, number: int, path: Path) -> bool:
        return number % processes.count() == processes.rank() and not path.exists()

    def _save(self, path: Path, tensors: dict[str, Tensor]) -> None:
        write_atomically(
            path, safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()})
        )

    def _measure_real(self) -> list[Path]:
        """Reads the prompts, and measures the real images, cropped and resized as the samples are."""
        paths, protocol = [], self.protocol
        pairs = (
            (square(image, self.backbone.size), text) for image, text in read_images(protocol.data, protocol.samples)
        )
        for number, batch in enumerate(
            in_batches(tqdm(pairs, "real images", protocol.samples, disable=processes.rank() > 0), protocol.batch_size)
        ):
            images, captions = zip(*batch, strict=True)
            self.prompts.append(list(captions))
            paths.append(self.parts / f"{fingerprint(self.key, *(image.tobytes() for image in images))}.safetensors")
            if self._mine(number, paths[-1]):
                self._save(
                    paths[-1], {name: m.measure(images, captions) for name, m in distances_only(self.metrics).items()}
                )
        return paths

    def _sample(self, schedule: Schedule, number: int, memory: PromptMemory) -> dict[str, Tensor]:
        """The scores and the cost of one batch."""
        protocol, prompts = self.protocol, self.prompts[number]
        first = protocol.seed + number * protocol.batch_size
        options: dict[str, Any] = {"num_inference_steps": protocol.steps, "negative_prompt": protocol.negative_prompt}
        images, report = generate(self.backbone, schedule, prompts, range(first, first + len(prompts)), **options)
        tensors = {"cost": torch.tensor([len(prompts), report.rows, time.perf_counter() - memory.finished])}
        tensors |= {name: metric.measure(images, prompts) for name, metric in self.metrics.items()}
        if number * protocol.batch_size < SHOWN_IMAGES:
            tensors["shown"] = as_bytes(square(image, min(image.width, SHOWN_SIDE)) for image in images[:SHOWN_IMAGES])
        return tensors

    def _measure(self, schedules: Mapping[str, Schedule]) -> dict[str, list[Path]]:
        """A batch goes through all schedules in turn, so that its prompts are encoded once."""
        protocol, memory = self.protocol, remember_prompts(self.backbone.pipe.to(self.backbone.device))
        shared = self.key, protocol.steps, protocol.negative_prompt
        keys = {name: fingerprint(*shared, each, each.kind, each.arguments()) for name, each in schedules.items()}
        paths: dict[str, list[Path]] = {name: [] for name in schedules}
        for number, prompts in enumerate(tqdm(self.prompts, "sampling", unit="batch", disable=processes.rank() > 0)):
            for name, schedule in schedules.items():
                key = fingerprint(keys[name], prompts, protocol.seed + number * protocol.batch_size)
                paths[name].append(self.parts / f"{key}.safetensors")
                if self._mine(number, paths[name][-1]):
                    self._save(paths[name][-1], self._sample(schedule, number, memory))
        return paths

    def _read(self, paths: list[Path], names: Mapping[str, Metric]) -> tuple[dict[str, Sums], Tensor, list[Tensor]]:
        sums, cost, shown = {name: Sums() for name in names}, torch.zeros(3, dtype=torch.float64), []
        for path in paths:
            tensors = safetensors.torch.load(path.read_bytes())
            for name in names:
                sums[name].add(tensors[name])
            cost += tensors.get("cost", 0)
            shown += list(tensors.get("shown", ()))
        return sums, cost, shown[:SHOWN_IMAGES]

    def run(self, schedules: Mapping[str, Schedule]) -> list[Row]:
        """The rows, in the first process. The others get none."""
        for schedule in schedules.values():
            check_backbone(schedule, self.backbone.pipe)
        real_paths = self._measure_real()
        paths = self._measure(schedules)
        processes.gather(None)
        if processes.rank() > 0:
            return []
        real, rows = self._read(real_paths, distances_only(self.metrics))[0], []
        for name, parts in paths.items():
            sums, (count, passes, seconds), shown = self._read(parts, self.metrics)
            rows.append(
                Row(name, estimates(sums, real), float(passes / count), float(seconds / count), torch.stack(shown))
            )
        return rows

    def shown_prompts(self) -> list[str]:
        return list(itertools.islice(itertools.chain.from_iterable(self.prompts), SHOWN_IMAGES))
