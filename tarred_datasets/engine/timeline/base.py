"""What a Loader asks of either kind of timeline."""

from typing import Protocol, TypeAlias

from tarred_datasets.engine.timeline.makeup import Makeup
from tarred_datasets.plan.course.itinerary import Itinerary
from tarred_datasets.plan.schedule import Schedule, Seat
from tarred_datasets.plan.state import State

Steps: TypeAlias = Schedule | Itinerary
Consumed: TypeAlias = dict[str | None, dict[str, float]]


class Timeline(Protocol):
    """The start of a pass. It never changes: moving on gives another, which shares its plans.

    `steps` is always what `pass_for` gave, and `taken` counts the batches of that which have been delivered.
    """

    @property
    def makeup(self) -> Makeup: ...

    def epoch_for(self, seat: Seat) -> int: ...

    def length(self, seat: Seat) -> int:
        """The steps of a whole pass."""

    def pass_for(self, seat: Seat) -> Steps:
        """The steps from here to the end of the pass."""

    def whole_pass(self, epoch: int, seat: Seat) -> Steps: ...

    def at_epoch(self, epoch: int) -> "Timeline": ...

    def after(self, seat: Seat, steps: Steps, taken: int) -> "Timeline":
        """The start after so many batches, which is that of the next pass if they are all."""

    def state(self, seat: Seat, steps: Steps, taken: int) -> State: ...

    def consumed(self, seat: Seat, steps: Steps, taken: int) -> Consumed: ...
