/* Rows of inputs in 8 bits, with a scale for each BLOCK of k.
 *
 * Without VNNI, x86 multiplies pairs of bytes into 16 bits, with saturation, and is much faster if
 * a block's sums stay in 16 bits too. The scale sees to both:
 * - The sizes of a pair add up to 128 at the most, and a stored weight is below 256.
 * - Each half of a block has a norm of INPUT_NORM at the most. With the weights' bound in int8.py,
 *   Cauchy-Schwarz then keeps the half's dot product below 2^15. */
#pragma once

enum { BLOCK = 32, QUADS = BLOCK / 4, INPUT_NORM = 146 };

/* Of one width on every instruction set, so that all get the same bits. */
typedef float quad_floats __attribute__((vector_size(4 * QUADS)));
typedef int32_t quad_ints __attribute__((vector_size(4 * QUADS)));

typedef struct {
    /* Quad q has the inputs q and q + 8, then q + 16 and q + 24: a pair from each half. */
    int32_t quads[QUADS];
    float scale;
    /* What the sums start from, to take the weights' 128 out again. */
    int32_t offset;
} input_block;

/* Each lane with the one at its number xor `bit`. */
#define ACROSS(x, bit) \
    ((__typeof__(x)){x[0 ^ bit], x[1 ^ bit], x[2 ^ bit], x[3 ^ bit], x[4 ^ bit], x[5 ^ bit], x[6 ^ bit], x[7 ^ bit]})
#define SUM_INTO_EVERY_LANE(x) (x += ACROSS(x, 4), x += ACROSS(x, 2), x += ACROSS(x, 1))

/* As integers, sizes order as they do as floats, and NaN is the largest. */
#define SIZE_OF(x) ((quad_ints)(x) & 0x7fffffff)

INLINE void raise_to(quad_ints *sizes, const quad_ints *others) {
    for (int i = 0; i < QUADS; i++) (*sizes)[i] = (*others)[i] > (*sizes)[i] ? (*others)[i] : (*sizes)[i];
}

/* Rounding adds up to 1 to a pair, and up to 2 to a norm. */
INLINE float block_scale(const quad_floats *x) {
    quad_ints pairs = {0}, squares = {0};
    UNROLL for (int i = 0; i < 4; i += 2) {
        quad_floats sum = x[i] * x[i] + x[i + 1] * x[i + 1];
        SUM_INTO_EVERY_LANE(sum);
        raise_to(&squares, (quad_ints[]){SIZE_OF(sum)});
        raise_to(&pairs, (quad_ints[]){SIZE_OF((quad_floats)SIZE_OF(x[i]) + (quad_floats)SIZE_OF(x[i + 1]))});
    }
    raise_to(&pairs, (quad_ints[]){ACROSS(pairs, 4)});
    raise_to(&pairs, (quad_ints[]){ACROSS(pairs, 2)});
    raise_to(&pairs, (quad_ints[]){ACROSS(pairs, 1)});
    float by_pairs = ((quad_floats)pairs)[0] * (1.0f / 127);
    float by_norm = sqrtf(((quad_floats)squares)[0]) * (1.0f / (INPUT_NORM - 2));
    return by_pairs > by_norm ? by_pairs : by_norm;
}

INLINE void quantise_block(input_block *to, const quad_floats *x, int narrow) {
    const float round_to_integer = 0x1.8p23f;
    to->scale = block_scale(x);
    /* Below this, the squares may have underflowed. */
    float factor = to->scale > 1e-17f ? 1 / to->scale : 0;
    quad_ints quads = {0}, totals = {0};
    UNROLL for (int i = 0; i < 4; i++) {
        quad_ints rounded = (quad_ints)(x[i] * factor + round_to_integer) - 0x4b400000;
        quads |= (rounded & 0xff) << 8 * i;
        totals += narrow && i >= 2 ? rounded << 16 : rounded;
    }
    memcpy(to->quads, &quads, sizeof quads);
    SUM_INTO_EVERY_LANE(totals);
    uint32_t first = (int16_t)totals[0], second = totals[0] - first;
    to->offset = narrow ? (uint16_t)(-WEIGHT_BIAS * first) | -WEIGHT_BIAS * second : -WEIGHT_BIAS * first;
}

INLINE void quantise_row(input_block *to, const float *x, const float *norm, float factor, int count,
                         int narrow) {
    quad_floats parts[4], weights;
    for (; count >= BLOCK; count -= BLOCK, x += BLOCK) {
        UNROLL for (int i = 0; i < 4; i++) {
            memcpy(&parts[i], x + i * QUADS, sizeof weights);
            if (!norm) continue;
            memcpy(&weights, norm, sizeof weights);
            parts[i] = parts[i] * factor * weights;
            norm += QUADS;
        }
        quantise_block(to++, parts, narrow);
    }
    if (!count) return;
    quad_floats rest[4] = {0};
    for (int i = 0; i < count; i++) rest[i / QUADS][i % QUADS] = norm ? x[i] * factor * norm[i] : x[i];
    quantise_block(to, rest, narrow);
}

/* `staged` is [rows, blocks]. */
static void quantise_rows(const iq_op *op, int64_t first_row, int rows, input_block *staged) {
    int narrow = NARROW_SUMS && !has_fast_dot();
    for (int r = 0; r < rows; r++, staged += ceil_div(op->k, BLOCK)) {
        const float *x = (const float *)op->x + (first_row + r) * op->k;
        float factor = op->norm ? inverse_rms(x, op->k, op->eps) : 1;
        quantise_row(staged, x, op->norm, factor, op->k, narrow);
    }
}
