/* One token from each row of logits in `x` [rows, n]. `weight` holds a `draw` for each row,
 * `index` the edits that those refer to, and `out` gets a `drawn` for each row. */
#pragma once

#include "edit.h"
#include "select.h"

typedef struct {
    float top_p, min_p;
    int32_t top_k, top_logprobs; /* -1: no logprobs */
    uint32_t key_low, key_high;
    float temperature, greedy_from;
    int32_t position, edits_start, edit_count;
} draw;

typedef struct {
    int32_t token; /* -1: the logits were not finite, or every token was banned */
    float logprob;
    int32_t top_tokens[IQ_MAX_TOP_LOGPROBS];
    float top_logprobs[IQ_MAX_TOP_LOGPROBS];
    float entropy;
} drawn;

/* The noise lies between -2.82 and 16.64: a token this far behind the best cannot win. */
static const float HOPELESS = -20;

static size_t sample_scratch(const iq_op *op) { return op->n * (sizeof(uint64_t) + 4 * 4); }

INLINE uvec scramble(uvec x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

INLINE int32_t noisy_best(const candidates *list, const draw *row) {
    uvec zero = {0};
    uvec first = scramble(scramble(zero + (uint32_t)row->position) ^ row->key_low);
    uvec second = scramble(first + row->key_high);
    int32_t token = -1;
    float best = -INFINITY;
    for (int i = 0; i < list->count; i += LANES) {
        int left = list->count - i;
        uvec tokens = (uvec)load_some((const float *)(list->tokens + i), left, 0);
        uvec bits = scramble(scramble(tokens ^ first) + second);
        vec uniform = (__builtin_convertvector((ivec)(bits >> 9), vec) + 0.5f) * 0x1p-23f;
        vec noisy = load_some(list->scores + i, left, -INFINITY) - logarithm(-logarithm(uniform));
        if (!any(noisy > best)) continue;
        for (int lane = 0; lane < LANES; lane++)
            if (noisy[lane] > best) {
                best = noisy[lane];
                token = tokens[lane];
            }
    }
    return token;
}

/* The sum of e^((x - peak) * factor). */
static float total_weight(const float *x, int n, float peak, float factor) {
    vec totals[SPAN_VECS] = {0};
    for (int i = 0; i < n; i += SPAN)
        UNROLL for (int v = 0; v < SPAN_VECS; v++) {
            int at = i + v * LANES;
            totals[v] += exponential((load_some(x + at, n - at, -INFINITY) - peak) * factor);
        }
    return span_total(totals);
}

/* Lists the tokens whose scores, scaled and with the best at 0, reach `floor`. */
static void list_candidates(candidates *list, const float *logits, int n, float peak, float factor,
                            float floor) {
    int count = 0;
    for (int i = 0; i < n; i += LANES) {
        vec scores = (load_some(logits + i, n - i, -INFINITY) - peak) * factor;
        if (!any(scores >= floor)) continue;
        float lanes[LANES];
        store(lanes, scores);
        for (int lane = 0; lane < least(LANES, n - i); lane++) {
            list->scores[count] = lanes[lane];
            list->tokens[count] = i + lane;
            count += lanes[lane] >= floor;
        }
    }
    list->count = count;
}

static void keep_nucleus(candidates *list, double mass) {
    const float unit = 0x1p40f;
    for (int i = 0; i < list->count; i += LANES) {
        vec weights = exponential(load_some(list->scores + i, list->count - i, 0)) * unit;
        for (int lane = 0; lane < least(LANES, list->count - i); lane++)
            list->weights[i + lane] = (int64_t)weights[lane];
    }
    keep_best(list, (uint64_t)(mass * unit) + 1);
}

static int32_t draw_token(const float *logits, int n, float peak, const draw *row, candidates *list) {
    float factor = 1 / row->temperature, floor = HOPELESS, total = 0;
    int cut_count = row->top_k > 0 && row->top_k < n, cut_mass = row->top_p < 1;
    if (cut_mass && !cut_count) {
        total = total_weight(logits, n, peak, factor);
        /* Tokens under this floor are together too light to reach into the nucleus. */
        floor = fmaxf(floor, logarithm(splat((1 - row->top_p) * total / n))[0] - 0.01f);
    }
    floor = fminf(floor, 0);
    list_candidates(list, logits, n, peak, factor, floor);
    if (cut_count && row->top_k < list->count) {
        for (int i = 0; i < list->count; i++) list->weights[i] = 1;
        keep_best(list, row->top_k);
    }
    if (cut_mass) {
        if (cut_count) total = total_weight(list->scores, list->count, 0, 1);
        keep_nucleus(list, (double)row->top_p * total);
    }
    if (row->min_p > 1e-30f) {
        float lowest = logarithm(splat(row->min_p))[0];
        for (int i = 0; i < list->count; i++)
            if (list->scores[i] < lowest) list->scores[i] = -INFINITY;
    }
    return noisy_best(list, row);
}

static float top_probability(const float *logits, int n, float peak, float *entropy) {
    vec totals[SPAN_VECS] = {0}, moments[SPAN_VECS] = {0};
    for (int i = 0; i < n; i += SPAN)
        UNROLL for (int v = 0; v < SPAN_VECS; v++) {
            int at = i + v * LANES;
            /* Finite, so that a banned token adds 0 and not NaN. */
            vec scores = larger(load_some(logits + at, n - at, -INFINITY) - peak, splat(-100));
            vec weights = exponential(scores);
            totals[v] += weights;
            moments[v] = fused(weights, scores, moments[v]);
        }
    float total = span_total(totals);
    *entropy = logarithm(splat(total))[0] - span_total(moments) / total;
    return 1 / total;
}

static void report_logprobs(const float *logits, int n, int count, drawn *result) {
    find_largest(logits, n, count ? count : 1, result->top_tokens, result->top_logprobs);
    float peak = result->top_logprobs[0];
    float log_total = logarithm(splat(total_weight(logits, n, peak, 1)))[0];
    result->logprob = logits[result->token] - peak - log_total;
    for (int i = 0; i < count; i++) result->top_logprobs[i] = result->top_logprobs[i] - peak - log_total;
}

INLINE int all_finite(const float *x, int n) {
    ivec bad = {0};
    for (int i = 0; i < n; i += LANES) bad |= ((ivec)load_some(x + i, n - i, 0) & 0x7f800000) == 0x7f800000;
    return !any(bad);
}

static void sample_run(const iq_op *op, int64_t first, int64_t last, iq_scratch *scratch) {
    int n = op->n;
    candidates list = {.weights = scratch->memory};
    list.scores = (float *)(list.weights + n);
    list.tokens = (int32_t *)(list.scores + n);
    list.undecided = (uint32_t *)(list.tokens + n);
    float *edited = (float *)(list.undecided + n);
    for (int64_t at = first; at < last; at++) {
        const float *raw = (const float *)op->x + at * n;
        const draw *row = (const draw *)op->weight + at;
        drawn *result = (drawn *)op->out + at;
        result->token = -1;
        if (!all_finite(raw, n)) continue;
        const float *logits = raw;
        if (row->edit_count) {
            logits = memcpy(edited, raw, n * sizeof(float));
            edit_logits(edited, n, op->index + row->edits_start, row->edit_count);
        }
        float peak;
        find_largest(logits, n, 1, &result->token, &peak);
        int greedy = result->token < 0 || row->temperature == 0;
        if (!greedy && row->greedy_from > 0)
            greedy = top_probability(logits, n, peak, &result->entropy) >= row->greedy_from;
        if (!greedy)
            result->token = draw_token(logits, n, peak, row, &list);
        if (result->token >= 0 && row->top_logprobs >= 0)
            report_logprobs(raw, n, row->top_logprobs, result);
    }
}
