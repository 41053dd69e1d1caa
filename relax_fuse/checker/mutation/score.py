"""What a run of the mutation suite found, beside what `np.allclose` would have."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from ..result import portable


@dataclass(frozen=True)
class Mutant:
    """One that changes some result by more than rounding."""

    seed: int
    subject: str  # "random graph", or the kind of model
    layer: str  # "graph" or "kernel"
    family: str
    fault: str
    fails_on_plain_inputs: bool
    fails: bool
    #: The least `t` at which `np.allclose(outputs, reference, t, t)` holds on the plain inputs.
    distance: float

    def __str__(self) -> str:
        return f"seed {self.seed}, {self.subject}, in a {self.layer}: {self.fault}"


@dataclass
class Score:
    first_seed: int
    mutants: list[Mutant] = field(default_factory=list)
    #: The `distance` of each right program, from which the mutants were made.
    right_distances: list[float] = field(default_factory=list)
    #: Right programs that failed the check.
    false_alarms: list[str] = field(default_factory=list)
    #: Right programs that were UNDECIDED. Their mutants count all the same.
    undecided: list[str] = field(default_factory=list)
    #: Seeds and mutants that gave no answer, and why. They are not counted.
    lost: list[str] = field(default_factory=list)
    #: How many other mutants there were, by the reason that they do not count.
    set_aside: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0

    def add(self, other: "Score") -> None:
        self.mutants += other.mutants
        self.right_distances += other.right_distances
        self.false_alarms += other.false_alarms
        self.undecided += other.undecided
        self.lost += other.lost
        self.set_aside += other.set_aside

    @property
    def survivors(self) -> list[Mutant]:
        return [mutant for mutant in self.mutants if not mutant.fails]

    @property
    def share(self) -> float:
        """Of the mutants that FAIL."""
        return 1 - len(self.survivors) / len(self.mutants) if self.mutants else 0.0

    @property
    def best_tolerance(self) -> float:
        """With hindsight: that which most exceeds its share of false alarms by its share found."""

        def merit(tolerance: float) -> float:
            found = _share_above([mutant.distance for mutant in self.mutants], tolerance)
            return found - _share_above(self.right_distances, tolerance)

        return max(sorted({0.0, *filter(math.isfinite, self.right_distances)}), key=merit)

    def _table(self) -> list[str]:
        tolerance = self.best_tolerance
        groups: dict[str, list[Mutant]] = {}
        for name in ("layer", "subject", "family"):
            for mutant in sorted(self.mutants, key=lambda mutant: getattr(mutant, name)):
                groups.setdefault(f"{name}: {getattr(mutant, name)}", []).append(mutant)
        cells = [["", "count", "check", "plain inputs only", "np.allclose"]]
        for name, group in {**groups, "all mutants": self.mutants}.items():
            found = ((m.fails, m.fails_on_plain_inputs, m.distance > tolerance) for m in group)
            shares = (f"{sum(column) / len(group):.1%}" for column in zip(*found, strict=True))
            cells.append([name, str(len(group)), *shares])
        right = len(self.right_distances)
        ours = f"{len(self.false_alarms) / max(right, 1):.1%}"
        theirs = f"{_share_above(self.right_distances, tolerance):.1%}"
        cells.append(["right programs", str(right), ours, "", theirs])
        widths = [max(map(len, column)) for column in zip(*cells, strict=False)]
        return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]

    def __str__(self) -> str:
        news: dict[str, Sequence[object]]
        news = {"survived": self.survivors, "false alarm": self.false_alarms}
        news |= {"undecided": self.undecided, "lost": self.lost}
        lines = [f"{title}: {item}" for title, items in news.items() for item in items]
        lines += [""] * bool(lines) + self._table()
        lines += ["", f"np.allclose has rtol = atol = {self.best_tolerance:.3g}, its best here"]
        if self.set_aside:
            reasons = (f"{count} {reason}" for reason, count in self.set_aside.most_common())
            lines.append(f"not counted: {', '.join(reasons)}")
        found = len(self.mutants) - len(self.survivors)
        run = f"from seed {self.first_seed}, in {self.seconds:.0f} s"
        return "\n".join([*lines, f"{found} of {len(self.mutants)} mutants FAIL, {run}"])

    def to_json(self) -> str:
        record = {"share": self.share, "best_tolerance": self.best_tolerance, **vars(self)}
        record["mutants"] = [asdict(mutant) for mutant in self.mutants]
        return json.dumps(portable(record), indent=2, allow_nan=False)


def _share_above(distances: Sequence[float], tolerance: float) -> float:
    return sum(distance > tolerance for distance in distances) / max(len(distances), 1)
