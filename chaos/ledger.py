"""What was done to a search, and so what it may be forgiven."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

# A point's group, name, step and value.
Reading = tuple[str, str, int, float]


@dataclass
class Ledger:
    # By attempt's UUID, the points that were cut from a journal before anyone had read them.
    cut: defaultdict[str, set[Reading]] = field(default_factory=lambda: defaultdict(set))
    # By checkpoint's UUID, when it was corrupted.
    corrupted: dict[str, float] = field(default_factory=dict)
    # By trial's id. No other fault may cost a restart.
    kills: Counter[int] = field(default_factory=Counter)
    finished_scripts: list[str] = field(default_factory=list)
