// The key-value cache: keys, and then values, each (heads, cells) entries, in pages of PAGE cells.
// A latent cache has only keys, and its values are read from those.
// An entry is padded with zeros to a multiple of ENTRY_MULTIPLE values.
#pragma once

#include "cache_blocks.cuh"
#include "cache_nibbles.cuh"

struct Cache {
    u8* keys;
    u8* values;
    const int* table;  // (sequences, columns): the page of each PAGE positions
    int columns;
    int heads;
    int cells;
    int key_size;  // without the padding
    int value_size;
    int value_entry_size;  // of the entries that hold the values, which in a latent cache are the keys
};

INLINE constexpr int padded_size(int size) { return ceil_div(size, ENTRY_MULTIPLE) * ENTRY_MULTIPLE; }

// Where one head of one sequence has its entries.
struct Pages {
    const int* table;
    u64 first;

    INLINE Pages(const Cache& cache, int sequence, int head)
        : table(cache.table + sequence * u64(cache.columns)), first(head * u64(cache.cells)) {}

    INLINE u64 entry(u32 position) const {
        return first + (u32(table[position / PAGE]) * PAGE + position % PAGE);
    }
};

// The float types that entries are kept in, named after their TensorType.

struct F16Entry {
    static constexpr bool MIXED = false;

    u16* values;

    static INLINE constexpr int bytes(int size) { return padded_size(size) * sizeof(u16); }

    INLINE F16Entry(u8* entries, u64 entry, int size)
        : values(reinterpret_cast<u16*>(entries) + entry * padded_size(size)) {}

    INLINE float get(int column) const { return from_half(values[column]); }
    INLINE void set(int column, float value) const { values[column] = to_half(value); }

    // Eight values, from a multiple of eight on.
    struct Slice {
        uint4 bits;

        INLINE float at(int i) const {
            const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
            return from_half(words[i / 2] >> i % 2 * 16);
        }
    };

    INLINE const Slice& slice(int i) const { return reinterpret_cast<const Slice*>(values)[i]; }
};

struct BF16Entry {
    static constexpr bool MIXED = false;

    u16* values;

    INLINE BF16Entry(u8* entries, u64 entry, int size)
        : values(reinterpret_cast<u16*>(entries) + entry * padded_size(size)) {}

    INLINE float get(int column) const { return __uint_as_float(u32(values[column]) << 16); }

    // To the nearest, with ties to even. Rounding could carry a NaN into the sign.
    INLINE void set(int column, float value) const {
        const u32 bits = __float_as_uint(value);
        values[column] = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
    }

    struct Slice {
        uint4 bits;

        INLINE float at(int i) const {
            const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
            return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
        }
    };

    INLINE const Slice& slice(int i) const { return reinterpret_cast<const Slice*>(values)[i]; }
};

struct F32Entry {
    static constexpr bool MIXED = false;

    float* values;

    INLINE F32Entry(u8* entries, u64 entry, int size)
        : values(reinterpret_cast<float*>(entries) + entry * padded_size(size)) {}

    INLINE float get(int column) const { return values[column]; }
    INLINE void set(int column, float value) const { values[column] = value; }

    struct Slice {
        float4 low, high;

        INLINE float at(int i) const {
            const float all[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            return all[i];
        }
    };

    INLINE const Slice& slice(int i) const { return reinterpret_cast<const Slice*>(values)[i]; }
};
