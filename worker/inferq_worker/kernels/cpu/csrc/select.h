/* Cutting a list of candidates to its best part, without sorting it. */
#pragma once

typedef struct {
    float *scores;
    int32_t *tokens;
    uint64_t *weights; /* integers, so that their sums have no order to depend on */
    uint32_t *undecided;
    int count;
} candidates;

/* An integer that orders as the float does. */
INLINE uint32_t rank_of(float score) {
    uint32_t bits;
    score += 0.0f; /* -0 ranks as 0 */
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

/* Keeps the fewest best candidates whose weights reach `wanted`, and any tied with the last.
 * Their threshold is found a digit at a time, from the most significant. */
static void keep_best(candidates *list, uint64_t wanted) {
    enum { BITS = 11, DIGITS = 1 << BITS };
    uint32_t threshold = 0;
    int undecided = list->count;
    for (int i = 0; i < undecided; i++) list->undecided[i] = i;
    for (int shift = 2 * BITS; shift >= 0; shift -= BITS) {
        uint64_t totals[DIGITS] = {0};
        for (int i = 0; i < undecided; i++) {
            uint32_t at = list->undecided[i];
            totals[(rank_of(list->scores[at]) >> shift) % DIGITS] += list->weights[at];
        }
        uint32_t digit = DIGITS - 1;
        for (; digit && totals[digit] < wanted; digit--) wanted -= totals[digit];
        threshold |= digit << shift;
        int left = 0;
        for (int i = 0; i < undecided; i++) {
            uint32_t at = list->undecided[left] = list->undecided[i];
            left += (rank_of(list->scores[at]) >> shift) % DIGITS == digit;
        }
        undecided = left;
    }
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        list->tokens[kept] = list->tokens[i];
        list->scores[kept] = list->scores[i];
        kept += rank_of(list->scores[kept]) >= threshold;
    }
    list->count = kept;
}

/* The `count` largest values, largest first; of equal ones, the earliest. */
static void find_largest(const float *values, int n, int count, int32_t *places, float *largest) {
    for (int i = 0; i < count; i++) {
        places[i] = -1;
        largest[i] = -INFINITY;
    }
    for (int i = 0; i < n; i += LANES) {
        if (!any(load_some(values + i, n - i, -INFINITY) > largest[count - 1])) continue;
        for (int at = i; at < least(i + LANES, n); at++) {
            if (!(values[at] > largest[count - 1])) continue;
            int to = count - 1;
            for (; to && values[at] > largest[to - 1]; to--) {
                largest[to] = largest[to - 1];
                places[to] = places[to - 1];
            }
            largest[to] = values[at];
            places[to] = at;
        }
    }
}
