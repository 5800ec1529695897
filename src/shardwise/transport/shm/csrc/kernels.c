#include "kernels.h"

#include <complex.h>
#include <string.h>

/* The loader picks the widest version that the processor has. The thread sanitizer cannot run that early. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) && __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Half types, without branches so that the loops vectorise. Narrowing rounds to nearest even, as PyTorch does. */

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

static inline float from_bf16(uint16_t half) { return float_of((uint32_t)half << 16); }

static inline uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)(pick(value != value, 0x7fc00000, bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float from_f16(uint16_t half) {
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13, exponent = half & 0x7c00;
    uint32_t normal = magnitude + pick(exponent == 0x7c00, 224u << 23, 112u << 23);
    uint32_t subnormal = bits_of(float_of(magnitude + (113u << 23)) - 0x1p-14f);
    return float_of(pick(exponent == 0, subnormal, normal) | (uint32_t)(half & 0x8000) << 16);
}

static inline uint16_t to_f16(float value) {
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f); /* the addition does the rounding */
    uint32_t too_large = pick(magnitude > 0x7f800000, 0x7e00, 0x7c00);
    uint32_t finite = pick(magnitude < 113u << 23, subnormal, normal);
    return (uint16_t)(pick(magnitude >= 143u << 23, too_large, finite) | (bits_of(value) >> 16 & 0x8000));
}

/* The ops. A NaN on either side wins a min or a max. Integers are added and multiplied unsigned, where they wrap. */

#define SAME(x) (x)
#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define WRAPPING_TIMES(a, b) (1u * (a) * (b))
#define LEAST(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define MOST(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define BOTH(a, b) ((a) & (b))
#define EITHER(a, b) ((a) | (b))
#define ONE_OF(a, b) ((a) ^ (b))

#define BY_FLOAT(x, factor) ((x) * (float)(factor))
#define BY_DOUBLE(x, factor) ((x) * (factor))
#define BY_WHOLE(x, factor) ((uint64_t)(x) * (uint64_t)(int64_t)(factor))

enum { BLOCK = 512 }; /* elements whose running totals stay in the first-level cache */

#define KERNEL(name, Stored, Wide, WIDEN, NARROW, COMBINE, SCALE)                                                      \
    VECTORISED static void name(void *target, const void *const *sources, int count, size_t nbytes, double factor) {   \
        size_t length = nbytes / sizeof(Stored);                                                                       \
        Stored *out = target;                                                                                          \
        const Stored *first = sources[0];                                                                              \
        if (count == 2) {                                                                                              \
            const Stored *second = sources[1];                                                                         \
            INDEPENDENT for (size_t i = 0; i < length; i++) {                                                          \
                Wide a = WIDEN(first[i]), b = WIDEN(second[i]), total = COMBINE(a, b);                                 \
                out[i] = NARROW(SCALE(total, factor));                                                                 \
            }                                                                                                          \
            return;                                                                                                    \
        }                                                                                                              \
        for (size_t start = 0; start < length; start += BLOCK) {                                                       \
            size_t size = length - start < BLOCK ? length - start : BLOCK;                                             \
            Wide totals[BLOCK];                                                                                        \
            for (size_t i = 0; i < size; i++)                                                                          \
                totals[i] = WIDEN(first[start + i]);                                                                   \
            for (int k = 1; k < count; k++) {                                                                          \
                const Stored *next = (const Stored *)sources[k] + start;                                               \
                for (size_t i = 0; i < size; i++) {                                                                    \
                    Wide a = totals[i], b = WIDEN(next[i]);                                                            \
                    totals[i] = COMBINE(a, b);                                                                         \
                }                                                                                                      \
            }                                                                                                          \
            for (size_t i = 0; i < size; i++)                                                                          \
                out[start + i] = NARROW(SCALE(totals[i], factor));                                                     \
        }                                                                                                              \
    }

#define FLOAT_KERNELS(type, Stored, Wide, WIDEN, NARROW, SCALE)                                                        \
    KERNEL(sum_##type, Stored, Wide, WIDEN, NARROW, PLUS, SCALE)                                                       \
    KERNEL(prod_##type, Stored, Wide, WIDEN, NARROW, TIMES, SCALE)                                                     \
    KERNEL(min_##type, Stored, Wide, WIDEN, NARROW, LEAST, SCALE)                                                      \
    KERNEL(max_##type, Stored, Wide, WIDEN, NARROW, MOST, SCALE)

#define INTEGER_KERNEL(name, Type, COMBINE) KERNEL(name, Type, Type, SAME, (Type), COMBINE, BY_WHOLE)

#define INTEGER_KERNELS(bits)                                                                                          \
    INTEGER_KERNEL(sum_##bits, uint##bits##_t, PLUS)                                                                   \
    INTEGER_KERNEL(prod_##bits, uint##bits##_t, WRAPPING_TIMES)                                                        \
    INTEGER_KERNEL(and_##bits, uint##bits##_t, BOTH)                                                                   \
    INTEGER_KERNEL(or_##bits, uint##bits##_t, EITHER)                                                                  \
    INTEGER_KERNEL(xor_##bits, uint##bits##_t, ONE_OF)                                                                 \
    INTEGER_KERNEL(min_u##bits, uint##bits##_t, LEAST)                                                                 \
    INTEGER_KERNEL(max_u##bits, uint##bits##_t, MOST)                                                                  \
    INTEGER_KERNEL(min_i##bits, int##bits##_t, LEAST)                                                                  \
    INTEGER_KERNEL(max_i##bits, int##bits##_t, MOST)

FLOAT_KERNELS(f16, uint16_t, float, from_f16, to_f16, BY_FLOAT)
FLOAT_KERNELS(bf16, uint16_t, float, from_bf16, to_bf16, BY_FLOAT)
FLOAT_KERNELS(f32, float, float, SAME, SAME, BY_FLOAT)
FLOAT_KERNELS(f64, double, double, SAME, SAME, BY_DOUBLE)
KERNEL(prod_c64, float complex, float complex, SAME, SAME, TIMES, BY_FLOAT)
KERNEL(prod_c128, double complex, double complex, SAME, SAME, TIMES, BY_DOUBLE)
INTEGER_KERNELS(8)
INTEGER_KERNELS(16)
INTEGER_KERNELS(32)
INTEGER_KERNELS(64)

#define FLOAT_ROW(type) {sum_##type, prod_##type, min_##type, max_##type}
#define INTEGER_ROW(sign, bits)                                                                                        \
    {sum_##bits, prod_##bits, min_##sign##bits, max_##sign##bits, and_##bits, or_##bits, xor_##bits}

const Kernel KERNELS[DTYPE_COUNT][OP_COUNT] = {
    [F16] = FLOAT_ROW(f16),
    [BF16] = FLOAT_ROW(bf16),
    [F32] = FLOAT_ROW(f32),
    [F64] = FLOAT_ROW(f64),
    [C64] = {sum_f32, prod_c64},
    [C128] = {sum_f64, prod_c128},
    [BOOL] = {or_8, and_8, and_8, or_8, and_8, or_8, xor_8},
    [I8] = INTEGER_ROW(i, 8),
    [I16] = INTEGER_ROW(i, 16),
    [I32] = INTEGER_ROW(i, 32),
    [I64] = INTEGER_ROW(i, 64),
    [U8] = INTEGER_ROW(u, 8),
    [U16] = INTEGER_ROW(u, 16),
    [U32] = INTEGER_ROW(u, 32),
    [U64] = INTEGER_ROW(u, 64),
};
