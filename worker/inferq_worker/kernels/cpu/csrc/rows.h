/* The ops that move whole rows. */
#pragma once

#include "lora.h"

/* out[row] = weight[index[row]], read from the packed form so that a tied matrix is kept once. */
static void embed_run(const iq_op *op, int64_t first, int64_t last, iq_scratch *scratch) {
    for (int64_t row = first; row < last; row++) {
        int token = op->index[row];
        const char *packed = (const char *)op->weight + token / PANEL * panel_bytes(op);
        float *out = (float *)op->out + row * op->k, line[PANEL];
        for (int i = 0; i < op->k; i++) {
            vec low, high;
            widen(op->dtype, packed + i * PANEL * item_bytes(op->dtype), &low, &high);
            store(line, low);
            store(line + LANES, high);
            out[i] = line[token % PANEL];
        }
        adapt_embedding(op, row, out);
    }
}

/* out[row] = x[index[row]], rows of k floats. */
static void gather_run(const iq_op *op, int64_t first, int64_t last, iq_scratch *scratch) {
    size_t bytes = op->k * sizeof(float);
    for (int64_t row = first; row < last; row++)
        memcpy((char *)op->out + row * bytes, (const char *)op->x + op->index[row] * bytes, bytes);
}
