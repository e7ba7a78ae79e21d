// Flash attention on the tensor cores, for any batch over F16 or quantized entries. Sums are f32.
//
// The rows of the products are the queries that read one KV head: a token's heads, then the next token's.
// So all of them share each tile of keys and values that passes through shared memory. A block has TEAMS
// teams of MEMBERS warps, a team 16 rows, and a thread the rows `quad` and `quad + 8` of those.
//
// The members of a team share out the columns of a head. Each scores its own columns of the keys, they add
// up their scores, and each then sums its own columns of the values. So a long head fits the registers with
// no product done twice, and a few rows still keep several warps busy.
//
// Quantized entries stay mixed: the query is mixed to meet them, and the sums are unmixed at the end.

#include "attention.cuh"

// KEYS entries of SIZE halves. One more piece to a row puts eight rows in eight different banks.
template <class Entry, int SIZE, int KEYS, int THREADS>
struct EntryTile {
    static_assert(PAGE % KEYS == 0, "a tile lies within a page");
    static constexpr int PIECES = SIZE / 8, ENTRY_BYTES = Entry::bytes(SIZE);

    uint4 rows[KEYS][PIECES + 1];

    // Cells outside [low, high] repeat the nearest inside: they may hold NaN, which no weight hides.
    INLINE void fetch(u8* entries, u64 first, int low, int high) {
        u8* tile = entries + first * ENTRY_BYTES;
        UNROLL for (int round = 0; round < ceil_div(KEYS * PIECES, THREADS); round++) {
            const u32 i = round * THREADS + threadIdx.x;
            const int key = i / PIECES, piece = i % PIECES;
            if (KEYS * PIECES % THREADS != 0 && key >= KEYS) break;
            const auto& slice = Entry(tile, u32(max(min(key, high), low)) % KEYS, SIZE).slice(piece);
            if constexpr (Entry::MIXED) rows[key][piece] = slice.halves();
            else start_copy(&rows[key][piece], &slice.bits);
        }
    }

    static INLINE void prefetch_from(const u8* entries, u64 first) {
        for (int at = 128 * threadIdx.x; at < KEYS * ENTRY_BYTES; at += 128 * THREADS)
            prefetch(entries + first * ENTRY_BYTES + at);
    }
};

// A member's part of a head: STEPS steps of 16 columns, and whole blocks if they are mixed.
template <class Entry, int SIZE, int MEMBERS>
struct Columns {
    static constexpr int UNIT = Entry::MIXED ? MIXED_VALUES : 16;
    static constexpr int STEPS = ceil_div(SIZE, MEMBERS * UNIT) * UNIT / 16;

    static INLINE int step(int i) { return warp() % MEMBERS * STEPS + i; }
    static INLINE bool has(int i) { return 16 * STEPS * MEMBERS == SIZE || 16 * step(i) < SIZE; }
    // The column of a thread's value i, in the queries and in the sums alike.
    static INLINE int column(int i) { return 16 * step(0) + i / 2 * 8 + lane() % 4 * 2 + i % 2; }
};

struct Query {
    int token, head, position;
    bool live;  // or else it repeats another, and is not written
};

// A warp's columns of its team's queries, and what they have gathered. Index r is a thread's first or second.
template <class Key, class Value, int KEY_SIZE, int VALUE_SIZE, int KEYS, int MEMBERS>
struct Queries {
    using OfKeys = Columns<Key, KEY_SIZE, MEMBERS>;
    using OfValues = Columns<Value, VALUE_SIZE, MEMBERS>;
    using Scores = float[KEYS / 8][4];

    u32 fragments[OfKeys::STEPS][4];
    Softmax softmax[2];  // `total` covers this thread's keys alone
    float sums[2 * OfValues::STEPS][4] = {};
    u32 weights[KEYS / 16][4];

    // Hadamard's matrix treats all bits of a column alike, so `mix` takes a block in this layout as well.
    INLINE void load(const AttentionArguments& args, int r, const Query& query) {
        const int size = args.cache.key_size;
        const float* row = args.queries + (u64(query.token) * args.heads + query.head) * size;
        const float factor = temperature(args, query.position);
        float x[4 * OfKeys::STEPS];
        UNROLL for (int i = 0; i < 4 * OfKeys::STEPS; i++)
            x[i] = OfKeys::column(i) < size ? factor * row[OfKeys::column(i)] : 0;
        if constexpr (Key::MIXED) {
            UNROLL for (int i = 0; i < 4 * OfKeys::STEPS; i += 8) mix(x + i, 1.0f / MIXED_VALUES);
        }
        UNROLL for (int i = 0; i < 2 * OfKeys::STEPS; i++)
            fragments[i / 2][i % 2 * 2 + r] = to_halves(x[2 * i], x[2 * i + 1]);
    }

    template <class Tile>
    INLINE void score(Scores& scores, const Tile& keys) const {
        UNROLL for (int k = 0; k < OfKeys::STEPS; k++) {
            if (!OfKeys::has(k)) break;
            const int piece = 2 * OfKeys::step(k) + lane() / 8 % 2;
            UNROLL for (int n = 0; n < KEYS / 16; n++) {
                u32 b[4];
                load_tiles(b, &keys.rows[16 * n + lane() / 16 * 8 + lane() % 8][piece]);
                mma(scores[2 * n], fragments[k], b[0], b[1]);
                mma(scores[2 * n + 1], fragments[k], b[2], b[3]);
            }
        }
    }

    // Turn the scores of the tile at position `first` into weights. If `plain`, no key is hidden or biased.
    INLINE void weigh(const AttentionArguments& args, Scores& scores, const Query (&queries)[2], int first,
                      bool plain) {
        // Both mixed operands were divided by MIXED_VALUES, to keep them in f16's range.
        const float scale = args.scale * (Key::MIXED ? MIXED_VALUES : 1);
        UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] *= scale;
        if (args.softcap) {
            UNROLL for (int i = 0; i < KEYS / 2; i++)
                scores[i / 4][i % 4] = capped(scores[i / 4][i % 4], args.softcap);
        }
        UNROLL for (int r = 0; r < 2; r++) {
            if (!plain) {
                const float slope = args.slopes ? args.slopes[queries[r].head] : 0;
                UNROLL for (int i = 0; i < KEYS / 4; i++) {
                    float& score = scores[i / 2][2 * r + i % 2];
                    const int distance = queries[r].position - first - lane() % 4 * 2 - (i / 2 * 8 + i % 2);
                    score = u32(distance) < u32(args.window) ? score - slope * distance : minus_infinity();
                }
            }
            float greatest = minus_infinity();
            UNROLL for (int i = 0; i < KEYS / 4; i++) greatest = max(greatest, scores[i / 2][2 * r + i % 2]);
            const float shrink = softmax[r].raise(reduce_lanes<Max, 4>(greatest));
            UNROLL for (int i = 0; i < 4 * OfValues::STEPS; i++) sums[i / 2][2 * r + i % 2] *= shrink;
            // Two tiles of sums side by side are laid out as one operand of the next product.
            UNROLL for (int n = 0; n < KEYS / 8; n++) {
                const float even = softmax[r].add(scores[n][2 * r]);
                const float odd = softmax[r].add(scores[n][2 * r + 1]);
                weights[n / 2][n % 2 * 2 + r] = to_halves(even, odd);
            }
        }
    }

    template <class Tile>
    INLINE void gather(const Tile& values) {
        UNROLL for (int n = 0; n < OfValues::STEPS; n++) {
            if (!OfValues::has(n)) break;
            const int piece = 2 * OfValues::step(n) + lane() / 16;
            UNROLL for (int k = 0; k < KEYS / 16; k++) {
                u32 b[4];
                load_tiles_transposed(b, &values.rows[16 * k + lane() % 16][piece]);
                mma(sums[2 * n], weights[k], b[0], b[1]);
                mma(sums[2 * n + 1], weights[k], b[2], b[3]);
            }
        }
    }

    INLINE void write(const AttentionArguments& args, int r, const Query& query, Splits splits, int split) {
        softmax[r].total = reduce_lanes<Sum, 4>(softmax[r].total);
        float x[4 * OfValues::STEPS];
        UNROLL for (int i = 0; i < 4 * OfValues::STEPS; i++) x[i] = sums[i / 2][2 * r + i % 2];
        if constexpr (Value::MIXED) {
            UNROLL for (int i = 0; i < 4 * OfValues::STEPS; i += 8) mix(x + i, 1);
        }
        if (!query.live) return;
        const bool leads = OfValues::column(0) == 0;
        const Destination to(args, query.token, query.head, splits, split, softmax[r], leads);
        UNROLL for (int i = 0; i < 4 * OfValues::STEPS; i++)
            if (OfValues::column(i) < args.cache.value_size) to.set(OfValues::column(i), x[i]);
    }
};

// How the members of a team add up their scores. All add in one order, and so get the same weights.
template <int KEYS, int MEMBERS>
struct Exchange {
    float4 parts[MEMBERS][KEYS / 8][WARP];

    INLINE void offer(const float (&scores)[KEYS / 8][4]) {
        UNROLL for (int n = 0; n < KEYS / 8; n++)
            parts[warp() % MEMBERS][n][lane()] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }

    INLINE void add_up(float (&scores)[KEYS / 8][4]) const {
        UNROLL for (int n = 0; n < KEYS / 8; n++) {
            float4 sum = parts[0][n][lane()];
            UNROLL for (int member = 1; member < MEMBERS; member++) {
                const float4 part = parts[member][n][lane()];
                sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
            }
            scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
        }
    }
};

// A block's rows and its split. The blocks that the live rows leave over go to further splits.
// A token has `token_rows` rows: one for each head, or whole blocks of them if no two share a sequence.
template <int ROWS>
struct Assignment {
    int first_token, rows, splits, split, cache_head, first_row;

    INLINE Assignment(const AttentionArguments& args) {
        first_token = args.first ? *args.first : 0;
        rows = (*args.count - first_token) * args.token_rows;
        const int row_blocks = max(ceil_div(rows, ROWS), 1), units = row_blocks * args.cache.heads;
        splits = max(args.wave / units, 1);
        split = blockIdx.x / units;
        cache_head = blockIdx.x % args.cache.heads;
        // The last tokens see the most keys, so their blocks go first.
        first_row = (row_blocks - 1 - blockIdx.x % units / args.cache.heads) * ROWS;
    }
};

template <class Key, class Value, int KEY_SIZE, int VALUE_SIZE, bool LATENT, int KEYS, int TEAMS, int MEMBERS>
__global__ void __launch_bounds__(TEAMS * MEMBERS * WARP) attend_tiles(const AttentionArguments args) {
    constexpr int ROWS = 16 * TEAMS, THREADS = TEAMS * MEMBERS * WARP;
    constexpr int FEWEST_PAGES = ceil_div(TEAMS, 2);  // of a split, so that it reads more than it writes
    using KeyTile = EntryTile<Key, KEY_SIZE, KEYS, THREADS>;
    using ValueTile = EntryTile<Value, LATENT ? KEY_SIZE : VALUE_SIZE, KEYS, THREADS>;

    // Values arrive while the keys are multiplied, and the next keys while the values are. Latents are both,
    // so the two tiles take turns with them.
    extern __shared__ uint4 memory[];
    KeyTile* const key_tiles = reinterpret_cast<KeyTile*>(memory);
    ValueTile* const value_tile = reinterpret_cast<ValueTile*>(key_tiles + 1);
    auto& exchange = reinterpret_cast<Exchange<KEYS, MEMBERS>*>(value_tile + 1)[warp() / MEMBERS];
    int turn = 0;

    const Cache& cache = args.cache;
    const Assignment<ROWS> block(args);
    const int group = args.heads / cache.heads, team_row = block.first_row + warp() / MEMBERS * 16;
    const auto token_of = [&](int row) { return block.first_token + row / args.token_rows; };
    const int last_token = block.rows ? token_of(min(block.first_row + ROWS, block.rows) - 1) : -1;

    // A run of tokens from one sequence at a time.
    for (int run = token_of(block.first_row), run_end; run <= last_token; run = run_end + 1) {
        run_end = end_of_run(args, run, last_token);
        const int earliest = viewpoint(args, run), latest = earliest + args.causal * (run_end - run);
        const int oldest = first_seen(args, earliest), page_count = latest / PAGE - oldest / PAGE + 1;
        const int splits = max(min(page_count / FEWEST_PAGES, block.splits), 1);
        if (block.split >= splits) continue;
        const auto bound = [&](int split) { return (oldest / PAGE + page_count * split / splits) * PAGE; };
        const int start = max(bound(block.split), oldest / KEYS * KEYS);
        const int end = min(bound(block.split + 1), latest + 1);

        const Pages pages(cache, args.sequences[run], block.cache_head);
        const auto fetch = [&](auto& tile, u8* entries, int first) {
            if (first < end) tile.fetch(entries, pages.entry(first), oldest - first, latest - first);
        };
        const auto prefetch_tile = [&](int first) {
            if (first >= end) return;
            KeyTile::prefetch_from(cache.keys, pages.entry(first));
            if (!LATENT) ValueTile::prefetch_from(cache.values, pages.entry(first));
        };
        for (int i = 0; i < args.ahead; i++) prefetch_tile(start + i * KEYS);
        await_inputs();
        fetch(key_tiles[turn], cache.keys, start);

        const bool busy = token_of(team_row) <= run_end && token_of(team_row + 15) >= run;
        Query own[2];
        Queries<Key, Value, KEY_SIZE, VALUE_SIZE, KEYS, MEMBERS> queries;
        UNROLL for (int r = 0; r < 2; r++) {
            const int row = team_row + lane() / 4 + 8 * r, head = row % args.token_rows;
            const int token = max(min(token_of(row), run_end), run);
            own[r] = {token, block.cache_head * group + min(head, group - 1),
                      earliest + args.causal * (token - run), token == token_of(row) && head < group};
            queries.load(args, r, own[r]);
        }

        for (int first = start; first < end; first += KEYS) {
            if (args.ahead) prefetch_tile(first + args.ahead * KEYS);
            await_copies();
            if constexpr (LATENT) fetch(key_tiles[turn ^ 1], cache.keys, first + KEYS);
            else fetch(*value_tile, cache.values, first);
            float scores[KEYS / 8][4] = {};
            if (busy) queries.score(scores, key_tiles[turn]);
            if (busy && MEMBERS > 1) exchange.offer(scores);

            if constexpr (LATENT) __syncthreads();
            else await_copies(), fetch(key_tiles[0], cache.keys, first + KEYS);
            if (busy) {
                if (MEMBERS > 1) exchange.add_up(scores);
                const bool all_seen = first >= first_seen(args, latest) && first + KEYS - 1 <= earliest;
                queries.weigh(args, scores, own, first, all_seen && !args.slopes);
                if constexpr (LATENT) queries.gather(key_tiles[turn]);
                else queries.gather(*value_tile);
            }
            turn ^= LATENT;
        }

        UNROLL for (int r = 0; r < 2; r++) {
            const int query = (own[r].token - block.first_token) * args.heads + own[r].head;
            const Splits partials = {args.first_partial + query * block.splits, splits};
            if (busy) queries.write(args, r, own[r], partials, block.split);
        }
    }
    await_inputs();
    if (blockIdx.x + threadIdx.x == 0) *args.unmerged = block.splits > 1 ? *args.count : block.first_token;
}
