/* Rows times one panel of weights, in a tile of registers. */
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

INLINE void add_line(int rows, int dtype, const float *x, const char *line, vec *low, vec *high) {
    vec weights_low, weights_high;
    widen(dtype, line, &weights_low, &weights_high);
    /* Or the compiler loads fp32 weights again for each row. */
    SETTLE(weights_low);
    SETTLE(weights_high);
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
