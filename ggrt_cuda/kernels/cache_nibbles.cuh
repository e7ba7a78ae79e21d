// The rarer quantized entries of the cache, of four and five bits. They are mixed, sliced and grouped as
// those of cache_blocks.cuh are. In the place of its scale a block has a tail: the fields that come before
// its nibbles in a GGUF file.
#pragma once

#include "cache_blocks.cuh"
#include "levels.cuh"

// A value is scale * level + minimum. Each way to round says what a code's level is, and chooses the rest.
struct Rounded {
    float scale, minimum;
    u32 codes[8];
};

template <int BITS_>
struct AroundZero {
    static constexpr int BITS = BITS_, OFFSET = 1 << (BITS - 1);
    static constexpr bool HAS_MINIMUM = false;

    static INLINE float level(u32 code) { return int(code) - OFFSET; }

    static INLINE Rounded round(const float (&values)[8], float peak) {
        Rounded rounded = {lowest_at_peak(values, peak, -OFFSET)};
        const float inverse = peak > 1e-30f ? 1 / rounded.scale : 0;
        UNROLL for (int i = 0; i < 8; i++)
            rounded.codes[i] = min(__float2int_rn(values[i] * inverse), OFFSET - 1) + OFFSET;
        return rounded;
    }
};

template <int BITS_>
struct FromLeast {
    static constexpr int BITS = BITS_;
    static constexpr bool HAS_MINIMUM = true;

    static INLINE float level(u32 code) { return code; }

    static INLINE Rounded round(const float (&values)[8], float peak) {
        const float least = -block_greatest(values, -1), greatest = block_greatest(values);
        const float span = peak == peak ? greatest - least : peak;  // or NaN
        Rounded rounded = {span / ((1 << BITS) - 1), least};
        const float inverse = span > 1e-30f ? 1 / rounded.scale : 0;
        UNROLL for (int i = 0; i < 8; i++)
            rounded.codes[i] = __float2int_rn((values[i] - least) * inverse);
        return rounded;
    }
};

// The nearest levels, and then the scale that fits them best.
struct Uneven {
    static constexpr int BITS = 4;
    static constexpr bool HAS_MINIMUM = false;

    static INLINE float level(u32 code) { return UnevenLevels::at(code); }

    static INLINE Rounded round(const float (&values)[8], float peak) {
        const float inverse = peak > 1e-30f ? 1 / lowest_at_peak(values, peak, level(0)) : 0;
        Rounded rounded = {};
        float products = 0, squares = 0;
        UNROLL for (int i = 0; i < 8; i++) {
            u32& code = rounded.codes[i];
            UNROLL for (int step = 8; step > 0; step /= 2)
                if (2 * values[i] * inverse > level(code + step - 1) + level(code + step)) code += step;
            products += level(code) * values[i], squares += level(code) * level(code);
        }
        rounded.scale = reduce_lanes<Sum, 4>(products) / reduce_lanes<Sum, 4>(squares);
        return rounded;
    }
};

template <class Rounding>
struct NibbleEntry {
    static constexpr bool MIXED = true, FIVE_BITS = Rounding::BITS == 5;
    static constexpr int HALVES = 1 + Rounding::HAS_MINIMUM, TAIL = HALVES + 2 * FIVE_BITS;  // of u16

    u32* nibbles;
    u16* tails;

    static INLINE constexpr int bytes(int size) { return size / MIXED_VALUES * (16 + TAIL * sizeof(u16)); }

    INLINE NibbleEntry(u8* entries, u64 entry, int size) {
        const int slices = size / 8, blocks = size / MIXED_VALUES, place = entry % ENTRY_GROUP;
        u8* group = entries + (entry - place) * bytes(size);
        nibbles = reinterpret_cast<u32*>(group) + place * slices;
        tails = reinterpret_cast<u16*>(group + ENTRY_GROUP * slices * sizeof(u32)) + place * blocks * TAIL;
    }

    struct Slice {
        u32 nibbles;
        u16 scale, minimum;
        u32 fifths;  // a bit for each value

        // Still mixed.
        INLINE float at(int i) const {
            const u32 code = (nibbles >> 4 * i & 15) | (FIVE_BITS ? (fifths >> i & 1) << 4 : 0);
            const float scaled = Rounding::level(code) * from_half(scale);
            return Rounding::HAS_MINIMUM ? scaled + from_half(minimum) : scaled;
        }

        // Still mixed, and divided by MIXED_VALUES, so that f16 holds them whenever it holds the values.
        INLINE uint4 halves() const {
            constexpr float SHRINK = 1.0f / MIXED_VALUES;
            const auto pair = [&](int i) { return to_halves(at(i) * SHRINK, at(i + 1) * SHRINK); };
            return {pair(0), pair(2), pair(4), pair(6)};
        }

        INLINE void decode(float (&values)[8]) const {
            UNROLL for (int i = 0; i < 8; i++) values[i] = at(i);
            mix(values, 1.0f / MIXED_VALUES);
        }
    };

    static INLINE Slice encode(float (&values)[8]) {
        mix(values, 1);
        const Rounded rounded = Rounding::round(values, block_peak(values));
        Slice slice = {0, to_half(rounded.scale), to_half(rounded.minimum), 0};
        UNROLL for (int i = 0; i < 8; i++) {
            slice.nibbles |= (rounded.codes[i] & 15) << 4 * i;
            slice.fifths |= (rounded.codes[i] >> 4 & 1) << i;
        }
        return slice;
    }

    INLINE Slice slice(int i) const {
        const u16* tail = tails + i / 4 * TAIL;
        return {nibbles[i], tail[0], tail[HALVES - 1], FIVE_BITS ? fifths_of(i) : 0u};
    }

    INLINE void set_slice(int i, Slice slice) const {
        u16* tail = tails + i / 4 * TAIL;
        nibbles[i] = slice.nibbles;
        if (FIVE_BITS) fifths_of(i) = slice.fifths;
        if (i % 4 == 0) tail[0] = slice.scale;
        if (i % 4 == 0 && Rounding::HAS_MINIMUM) tail[1] = slice.minimum;
    }

    INLINE u8& fifths_of(int i) const { return reinterpret_cast<u8*>(tails + i / 4 * TAIL + HALVES)[i % 4]; }
};

using Q5_0Entry = NibbleEntry<AroundZero<5>>;
using Q4_1Entry = NibbleEntry<FromLeast<4>>;
using Q5_1Entry = NibbleEntry<FromLeast<5>>;
using IQ4_NLEntry = NibbleEntry<Uneven>;
