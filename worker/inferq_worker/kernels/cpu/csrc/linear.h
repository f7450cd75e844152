/* out [rows, n] (+)= gate(norm(x [rows, k]) x weight + bias). A unit is one panel of one block
 * of rows. `bias` is laid out like one line of each panel, without the interleaving. */
#pragma once

#include "matrix.h"

enum {
    DEPTH = 768,        /* a slice of k: this much of a panel stays in L1 across the tiles */
    PITCH = DEPTH + 16, /* staged rows fall in different cache sets */
    BLOCK_ROWS = 72,    /* a slice of this many rows stays in L2 across the panels */
    GROUP = 16,         /* panels that share a slice of the rows before the next is read */
    STREAM_AHEAD = 1024 /* bytes */
};

/* A stretch of weights to pull into the cache, a step for every two lines multiplied. */
typedef struct {
    uintptr_t address;
    size_t step;
} lookahead;

INLINE int64_t row_blocks(const iq_op *op) { return ceil_div(*op->rows, BLOCK_ROWS); }

static int64_t linear_units(const iq_op *op) { return row_blocks(op) * panel_count(op); }

static size_t linear_scratch(const iq_op *op) {
    return (GROUP * PANEL + ceil_div(op->k, DEPTH) * PITCH) * BLOCK_ROWS * sizeof(float);
}

INLINE void add_line(int rows, int dtype, const float *x, const char *line, vec *low, vec *high) {
    vec weights_low, weights_high;
    widen(dtype, line, &weights_low, &weights_high);
    UNROLL for (int r = 0; r < rows; r++) {
        vec input = splat(x[r * PITCH]);
        low[r] = fused(input, weights_low, low[r]);
        high[r] = fused(input, weights_high, high[r]);
        SETTLE(low[r]);
        SETTLE(high[r]);
    }
}

INLINE void multiply_tile(int rows, int dtype, const float *x, const char *weights, int depth,
                          float *sums, int resume, lookahead ahead) {
    const size_t line = PANEL * item_bytes(dtype);
    vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) {
        low[r] = resume ? load(sums + r * PANEL) : splat(0);
        high[r] = resume ? load(sums + r * PANEL + LANES) : splat(0);
    }
    for (const float *end = x + (depth & ~1); x < end; x += 2, weights += 2 * line) {
        UNROLL for (size_t at = 0; at < 2 * line; at += 64)
            __builtin_prefetch((const void *)(ahead.address + at));
        ahead.address += ahead.step;
        add_line(rows, dtype, x, weights, low, high);
        add_line(rows, dtype, x + 1, weights + line, low, high);
    }
    if (depth & 1) add_line(rows, dtype, x, weights, low, high);
    UNROLL for (int r = 0; r < rows; r++) {
        store(sums + r * PANEL, low[r]);
        store(sums + r * PANEL + LANES, high[r]);
    }
}

/* One slice of one panel. The tiles share out the fetching of `next`, so that the memory's time
 * hides behind the arithmetic. */
INLINE void multiply_slice(int dtype, int rows, const float *x, const char *weights, int depth,
                           float *sums, int resume, const char *next) {
    const size_t line = PANEL * item_bytes(dtype);
    int tiles = ceil_div(rows, TILE_ROWS);
    lookahead ahead = {(uintptr_t)next, ceil_div(2 * line, tiles)};
    if (tiles == 1) ahead.address = (uintptr_t)weights + STREAM_AHEAD;
    for (; tiles; tiles--) {
        int tile = ceil_div(rows, tiles);
        switch (tile) {
#define CASE(ROWS)                                                                           \
    case ROWS:                                                                               \
        if (ROWS <= TILE_ROWS) multiply_tile(ROWS, dtype, x, weights, depth, sums, resume, ahead); \
        break;
            EACH_ROW_COUNT(CASE)
#undef CASE
        }
        rows -= tile;
        x += tile * PITCH;
        sums += tile * PANEL;
        ahead.address += ahead.step * (depth / 2);
    }
}

static __attribute__((noinline)) void multiply(int dtype, int rows, const float *x,
                                               const char *weights, int depth, float *sums,
                                               int resume, const char *next) {
    if (dtype == IQ_BF16) multiply_slice(IQ_BF16, rows, x, weights, depth, sums, resume, next);
    else if (dtype == IQ_F16) multiply_slice(IQ_F16, rows, x, weights, depth, sums, resume, next);
    else multiply_slice(IQ_F32, rows, x, weights, depth, sums, resume, next);
}

/* Copies a block of rows into slices of a fixed pitch, normalising on the way. */
static void stage_rows(const iq_op *op, int64_t first_row, int rows, float *staged) {
    for (int r = 0; r < rows; r++) {
        const float *x = (const float *)op->x + (first_row + r) * op->k;
        float factor = op->norm ? inverse_rms(x, op->k, op->eps) : 1;
        for (int at = 0; at < op->k; at += DEPTH) {
            float *to = staged + ((size_t)at / DEPTH * rows + r) * PITCH;
            int depth = least(DEPTH, op->k - at);
            if (op->norm) scale_row(to, x + at, factor, op->norm + at, depth);
            else memcpy(to, x + at, depth * sizeof(float));
        }
    }
}

INLINE void write_outputs(float *out, vec x, int64_t count, int add) {
    store_some(out, add ? x + load_some(out, count, 0) : x, count);
}

static void finish_group(const iq_op *op, int64_t first_row, int rows, int64_t first_panel,
                         int panels, const float *group_sums) {
    for (int r = 0; r < rows; r++)
        for (int p = 0; p < panels; p++) {
            const float *sums = group_sums + (p * rows + r) * PANEL;
            int64_t panel = first_panel + p, column = panel * panel_outputs(op);
            vec low = load(sums), high = load(sums + LANES);
            if (op->bias) {
                low += load(op->bias + panel * PANEL);
                high += load(op->bias + panel * PANEL + LANES);
            }
            float *out = (float *)op->out + (first_row + r) * op->n + column;
            if (op->gated) low = low / (1 + exponential(-low)) * high;
            else write_outputs(out + LANES, high, op->n - column - LANES, op->add);
            write_outputs(out, low, op->n - column, op->add);
        }
}

static void multiply_group(const iq_op *op, int rows, const float *staged, int64_t first_panel,
                           int panels, float *sums) {
    const size_t line = PANEL * item_bytes(op->dtype), stride = panel_bytes(op);
    const char *group = (const char *)op->weight + first_panel * stride;
    /* Few rows stay in the cache whole, so the weights are read straight through. */
    int by_panel = (size_t)rows * op->k <= BLOCK_ROWS * DEPTH;
    int slices = ceil_div(op->k, DEPTH);
    for (int i = 0; i < panels * slices; i++) {
        int p = by_panel ? i / slices : i % panels, slice = by_panel ? i % slices : i / panels;
        int depth = least(DEPTH, op->k - slice * DEPTH);
        const char *weights = group + p * stride + slice * DEPTH * line;
        const char *next = by_panel || i + 1 == panels * slices ? weights + depth * line
                           : p + 1 < panels                     ? weights + stride
                                                                : group + (slice + 1) * DEPTH * line;
        multiply(op->dtype, rows, staged + (size_t)slice * rows * PITCH, weights, depth,
                 sums + p * rows * PANEL, slice > 0, next);
    }
}

static void linear_run(const iq_op *op, int64_t first, int64_t last, iq_scratch *scratch) {
    float *sums = scratch->memory, *staged = sums + GROUP * PANEL * BLOCK_ROWS;
    int64_t panels = panel_count(op), blocks = row_blocks(op);
    int64_t tiles = ceil_div(*op->rows, TILE_ROWS);
    while (first < last) {
        int64_t block = first / panels, panel = first % panels;
        int64_t first_row = tiles * block / blocks * TILE_ROWS;
        int rows = least(tiles * (block + 1) / blocks * TILE_ROWS, *op->rows) - first_row;
        int count = least(GROUP, least(last - first, panels - panel));
        if (scratch->staged != block) stage_rows(op, first_row, rows, staged);
        scratch->staged = block;
        multiply_group(op, rows, staged, panel, count, sums);
        finish_group(op, first_row, rows, panel, count, sums);
        first += count;
    }
}
