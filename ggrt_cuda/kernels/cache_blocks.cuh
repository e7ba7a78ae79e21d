// Quantized entries of the cache. Each block of 32 values is mixed by a Hadamard matrix, then rounded.
// Four neighbouring lanes have a block, a slice of eight values each, and the whole warp must take part.
#pragma once

#include "reduce.cuh"

constexpr int MIXED_VALUES = 32, ENTRY_GROUP = 16;

// Multiply by `factor` times Sylvester's matrix of +-1. Doing it twice multiplies by MIXED_VALUES.
INLINE void mix(float* slice, float factor) {
    UNROLL for (int distance = 1; distance < 8; distance *= 2) {
        UNROLL for (int i = 0; i < 8; i++) {
            if (i & distance) continue;
            const float first = slice[i], second = slice[i + distance];
            slice[i] = first + second, slice[i + distance] = first - second;
        }
    }
    UNROLL for (int i = 0; i < 8; i++) {
        UNROLL for (int distance = 1; distance < 4; distance *= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, slice[i], distance);
            slice[i] = lane() & distance ? other - slice[i] : other + slice[i];
        }
        slice[i] *= factor;
    }
}

INLINE float block_greatest(const float (&values)[8], float sign = 1) {
    float greatest = sign * values[0];
    UNROLL for (int i = 0; i < 8; i++) greatest = max(greatest, sign * values[i]);
    return reduce_lanes<Max, 4>(greatest);
}

// The largest magnitude in a block. Compared as integers, NaN is the largest, and so it reaches the scale.
INLINE float block_peak(const float (&values)[8]) {
    int magnitude = 0;
    UNROLL for (int i = 0; i < 8; i++) magnitude = max(magnitude, __float_as_int(values[i]) & 0x7fffffff);
    return __int_as_float(reduce_lanes<Max, 4>(magnitude));
}

// The scale that gives the side with the peak the lowest level, which has no positive twin.
INLINE float lowest_at_peak(const float (&values)[8], float peak, float lowest) {
    return peak / (block_greatest(values) >= peak ? lowest : -lowest);
}

// `Codes` is the integer that holds a slice's eight signed codes. Entries come in groups, with all their
// codes before all their scales, so that both are aligned and nothing is wasted.
template <class Codes>
struct BlockEntry {
    static constexpr bool MIXED = true;
    static constexpr int BITS = sizeof(Codes);

    Codes* codes;
    u16* scales;

    static INLINE constexpr int bytes(int size) {
        return size / 8 * sizeof(Codes) + size / MIXED_VALUES * sizeof(u16);
    }

    INLINE BlockEntry(u8* entries, u64 entry, int size) {
        const int slices = size / 8, blocks = size / MIXED_VALUES, place = entry % ENTRY_GROUP;
        u8* group = entries + (entry - place) * bytes(size);
        codes = reinterpret_cast<Codes*>(group) + place * slices;
        scales = reinterpret_cast<u16*>(group + ENTRY_GROUP * slices * sizeof(Codes)) + place * blocks;
    }

    struct Slice {
        Codes codes;
        u16 scale;

        // Still mixed.
        INLINE float at(int i) const {
            const int code = int(u32(codes >> BITS * i) << (32 - BITS)) >> (32 - BITS);
            return code * from_half(scale);
        }

        // Still mixed, and divided by MIXED_VALUES, so that f16 holds them whenever it holds the values.
        // A code, made unsigned, goes into the last bits of the half 1024. An exact fma then takes both off.
        INLINE uint4 halves() const {
            u32 pairs[4];
            UNROLL for (int i = 0; i < 4; i++) {
                if constexpr (BITS == 8) {
                    const u32 word = u32(codes >> i / 2 * 32) ^ 0x80808080;
                    const u32 raised = permute(word, 0x64, i % 2 ? 0x4342 : 0x4140);
                    pairs[i] = fma_halves(raised, 0x28002800, 0xd080d080);  // / 32 - 36
                } else {  // the second code stays four bits up
                    const u32 raised = permute(codes ^ 0x88888888, 0, 0x0101 * i) & 0x00f0000f | 0x64006400;
                    pairs[i] = fma_halves(raised, 0x18002800, 0xc080d008);  // / 32 - 32.25, and / 512 - 2.25
                }
                pairs[i] = fma_halves(pairs[i], scale * 0x10001u, 0);
            }
            return {pairs[0], pairs[1], pairs[2], pairs[3]};
        }

        INLINE void decode(float (&values)[8]) const {
            UNROLL for (int i = 0; i < 8; i++) values[i] = at(i);
            mix(values, 1.0f / MIXED_VALUES);
        }
    };

    static INLINE Slice encode(float (&values)[8]) {
        mix(values, 1);
        const float peak = block_peak(values);
        const float scale = BITS == 8 ? peak / 127 : lowest_at_peak(values, peak, -8);
        const float inverse = peak > 1e-30f ? 1 / scale : 0;
        Slice slice = {0, to_half(scale)};
        UNROLL for (int i = 0; i < 8; i++) {
            const int code = min(__float2int_rn(values[i] * inverse), (1 << (BITS - 1)) - 1);
            slice.codes |= Codes(code & ((1 << BITS) - 1)) << BITS * i;
        }
        return slice;
    }

    INLINE Slice slice(int i) const { return {codes[i], scales[i / 4]}; }

    INLINE void set_slice(int i, Slice slice) const {
        codes[i] = slice.codes;
        if (i % 4 == 0) scales[i / 4] = slice.scale;
    }
};

using Q8_0Entry = BlockEntry<u64>;
using Q4_0Entry = BlockEntry<u32>;
