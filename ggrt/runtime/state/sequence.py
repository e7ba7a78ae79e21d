"""A sequence: its tokens, and what the model has made of them so far."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.errors import ContextFullError, InputError, larger
from ggrt.formats.prompt_cache import PromptCacheFile, StoredHead, StoredStates
from ggrt.graph.values import PAGE
from ggrt.runtime.state.cache import Cache
from ggrt.runtime.state.prefixes import PageKey, common_prefix
from ggrt.runtime.state.store import Store
from ggrt.scheduler.batch import Shift
from ggrt.scheduler.plan import Pass
from ggrt.scheduler.work import MAX_CONTEXT

_CHECKPOINT_SPACING = 16  # tokens. To run fewer again costs about what a checkpoint's extra pass does.
_ROLLING_SPACING = 64  # tokens of a reply, beside which one copy of the state costs little


class Snapshot(NamedTuple):
    """A sequence's state, in a form that any runner of the same model and cache types can restore."""

    tokens: list[int]
    long: bool  # whether its keys have LongRoPE's long factors
    heads: list[StoredHead]
    rows: Iterable[NDArray[np.uint8]]  # for each of `heads`: (positions from its first on, bytes)
    states: StoredStates

    @classmethod
    def of(cls, file: PromptCacheFile) -> "Snapshot":
        return cls(file.tokens, bool(file.long), file.heads, file.rows(), file.states())


class Sequence:
    """One text in a runner. Its first `computed` tokens have run, and the rest are pending until a step.

    Whenever the state of some tokens is lost, they become pending again. So no method here runs the model.
    """

    def __init__(self, cache: Cache) -> None:
        """Open an empty sequence."""
        if not cache.unused:
            raise InputError("no more sequences can be open at once", "free one")
        self.number = cache.unused.pop()
        self.tokens: list[int] = []
        self.computed = 0
        self.long = False  # whether its keys have LongRoPE's long factors
        self._cache, self._plan = cache, cache.programs.plan
        self._unshifted = MAX_CONTEXT  # tokens whose state is what a fresh run would give
        self._variant = b""  # of the model that its state comes from, such as the scales of adapters
        self._keys: list[PageKey] = []  # of its whole pages, as far as they have been needed
        self._marks: set[int] = set()  # the lengths at which a checkpoint is yet to be taken
        self._saved = 0  # the length at its latest checkpoint

    @property
    def pending(self) -> range:
        """The positions that have yet to run."""
        return range(self.computed, len(self.tokens))

    @property
    def shifted(self) -> bool:
        """Whether some of its state has seen tokens that are gone."""
        return self._unshifted < self.computed

    def extend(self, tokens: Iterable[int]) -> None:
        tokens, context = (
            checked_tokens(tokens, self._plan.graph.vocabulary_size),
            self._plan.work.context,
        )
        if (length := len(self.tokens) + len(tokens)) > context:
            raise ContextFullError(
                f"{length} tokens do not fit in a context of {context}",
                "use a shorter text",
                larger("context"),
            )
        beyond = self._plan.graph.long_rope_beyond
        if beyond is not None and self.long != (length > beyond):  # all tokens must have the same factors
            self._rewind(0)
            self.long, self._keys = not self.long, []
        elif self._resume_point(self.computed) < self.computed:  # a pass was cut short
            self._rewind(self.computed)
        self.tokens += tokens

    def replace(self, tokens: list[int], reusable: int | None = None, variant: bytes = b"") -> None:
        """Hold these tokens instead, and reuse what this or any other sequence has run of them.

        The last is left pending, since no logits are kept, or all but the first `reusable`. Only what has
        run on the same `variant` of the model is reused.
        """
        reusable = len(tokens) - 1 if reusable is None else reusable
        if variant != self._variant:
            self.clear()
            self._variant = variant
        self.truncate(common_prefix(self.tokens, tokens[:reusable]))
        self.extend(tokens[len(self.tokens) :])
        checkpoints, stores = self._cache.checkpoints, self._cache.stores
        found, lasting = self._found(stores, reusable), checkpoints.lasting
        reach = self._found(lasting, reusable) if lasting else reusable  # given a checkpoint for the others
        lengths = range(max(found, self.computed) + 1, reach + 1)
        if later := checkpoints.matching(self.tokens, self._seed, lengths):
            length = later[-1].length
            if not lasting or self._found(lasting, length) == length:
                stores, found = lasting, length
        elif not checkpoints.count and 0 < (rest := found % PAGE) < self._cache.least_in_page:
            found -= rest if self._found(stores, found - rest) == found - rest else 0
        if found > self.computed:
            self._rewind(0, offer=True)
            for store in stores:
                store.adopt(self.number, self._page_keys(found))
            self._rewind(found)
        if lasting and reach > self.computed:  # the next prompt that starts like this one will find it
            self.mark(reach)

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        if length < 0:
            raise InputError(f"cannot keep {length} tokens", "ask for 0 or more")
        wanted = min(length, self.computed)
        self.take_back(length)
        if self.computed < wanted:  # a caller that goes back to a place once may well do so again
            self.mark(wanted)

    def room_for_draft(self) -> int:
        """Count the tokens that could share a pass with the pending ones, and be taken back without a trace.

        They must not switch LongRoPE's factors. Nor may they push the first page out of a window, since that
        decides how a later shift is done, or carry a reply past the place of its next rolling checkpoint.
        """
        rolls, due = self._cache.recurrent and self._cache.checkpoints.count, self._saved + _ROLLING_SPACING
        ends = (
            self._plan.work.context,
            self.computed + self.until_mark(self.computed),
            None if self.long else self._plan.graph.long_rope_beyond,
            due if rolls and due > self.computed else None,
            *(store.intact_until(self.number) for store in self._cache.paged),
        )
        return max(0, min(filter(None, ends)) - len(self.tokens))

    def back_up(self) -> bool:
        """Prepare to take back the tokens that run next. Return False if there is no room for that."""
        return not self._cache.recurrent or self._cache.recurrent.back_up(self.number)

    def take_back(self, length: int) -> None:
        """Truncate, and ask for no checkpoint. A recurrent state goes back to its backup."""
        wanted = min(length, self.computed)
        if self._cache.recurrent:
            self._cache.recurrent.take_back(self.number, wanted)
        self._rewind(wanted)
        self._marks = {mark for mark in self._marks if mark <= length}
        del self._keys[length // PAGE :], self.tokens[length:]

    def mark(self, length: int) -> None:
        """Ask for a checkpoint when `length` tokens have run, unless there will be one shortly before."""
        checkpoints, near = self._cache.checkpoints, range(length - _CHECKPOINT_SPACING + 1, length + 1)
        if not checkpoints.count or any(mark in near for mark in (0, *self._marks)):
            return
        if taken := checkpoints.matching(self.tokens, self._seed, near):
            checkpoints.renew(taken[-1])
        elif length >= self.computed:
            self._marks.add(length)
            self._take_due_checkpoint()

    def mark_progress(self) -> None:
        """Take a rolling checkpoint now and then in a reply, which Ctrl-C or a stop string may cut short.

        Only a recurrent state needs that. A window can go back a few tokens by itself.
        """
        if self._cache.recurrent and self.computed - self._saved >= _ROLLING_SPACING:
            self._checkpoint(self.computed, rolling=True)

    def until_mark(self, position: int) -> int:
        """Count the tokens from `position` on that can share a pass, which must end at a checkpoint."""
        return min((mark for mark in self._marks if mark > position), default=MAX_CONTEXT) - position

    def shift(self, keep: int, discard: int) -> None:
        """Forget the `discard` tokens after the first `keep`, and move the later ones up to close the gap."""
        if min(keep, discard) < 0 or keep + discard > len(self.tokens):
            raise InputError(
                f"cannot keep {keep} and discard {discard} of {len(self.tokens)} tokens", "ask for fewer"
            )
        if not discard:
            return
        later, moved = self.tokens[keep + discard :], range(keep, self.computed - discard)
        # While cells move they stand for nothing, and an interruption must not leave them claimed.
        self.commit(min(keep, self.computed))
        if not self._can_move(moved):
            self.truncate(keep)
            self.tokens += later
            return
        self._unshifted, self._marks = min(self._unshifted, keep), set()
        del self._keys[keep // PAGE :], self.tokens[keep : keep + discard]
        self.reserve(moved)
        self._cache.programs.batch.set_shift(Shift(self.number, keep + discard, len(moved), discard))
        self._cache.programs.submit(Pass.SHIFT, 0, {}, long=self.long)
        for store in self._cache.stores:
            store.truncate(self.number, moved.stop)
        self.computed = moved.stop

    def fork(self, empty: "Sequence | None" = None) -> "Sequence":
        """Open a copy, or make an `empty` sequence one. The two share their pages until one writes."""
        other = empty or Sequence(self._cache)
        self._rewind(self.computed)
        other.tokens, other._keys = self.tokens.copy(), self._keys.copy()
        for store in self._cache.stores:
            store.fork(self.number, other.number)
        other._variant = self._variant
        other.computed, other.long, other._unshifted = self.computed, self.long, self._unshifted
        return other

    def snapshot(self) -> Snapshot:
        """Return the state of the tokens that have run. Its rows are read lazily, so use it at once."""
        self._rewind(self.computed)
        held = {
            slot: range(min(store.oldest(self.number), self.computed), self.computed)
            for slot, store in self._cache.store_of.items()
        }

        def rows() -> Iterator[NDArray[np.uint8]]:
            for slot, store in self._cache.store_of.items():
                yield from store.read(self.number, slot, held[slot])

        stores = self._cache.store_of.items()
        heads = [
            StoredHead(held[slot].start, size) for slot, store in stores for size in store.row_sizes(slot)
        ]
        return Snapshot(self.tokens[: self.computed], self.long, heads, rows(), self._stored_states())

    def restore(self, snapshot: Snapshot, length: int | None = None) -> None:
        """Hold the first `length` tokens of a snapshot.

        They are pending if a window had lost them, or if they follow the last recurrent state that it has.
        """
        tokens, heads = snapshot.tokens[:length], iter(snapshot.heads)
        firsts = dict.fromkeys(self._cache.paged, 0)
        for slot, store in self._cache.store_of.items():
            firsts[store] = max(firsts[store], *(next(heads).first for _ in store.row_sizes(slot)))
        self.truncate(0)
        self.extend(tokens)
        self.long = snapshot.long
        recurrent, lengths = self._cache.recurrent, [n for n in snapshot.states.lengths if n <= len(tokens)]
        count = max(lengths, default=0) if recurrent else len(tokens)
        if count < len(tokens):
            self.mark(len(tokens))
        if max(firsts.values(), default=0) >= count:
            return
        self._cache.check_room({self.number: range(count)})
        held = {store: store.restart(self.number, range(first, count)) for store, first in firsts.items()}
        arrays = (
            rows[: count - head.first] for head, rows in zip(snapshot.heads, snapshot.rows, strict=True)
        )
        try:
            for slot, store in self._cache.store_of.items():
                store.write(self.number, slot, held[store], arrays)
            self.commit(count)
            for state_length, state in zip(lengths, snapshot.states.arrays, strict=False):
                assert recurrent
                recurrent.load(self.number, state_length, state)
                self._checkpoint(state_length)
        finally:
            self._rewind(self.computed)

    def clear(self) -> None:
        """Forget all tokens. Other sequences can still find their pages, until the room is needed."""
        self._rewind(0, offer=True)
        self.tokens, self._keys, self._marks = [], [], set()

    def free(self) -> None:
        """Clear the sequence, and close it."""
        self.clear()
        self._cache.unused.append(self.number)

    def reserve(self, positions: range) -> None:
        """Make positions writable. The runner calls this before a micro-batch, and `commit` after."""
        for store in self._cache.stores:
            store.reserve(self.number, positions)

    def commit(self, length: int) -> None:
        keys = self._page_keys(min(length, self._unshifted)) if length > self.computed else []
        for store in self._cache.stores:
            store.commit(self.number, length, keys)
        self.computed = length
        self._take_due_checkpoint()

    def _rewind(self, length: int, *, offer: bool = False) -> None:
        """Keep the state of at most `length` tokens: as many as every store can go on from.

        A checkpoint fills in for the stores that cannot go back so far by themselves.
        """
        stores, checkpoints, point = self._cache.stores, self._cache.checkpoints, self._resume_point(length)
        later = checkpoints.matching(
            self.tokens, self._seed, range(point + 1, min(length, self._unshifted) + 1)
        )
        self.computed = length = later[-1].length if later else point
        self._saved = min(self._saved, length)
        if length <= self._unshifted:
            self._unshifted = MAX_CONTEXT
        stale = [store for store in stores if store.resume_point(self.number, length) < length]
        for store in stores:
            store.truncate(self.number, 0 if store in stale else length, offer=offer)
        if later:
            checkpoints.load(later[-1], self.number, stale)
            if self._resume_point(length) < length:
                self._rewind(0)

    def _resume_point(self, length: int) -> int:
        """Return the most tokens, up to `length`, that every store can go on from as it is."""
        stores = self._cache.stores
        while (
            point := min((store.resume_point(self.number, length) for store in stores), default=length)
        ) < length:
            length = point
        return length

    def _take_due_checkpoint(self) -> None:
        if self.computed in self._marks:
            self._marks.remove(self.computed)
            self._checkpoint(self.computed)

    def _checkpoint(self, length: int, *, rolling: bool = False) -> None:
        if length <= self._unshifted and self._resume_point(length) == length:
            self._cache.checkpoints.save(self.number, self.tokens[:length], self._seed, rolling=rolling)
            self._saved = length

    def _stored_states(self) -> StoredStates:
        """Return the recurrent state, after those at the checkpoints that led to it."""
        checkpoints, length = self._cache.checkpoints, self.computed
        if not (store := self._cache.recurrent):
            return StoredStates()
        earlier = checkpoints.matching(self.tokens, self._seed, range(length))

        def arrays() -> Iterator[NDArray[np.uint8]]:
            yield from (checkpoints.bytes_of(checkpoint, store) for checkpoint in earlier)
            if length:
                store.save(self.number, length, latest := np.empty(store.checkpoint_bytes, np.uint8))
                yield latest

        lengths = [checkpoint.length for checkpoint in earlier] + [length] * bool(length)
        return StoredStates(store.checkpoint_bytes, lengths, arrays())

    def _can_move(self, positions: range) -> bool:
        """Say whether a shift can fill these positions from later ones, without running any token again.

        A window that has moved on lacks entries that closing the gap brings back into sight, and a learned
        position cannot be taken out of a key. Nor can tokens be taken out of a recurrent state.
        """
        lost = any(store.oldest(self.number) for store in self._cache.paged)
        possible = Pass.SHIFT in self._plan.passes and not self._plan.graph.learned_positions
        return bool(positions) and possible and not lost and self._cache.has_room({self.number: positions})

    @property
    def _seed(self) -> bytes:
        """What its state depends on, besides its tokens."""
        return bytes([self.long]) + self._variant

    def _page_keys(self, length: int) -> list[PageKey]:
        """Return the keys of the pages of the first `length` tokens."""
        if not self._plan.work.batches_requests or length <= 0:
            return []
        keys, (whole, rest) = self._keys, divmod(length, PAGE)

        def key(column: int, size: int) -> PageKey:
            before = keys[column - 1].after if column else self._seed
            return PageKey(before, self.tokens[column * PAGE : column * PAGE + size])

        while len(keys) < whole:
            keys.append(key(len(keys), PAGE))
        return keys[:whole] + ([key(whole, rest)] if rest else [])

    def _found(self, stores: list[Store], length: int) -> int:
        """Return the most tokens, up to `length`, after which all these stores could go on from others'."""
        while length > 0:
            keys = self._page_keys(length)
            if (count := min((store.find(keys) for store in stores), default=0)) == length:
                return length
            length = count
        return 0


def checked_tokens(tokens: Iterable[int], vocabulary: int) -> list[int]:
    """Return the ids as a list, or refuse one that is outside the vocabulary. Kernels do not check bounds."""
    checked = []
    for token in tokens:
        if not 0 <= token < vocabulary or token != int(token):
            raise InputError(f"there is no token {token}", f"use ids from 0 to {vocabulary - 1}")
        checked.append(int(token))
    return checked
