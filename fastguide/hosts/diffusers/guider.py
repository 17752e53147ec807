"""`fg.Guider`."""

from typing import Any

from fastguide.hosts.diffusers.guide import attach, make_request
from fastguide.hosts.diffusers.two_passes import TwoPasses
from fastguide.sampling.guidance import Omega
from fastguide.step.rules import GuidanceRule


class Guider(TwoPasses):
    """Our guidance as a part of a modular pipeline: `pipe.update_components(guider=fg.Guider(pipe, omega=schedule))`.

    A guider is told neither the latents nor the sigmas. So this one only carries the request, and while it is the
    guider of `pipe`, that pipeline's calls run as they would in `fg.guide`.
    """

    def __init__(self, pipe: Any, *, omega: Omega, rule: GuidanceRule | None = None, record: bool = False) -> None:
        super().__init__()
        self.request = make_request(pipe, omega, rule, record, None)
        attach(pipe, None)

    def save_config(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a guider's config cannot hold a schedule: save it with schedule.save(folder)")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("an fg.Guider guides only the calls of the pipeline that it was made for")
