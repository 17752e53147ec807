"""What `fg.guide` or `fg.enable` was asked for."""

from dataclasses import dataclass
from typing import Any, Self

from fastguide.sampling.guidance import Guidance
from fastguide.sampling.report import Report


class Refusal(Exception):
    """Why a pipeline's loop cannot be guided. It reaches the user as a `TypeError` that names the class."""

    def of(self, kind: type) -> TypeError:
        return TypeError(f"fg.guide does not handle {kind.__name__}: {self}")


@dataclass(eq=False)
class Request:
    """A pipeline holds it, and so do that pipeline's copies."""

    guidance: Guidance  # whose omega is None where the call's own stands
    record: bool
    report: Report
    owner: int  # the id of the pipeline that it was made for
    ended: bool = False

    @property
    def changes(self) -> bool:
        """Whether the pipeline's own guidance may be replaced."""
        return self.guidance.omega is not None or self.guidance.rule is not None

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.ended:
            return type(None), ()
        raise TypeError(
            "a pipeline cannot be pickled while fastguide guides it, since its report and plan would stay behind: "
            "pickle it outside the block, or after fg.disable, and guide it again where it is loaded"
        )
