#if defined(__aarch64__)
#include <arm_neon.h>

#define LANES 4
#include "vector.h"

#define ISA iq_neon
#define VECTOR_REGISTER "+w"
#define TILE_ROWS 8
#define ATTEND_ROWS 5

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
/* As on x86, a NaN on either side gives `b`. */
INLINE vec larger(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE int any(ivec mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE void store_f16(void *p, vec x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

#include "kernels.h"
#endif
