"""The integers that make up a block in each lane, and their way into its bytes."""

from collections.abc import Sequence
from itertools import accumulate

from ggrt.cpu.vector import I8, I16, I32, I64, Address, Variable, Vec
from ggrt.quantizing.encoders import formats
from ggrt.quantizing.encoders.lanes import Lanes


class Packer:
    """Holds a block's integers, by their numbers in `formats`."""

    def __init__(self, lanes: Lanes, fields: Sequence[formats.Field]) -> None:
        self._lanes, self._fields = lanes, fields
        self._word_count, self._spare_bits = divmod(sum(field.width for field in fields), 16)
        self.slots, self._words = lanes.vectors(formats.SLOTS, I32), lanes.vectors(self._word_count + 1, I32)

    def pack(self) -> None:
        """Pack the fields into 16-bit words, shifting them in from the top.

        No field straddles two words, so a word's last store is the complete one.
        """
        ends = accumulate(field.width for field in self._fields)
        table = [(*field, (end - 1) // 16) for field, end in zip(self._fields, ends, strict=True)]
        recent = Variable(self._lanes.emitter.full(0, I32))
        with self._lanes.each(table, I32) as (slot, low, width, word):
            recent.value = recent.value >> width | self.slots[slot.to(I64)] >> low << width.like(32) - width
            self._words[word.to(I64)] = recent.value >> 16

    def write(self, lane: Vec, block: Address) -> None:
        """Copy out one lane's packed block."""
        with self._lanes.emitter.loop(0, self._word_count) as i:
            (block + i * 2).store((self._words.at(i) + lane * 4).load(I32).to(I16))
        if self._spare_bits:  # an odd byte, which has come only halfway into its word
            last = (self._words.at(self._word_count) + lane * 4).load(I32)
            (block + self._word_count * 2).store((last >> 8).to(I8))
