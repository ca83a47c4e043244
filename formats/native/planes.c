/* Splits words into byte planes and joins them again. With the width a constant, the compiler vectorises each loop. */
#include "kernels.h"

#define DEFINE_PLANES(bits)                                                                                          \
    INLINE void split_##bits(uint8_t *restrict planes, const loose_u##bits *restrict words, size_t count, int rotate) { \
        for (size_t i = 0; i < count; i++) {                                                                         \
            uint##bits##_t word = rotate ? (uint##bits##_t)(words[i] << 1 | words[i] >> (bits - 1)) : words[i];      \
            for (size_t plane = 0; plane < bits / 8; plane++) planes[plane * count + i] = (uint8_t)(word >> 8 * plane); \
        }                                                                                                            \
    }                                                                                                                \
    INLINE void join_##bits(loose_u##bits *restrict words, const uint8_t *const *starts, size_t count, int rotate) { \
        const uint8_t *planes[bits / 8];                                                                             \
        for (int plane = 0; plane < bits / 8; plane++) planes[plane] = starts[plane];                                \
        for (size_t i = 0; i < count; i++) {                                                                         \
            uint##bits##_t word = 0;                                                                                 \
            for (int plane = 0; plane < bits / 8; plane++) word |= (uint##bits##_t)planes[plane][i] << 8 * plane;    \
            words[i] = rotate ? (uint##bits##_t)(word >> 1 | word << (bits - 1)) : word;                             \
        }                                                                                                            \
    }

DEFINE_PLANES(16)
DEFINE_PLANES(32)
DEFINE_PLANES(64)

INLINE void split(uint8_t *planes, const void *words, size_t count, int width, int rotate) {
    if (width == 2) split_16(planes, words, count, rotate);
    else if (width == 4) split_32(planes, words, count, rotate);
    else split_64(planes, words, count, rotate);
}

INLINE void join(void *words, const uint8_t *const *planes, size_t count, int width, int rotate) {
    if (width == 2) join_16(words, planes, count, rotate);
    else if (width == 4) join_32(words, planes, count, rotate);
    else join_64(words, planes, count, rotate);
}

void split_planes(uint8_t *planes, const uint8_t *words, size_t count, int width, int rotate) {
    if (rotate) split(planes, words, count, width, 1);
    else split(planes, words, count, width, 0);
}

void join_planes(uint8_t *words, const uint8_t *const *planes, size_t count, int width, int rotate) {
    if (rotate) join(words, planes, count, width, 1);
    else join(words, planes, count, width, 0);
}
