// The types in which a nibble picks one of 16 levels.
#pragma once

#include "formats_small.cuh"
#include "levels.cuh"

// Of nibbles that are laid out as Q4_0's.
template <class Table>
INLINE Integers leveled(const u32 (&quants)[4], float scale) {
    Integers group;
    UNROLL for (int i = 0; i < 4; i++) Table::look_up(quants[i], group.words[i], group.words[i + 4]);
    group.set_scale(scale);
    return group;
}

struct IQ4_NL : SmallBlocks<4> {
    static INLINE Integers unpack(const Packed& packed, int) {
        return leveled<UnevenLevels>(packed.quants, from_half(packed.tail[0]));
    }
};

// Eight groups. The tail has a half, then the high pairs and the low nibbles of their 6-bit scales.
struct IQ4_XS {
    static constexpr int SIZE = QUANT_GROUP;

    struct Packed {
        u32 quants[4], tail[2];
    };

    static INLINE void fetch(Packed& packed, Matrix matrix, u64 group) {
        load(packed.quants, matrix.bodies + group * 16);
        load(packed.tail, matrix.tails + group / 8 * 8);
    }

    static INLINE Integers unpack(const Packed& packed, u32 number) {
        const int low = packed.tail[1] >> number % 8 * 4 & 15;
        const int high = packed.tail[0] >> 16 + number % 8 * 2 & 3;
        return leveled<UnevenLevels>(packed.quants, from_half(packed.tail[0]) * (low + 16 * high - 32));
    }
};

// One group, whose tail is the exponent of its scale.
struct MXFP4 {
    static constexpr int SIZE = QUANT_GROUP;

    struct Packed {
        u32 quants[4], exponent;
    };

    static INLINE void fetch(Packed& packed, Matrix matrix, u64 group) {
        load(packed.quants, matrix.bodies + group * 16);
        load_byte(packed.exponent, matrix.tails + group);
    }

    static INLINE Integers unpack(const Packed& packed, int) {
        // 2 ** (exponent - 128), the least two of which are subnormal.
        const u32 bits = packed.exponent < 2 ? packed.exponent + 1 << 21 : packed.exponent - 1 << 23;
        Integers group = leveled<FloatLevels>(packed.quants, __uint_as_float(bits));
        group.lift = 4;  // so that a scale vanishes only when all of its weights would
        return group;
    }
};

// Eight bytes of nibbles and an unsigned E4M3 scale for each 16 weights. Once bodies and tails are apart,
// nothing shows that a block has two groups.
struct NVFP4 : SmallBlocks<4> {
    // Moved to a half's place, the bits stand for 1/256 of their value. The code for NaN counts as zero.
    static INLINE float halved_scale(u32 byte) {
        return 128 * from_half(byte == 0x7f ? 0 : (byte & 0x7f) << 7);
    }

    static INLINE Integers unpack(const Packed& packed, int) {
        Integers group;
        UNROLL for (int i = 0; i < 4; i++) {
            u32* words = group.words + i / 2 * 4 + i % 2;
            FloatLevels::look_up(packed.quants[i], words[0], words[2]);
        }
        group.set_scales(halved_scale(packed.tail[0] & 0xff), halved_scale(packed.tail[0] >> 8));
        return group;
    }
};
