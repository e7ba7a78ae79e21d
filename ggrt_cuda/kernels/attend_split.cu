// Attention without tensor cores: for cards that have none, and for F32 and BF16 caches.
//
// A block has one split of the keys that a token sees, and HEADS query heads that share them. A team of
// LANES lanes has a key at a time, each lane SLICES slices of eight values. Everything is f32.
// Quantized entries stay mixed: the query is mixed to meet them, and the sums are unmixed at the end.

#include "attention.cuh"

template <class Key, class Value, int LANES, int SLICES, int HEADS>
__global__ void __launch_bounds__(ATTENTION_THREADS, 1) attend_split(const AttentionArguments args) {
    constexpr int WARPS = ATTENTION_THREADS / WARP, TEAMS = ATTENTION_THREADS / LANES;
    constexpr int AHEAD = SLICES == 1 ? 4 : 1;  // keys in flight for each team
    constexpr int PARTIAL = 2 + 8 * LANES * SLICES;
    __shared__ float of_warp[HEADS][WARPS][PARTIAL];

    const Cache& cache = args.cache;
    const int sharing = args.heads / cache.heads, bunches = ceil_div(sharing, HEADS);
    const u64 token = blockIdx.x / (cache.heads * bunches);
    const int cache_head = blockIdx.x / bunches % cache.heads, split = blockIdx.y;
    const int first_head = cache_head * sharing + blockIdx.x % bunches * HEADS;
    const int heads = min(HEADS, (cache_head + 1) * sharing - first_head);
    if (blockIdx.x + blockIdx.y == 0) {
        await_inputs();
        if (threadIdx.x == 0) *args.unmerged = gridDim.y > 1 ? *args.count : 0;
    }
    if (token >= *args.count) return await_inputs();

    const Pages pages(cache, args.sequences[token], cache_head);
    const int position = viewpoint(args, token), seen = position + 1 - first_seen(args, position);
    // A short context leaves the later splits with no keys.
    const int span = ceil_div(seen, gridDim.y * SPLIT_KEYS) * SPLIT_KEYS;
    await_inputs();
    const int start = first_seen(args, position) + split * span, end = min(start + span, position + 1);
    if (start >= end) return;

    const int team = threadIdx.x / LANES;
    const auto slice_of = [](int i) { return int(threadIdx.x % LANES) + i * LANES; };
    const float scale = args.scale * temperature(args, position);
    float query[HEADS][8 * SLICES], slope[HEADS];
    UNROLL for (int h = 0; h < HEADS; h++) {
        const int head = first_head + min(h, heads - 1);
        const float* row = args.queries + (token * args.heads + head) * cache.key_size;
        slope[h] = args.slopes ? args.slopes[head] : 0;
        UNROLL for (int i = 0; i < 8 * SLICES; i++) {
            const int column = 8 * slice_of(i / 8) + i % 8;
            query[h][i] = column < cache.key_size ? scale * row[column] : 0;
        }
        if constexpr (Key::MIXED) {
            UNROLL for (int i = 0; i < SLICES; i++) mix(query[h] + 8 * i, 1.0f / MIXED_VALUES);
        }
    }

    Softmax softmax[HEADS];
    float sums[HEADS][8 * SLICES] = {};
    for (int first = start; first < end; first += AHEAD * TEAMS) {
        // Beyond the end a team reads the last key again: other cells may hold NaN, which no weight hides.
        typename Key::Slice keys[AHEAD][SLICES] = {};
        typename Value::Slice values[AHEAD][SLICES] = {};
        UNROLL for (int k = 0; k < AHEAD; k++) {
            const u64 entry = pages.entry(min(first + k * TEAMS + team, end - 1));
            UNROLL for (int i = 0; i < SLICES; i++) {
                const int slice = slice_of(i);
                if (8 * slice < cache.key_size)
                    keys[k][i] = Key(cache.keys, entry, cache.key_size).slice(slice);
                if (8 * slice < cache.value_size)
                    values[k][i] = Value(cache.values, entry, cache.value_entry_size).slice(slice);
            }
        }

        UNROLL for (int h = 0; h < HEADS; h++) {
            float scores[AHEAD], greatest = minus_infinity();
            UNROLL for (int k = 0; k < AHEAD; k++) {
                float score = 0;
                UNROLL for (int i = 0; i < 8 * SLICES; i++) score += query[h][i] * keys[k][i / 8].at(i % 8);
                score = reduce_lanes<Sum, LANES>(score);
                if (args.softcap) score = capped(score, args.softcap);
                const int key = first + k * TEAMS + team;
                scores[k] = key < end ? score - slope[h] * (position - key) : minus_infinity();
                greatest = max(greatest, scores[k]);
            }
            const float shrink = softmax[h].raise(greatest);
            UNROLL for (int i = 0; i < 8 * SLICES; i++) sums[h][i] *= shrink;
            UNROLL for (int k = 0; k < AHEAD; k++) {
                const float weight = softmax[h].add(scores[k]);
                UNROLL for (int i = 0; i < 8 * SLICES; i++) sums[h][i] += weight * values[k][i / 8].at(i % 8);
            }
        }
    }

    // Join the teams of each warp, and then the warps.
    UNROLL for (int h = 0; h < HEADS; h++) {
        if constexpr (Value::MIXED) {
            UNROLL for (int i = 0; i < SLICES; i++) mix(sums[h] + 8 * i, 1.0f / MIXED_VALUES);
        }
        const float shrink = softmax[h].raise(reduce_lanes<Max>(softmax[h].greatest));
        const auto over_teams = [](float value) {
            UNROLL for (int distance = LANES; distance < WARP; distance *= 2)
                value += __shfl_xor_sync(ALL_LANES, value, distance);
            return value;
        };
        float* partial = of_warp[h][warp()];
        const float total = over_teams(softmax[h].total);
        if (lane() == 0) partial[0] = softmax[h].greatest, partial[1] = total;
        UNROLL for (int i = 0; i < 8 * SLICES; i++) {
            const float sum = over_teams(shrink * sums[h][i]);
            if (lane() < LANES) partial[2 + 8 * slice_of(i / 8) + i % 8] = sum;
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < heads * cache.value_size; i += ATTENTION_THREADS) {
        const int h = i / cache.value_size, column = i % cache.value_size;
        Softmax joined;
        const float sum = absorb(joined, of_warp[h][0], WARPS, PARTIAL, column);
        const int head = first_head + h;
        const Splits splits = {int((token * args.heads + head) * gridDim.y), ceil_div(seen, span)};
        Destination(args, token, head, splits, split, joined, column == 0).set(column, sum);
    }
}
