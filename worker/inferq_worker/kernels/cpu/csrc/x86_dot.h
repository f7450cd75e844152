/* Sums of four products of bytes, with AVX2 alone. */
#pragma once

/* The multiply takes one side as unsigned, and saturates at 16 bits. With the signs all moved to the
 * other side, no pair of products can reach that. */
INLINE __m256i dot_quads_avx2(__m256i weights, __m256i x) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
    return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

#define FAST_DOT_IS_UNSIGNED 1
