"""What `check` found, and how that reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_LISTED_GRADIENTS = 5


class RankUse(NamedTuple):
    """What one rank held and sent in the step."""

    weight_bytes: int
    calls: int
    traffic: dict[str, int]  # the bytes of its calls, by op


@dataclass(repr=False)
class Report:
    """The result of `sw.check`. It prints as a summary, and is true if the mesh matches the plain model."""

    mesh: str
    tolerance: float
    loss: float
    expected_loss: float
    loss_error: float
    gradient_errors: dict[str, float]  # by parameter name
    fallbacks: list[str]
    ranks: list[RankUse]
    work: list[float]  # each rank's multiplications, as a share of one device's
    module: str | None = None  # the name of the first one that differs; "" is the model itself
    in_backward: bool = False  # whether that module differs only in its weights' gradients

    @property
    def max_error(self) -> float:
        return max([self.loss_error, *self.gradient_errors.values()])

    @property
    def ok(self) -> bool:
        return self.max_error <= self.tolerance

    @property
    def wrong_gradients(self) -> list[str]:
        return [name for name, error in self.gradient_errors.items() if error > self.tolerance]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "matches" if self.ok else "DIFFERS from"
        lines = [
            f"{self.mesh} {verdict} one device: largest error {self.max_error:.1e}, tolerance {self.tolerance:.0e}.",
            f"Loss: {self.loss:.6g} on the mesh, {self.expected_loss:.6g} on one device.",
            *self._differences(),
            "Ops that fell back to gathering:" + ("" if self.fallbacks else " none."),
            *(f"  {text}" for text in self.fallbacks),
            f"{'rank':>4}  {'work':>5}  {'weights':>9}  {'traffic':>9}  {'calls':>5}",
        ]
        for rank, (weight_bytes, calls, traffic) in enumerate(self.ranks):
            ops = ", ".join(f"{op} {_size(traffic[op])}" for op in sorted(traffic, key=lambda op: -traffic[op])[:3])
            sizes = f"{_size(weight_bytes):>9}  {_size(sum(traffic.values())):>9}"
            lines.append(f"{rank:>4}  {self.work[rank]:>5.0%}  {sizes}  {calls:>5}  {ops}".rstrip())
        return "\n".join(lines)

    def _differences(self) -> list[str]:
        wrong, count = self.wrong_gradients, len(self.gradient_errors)
        if self.ok:
            return [f"Gradients: all {count} match."]
        if not math.isfinite(self.expected_loss):
            return ["The plain model's own loss is not finite, so nothing can be compared. Check the batch."]
        lines = []
        if self.module is not None:
            what = (
                "in its gradients; without pp and microbatches, all outputs match"
                if self.in_backward
                else "in its output"
            )
            lines.append(f"First module that differs: {self.module or 'the model itself'} ({what}).")
        lines.append(f"Gradients: {len(wrong)} of {count} differ.")
        worst = sorted(wrong, key=lambda name: -self.gradient_errors[name])[:_LISTED_GRADIENTS]
        return lines + [f"  {name}: error {self.gradient_errors[name]:.1e}" for name in worst]


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
