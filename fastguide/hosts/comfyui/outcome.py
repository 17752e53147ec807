"""What the user is told after a sampler node has run."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Outcome:
    """Summed over the node's runs of its sampler, which are several under sequential context windows."""

    passes: int = 0
    stock_passes: int = 0
    error: float | None = None  # the largest estimate, if anything was forecast
    learned: bool = False
    remarks: list[str] = field(default_factory=list)

    def remark(self, text: str) -> None:
        self.remarks.append(f"{text[0].upper()}{text[1:]}.")

    def __str__(self) -> str:
        extra = self.passes - self.stock_passes
        if extra > 0:
            parts = [f"Ran {self.passes} model passes, where a stock run takes {self.stock_passes}."]
        else:
            saved = -extra / max(self.stock_passes, 1)
            parts = [f"Ran {self.passes} of {self.stock_passes} model passes, and saved {saved:.0%}."]
        if self.error is not None:
            percent = np.format_float_positional(100 * self.error, 2, fractional=False, trim="-")
            parts.append(f"Estimated error: {percent}%.")
        if self.learned:
            parts.append("This run has been learned from, so runs like it are now fast.")
        return " ".join(parts + self.remarks)
