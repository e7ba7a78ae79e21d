// Tables in which a nibble picks one of 16 levels. The levels stay in registers, as operands of `permute`.
#pragma once

#include "ptx.cuh"

// Sixteen signed bytes, the first in the low bits of A.
template <u32 A, u32 B, u32 C, u32 D>
struct Levels {
    // Those of a word's four low nibbles, and those of its four high ones.
    static INLINE void look_up(u32 nibbles, u32& of_low, u32& of_high) {
        const u32 places = nibbles & 0x77777777, sides = 0x32103210 | (nibbles >> 1 & 0x44444444);
        u32 picked[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const u32 place = places >> 16 * i;
            picked[i] = permute(permute(A, B, place), permute(C, D, place), sides >> 16 * i);
        }
        of_low = permute(picked[0], picked[1], 0x6420);
        of_high = permute(picked[0], picked[1], 0x7531);
    }

    static INLINE int at(u32 nibble) {
        return int(permute(nibble & 8 ? C : A, nibble & 8 ? D : B, nibble & 7) << 24) >> 24;
    }
};

using UnevenLevels = Levels<0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535>;  // -127 to 113
using FloatLevels = Levels<0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc>;   // E2M1, doubled to be whole
