"""Keeps a loader's position, and decides where each pass begins and how it ends.

A position is a plan and the number of batches handed out from it. Nothing here reads a record.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, TypeAlias

from shardwire.order.cut import Tail
from shardwire.order.plan import Plan
from shardwire.torch.ranks import Ranks
from shardwire_core.errors import ConfigError

# A peek or a sanity check takes no more batches than this. A longer pass may have been training.
_FEW_BATCHES: Final = 5

# What a trainer reads a loader for: to evaluate, to train an epoch a pass, or to train for a number
# of steps a pass, across the ends of epochs.
Use: TypeAlias = Literal["evaluation", "epochs", "steps"]


class Position:
    """Where a loader is. It calls `on_move` before it jumps, to end the pass that is running."""

    def __init__(
        self,
        make_plan: Callable[..., Plan],
        ranks: Ranks,
        on_move: Callable[[], None],
        *,
        tail: Tail | None,
        rewind: bool | None,
        is_mix: bool,
        with_info: bool,
    ) -> None:
        self._make_plan, self._ranks, self._on_move = make_plan, ranks, on_move
        self._tail, self._rewind, self._is_mix, self._with_info = tail, rewind, is_mix, with_info
        rank, world_size = ranks.so_far()  # so that a warning about the global batch is right
        self.plan = make_plan(
            tail="pad" if tail is None else tail, rank=rank, world_size=world_size
        )
        self.taken = 0
        self.use: Use | None = None
        self._origin: Plan | None = None  # where the last pass began, unless moved since
        self._skipped_from: int | None = None  # an epoch, until a batch is read after a `skip`
        self._just_restored = self._nothing_left = self._warned = False

    @property
    def has_fixed_order(self) -> bool:
        """Whether an epoch that is cut short leaves out records that the next will not choose."""
        return not self._rewind and (not self.plan.shuffle or self._is_mix)

    def state(self, unread: int = 0) -> dict[str, Any]:
        """Returns the state to save, with the last `unread` batches counted as not handed out."""
        return self.plan.state(max(self.taken - unread, 0))

    def onward(self, state: dict[str, Any] | None = None) -> Plan:
        """Returns the plan from the position on, for the ranks as they are known now.

        It pads instead of spreading, which takes the same steps and is never refused.
        """
        rank, world_size = self._ranks.so_far()
        tail = "pad" if self._tail in (None, "spread") else self._tail
        state = state or self.state()
        plan = self._make_plan(state=state, rank=rank, world_size=world_size, tail=tail)
        if plan.batches_per_epoch and not plan.rest_of_epoch():  # all that is left is dropped
            return plan.at_epoch(plan.start_epoch + 1)
        return plan

    def restore(self, state: Mapping[str, Any]) -> None:
        self._move_to(self.onward().resume(state))
        self._just_restored = True

    def set_epoch(self, epoch: int) -> None:
        here = self.onward()
        there = here.at_epoch(epoch)
        # A state saved at an epoch's last batch lies in the next epoch, while the loop that saved
        # it goes back into the old one. That epoch has nothing left, and must not be repeated.
        # Nor must an epoch whose rest was skipped.
        skipped = self._skipped_from is not None and self._skipped_from <= epoch < here.start_epoch
        self._nothing_left = skipped or (
            self._just_restored
            and there.start_epoch == here.start_epoch - 1
            and here.state(0)["offset"] == 0
        )
        if there.start_epoch != here.start_epoch and not self._nothing_left:
            self._move_to(there)

    def skip(self, batches: int) -> None:
        self._ranks.for_reading()
        plan, first = self._plan_of_pass(goes_on=True), self._skipped_from
        if first is None:  # the loop of a restored run may be in the epoch before; see `set_epoch`
            first = plan.start_epoch - (self._just_restored and not plan.state(0)["offset"])
        origin, nothing_left = self._origin, self._nothing_left
        self._move_to(self.onward(plan.state(batches)) if plan else plan)
        self._skipped_from, self._origin, self._nothing_left = first, origin, nothing_left

    def use_for(self, use: Use | None) -> None:
        """Replaces the default that `shuffle` gives with what a trainer knows. None restores it."""
        if (start := self._restart()) is not None:
            self._move_to(start)
        self.use, self._origin = use, None

    def begin_pass(self, retry: bool) -> int:
        """Moves to where a pass begins, and returns its number of batches.

        With `retry` the pass is one that failed or skipped, and goes on where it was.
        """
        self._ranks.for_reading()
        nothing_left, origin, skipped_from = self._nothing_left, self._origin, self._skipped_from
        plan = self._plan_of_pass(goes_on=retry or skipped_from is not None)
        self._move_to(plan)
        if nothing_left or (retry and skipped_from not in (None, plan.start_epoch)):
            self._skipped_from = skipped_from
            return 0
        if count := len(plan.rest_of_epoch()):
            self._origin = origin if retry and origin is not None else plan
        else:
            self._move_to(plan.at_epoch(plan.start_epoch + 1))
        return count

    def _move_to(self, plan: Plan) -> None:
        self._on_move()
        self.plan, self.taken, self._origin, self._skipped_from = plan, 0, None, None
        self._just_restored = self._nothing_left = False

    def _evaluates(self) -> bool:
        return self.use == "evaluation" if self.use else not self.plan.shuffle

    def _restart(self) -> Plan | None:
        """Returns where the last pass began, if it was an evaluation and was abandoned."""
        goes_on = self._rewind is not None or (self.use is None and self._is_mix)
        if goes_on or self._origin is None or not self._evaluates():
            return None
        return self._origin if self._origin.start_epoch == self.onward().start_epoch else None

    def _plan_of_pass(self, goes_on: bool) -> Plan:
        plan = self.onward()
        if not goes_on and self._rewind and plan.state(0)["offset"]:
            plan = plan.at_epoch(plan.start_epoch)
        elif not goes_on and (start := self._restart()) is not None:
            plan, left = self.onward(start.state(0)), len(plan.rest_of_epoch())
            self._warn_of_restart(len(plan.rest_of_epoch()) - left)
        once = self._tail is None and not self._with_info and self._evaluates()
        return self._spread(plan) if once or self._tail == "spread" else plan

    def _spread(self, plan: Plan) -> Plan:
        state, ranks = plan.state(0), plan.world_size
        try:
            return self._make_plan(state=state, tail="spread", rank=plan.rank, world_size=ranks)
        except ConfigError as error:
            raise ConfigError(
                f"{plan.length:,} records, from position {state['offset']:,} on, cannot each come "
                f"once in equal numbers of non-empty batches of up to {plan.batch_size:,} on "
                f"{ranks:,} ranks. Pass with_info=True and count only the valid records, or "
                "choose a tail: 'exact' allows empty batches, and 'pad' repeats.",
                reason=error.reason,
            ) from None

    def _warn_of_restart(self, batches: int) -> None:
        if batches > _FEW_BATCHES and self.use is None and not self._warned:
            self._warned = True
            warnings.warn(
                f"This unshuffled loader starts again after a pass of {batches:,} batches. Pass "
                "rewind=False to go on where a pass stopped, or rewind=True if this is meant.",
                stacklevel=6,  # the user's loop
            )
