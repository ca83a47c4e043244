/* Strided copies, from memory and from a file. The caller has checked every bound.
 *
 * The last two axes form a plane. If the copy transposes that plane, it is done in square tiles, and each row of a
 * tile is one vector.
 */
#define _FILE_OFFSET_BITS 64
#define _XOPEN_SOURCE 700
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"

#define VECTOR_BYTES 16

#if defined(__SSE2__)
#include <emmintrin.h>
#define HAS_VECTORS 1
typedef __m128i vector;

INLINE vector zip_low(vector a, vector b, size_t size) {
    return size == 1 ? _mm_unpacklo_epi8(a, b) : size == 2 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
}
INLINE vector zip_high(vector a, vector b, size_t size) {
    return size == 1 ? _mm_unpackhi_epi8(a, b) : size == 2 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
}

#elif defined(__aarch64__)
#include <arm_neon.h>
#define HAS_VECTORS 1
typedef uint8x16_t vector;

#define ZIP(half, bits, a, b) vreinterpretq_u8_u##bits(vzip##half##q_u##bits(vreinterpretq_u##bits##_u8(a), vreinterpretq_u##bits##_u8(b)))
INLINE vector zip_low(vector a, vector b, size_t size) {
    return size == 1 ? vzip1q_u8(a, b) : size == 2 ? ZIP(1, 16, a, b) : ZIP(1, 32, a, b);
}
INLINE vector zip_high(vector a, vector b, size_t size) {
    return size == 1 ? vzip2q_u8(a, b) : size == 2 ? ZIP(2, 16, a, b) : ZIP(2, 32, a, b);
}
#endif

#ifdef HAS_VECTORS
/* Transposes a square by interleaving the upper half of its rows with the lower half, log2(side) times. */
INLINE void transpose_tile(uint8_t *out, int64_t out_stride, const uint8_t *in, int64_t in_stride, size_t size) {
    const int side = (int)(VECTOR_BYTES / size);
    vector rows[VECTOR_BYTES], zipped[VECTOR_BYTES];
    for (int i = 0; i < side; i++) memcpy(&rows[i], in + i * in_stride, VECTOR_BYTES);
    for (int round = 1; round < side; round *= 2) {
        for (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + side / 2], size);
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + side / 2], size);
        }
        for (int i = 0; i < side; i++) rows[i] = zipped[i];
    }
    for (int i = 0; i < side; i++) memcpy(out + i * out_stride, &rows[i], VECTOR_BYTES);
}
#endif

INLINE void copy_items(uint8_t *out, const uint8_t *in, struct axis rows, struct axis columns, size_t size) {
    const int whole_rows = columns.in_stride == (int64_t)size && columns.out_stride == (int64_t)size;
    for (int64_t row = 0; row < rows.count; row++) {
        uint8_t *to = out + row * rows.out_stride;
        const uint8_t *from = in + row * rows.in_stride;
        if (whole_rows) memcpy(to, from, (size_t)columns.count * size);
        else
            for (int64_t column = 0; column < columns.count; column++)
                memcpy(to + column * columns.out_stride, from + column * columns.in_stride, size);
    }
}

INLINE void copy_plane(uint8_t *out, const uint8_t *in, struct axis rows, struct axis columns, size_t size) {
#ifdef HAS_VECTORS
    const int64_t side = (int64_t)(VECTOR_BYTES / size);
    if (size <= 4 && rows.in_stride == (int64_t)size && columns.out_stride == (int64_t)size) {
        const int64_t tiled = columns.count - columns.count % side;
        const struct axis band = {side, rows.in_stride, rows.out_stride};
        const struct axis edge = {columns.count - tiled, columns.in_stride, columns.out_stride};
        for (; rows.count >= side; rows.count -= side, in += side * rows.in_stride, out += side * rows.out_stride) {
            for (int64_t column = 0; column < tiled; column += side)
                transpose_tile(out + column * (int64_t)size, rows.out_stride, in + column * columns.in_stride, columns.in_stride, size);
            if (edge.count) copy_items(out + tiled * (int64_t)size, in + tiled * columns.in_stride, band, edge, size);
        }
    }
#endif
    copy_items(out, in, rows, columns, size);
}

void copy_strided(uint8_t *out, const uint8_t *in, const struct axis *axes, int rank, size_t item_size) {
    if (rank > 2) {
        for (int64_t i = 0; i < axes->count; i++)
            copy_strided(out + i * axes->out_stride, in + i * axes->in_stride, axes + 1, rank - 1, item_size);
        return;
    }
    const struct axis single = {1, 0, 0};
    const struct axis rows = rank == 2 ? axes[0] : single, columns = rank ? axes[rank - 1] : single;
    switch (item_size) {
    case 1: copy_plane(out, in, rows, columns, 1); break;
    case 2: copy_plane(out, in, rows, columns, 2); break;
    case 4: copy_plane(out, in, rows, columns, 4); break;
    case 8: copy_plane(out, in, rows, columns, 8); break;
    default: copy_items(out, in, rows, columns, item_size); break;
    }
}

int read_strided(uint8_t *out, int descriptor, int64_t offset, const struct axis *axes, int rank, size_t item_size) {
    if (rank) {
        int failure = 0;
        for (int64_t i = 0; i < axes->count && !failure; i++)
            failure = read_strided(out + i * axes->out_stride, descriptor, offset + i * axes->in_stride, axes + 1, rank - 1, item_size);
        return failure;
    }
    for (size_t done = 0; done < item_size;) {
        ssize_t count = pread(descriptor, out + done, item_size - done, offset + (int64_t)done);
        if (count == 0) return -1;
        if (count < 0 && errno != EINTR) return errno;
        if (count > 0) done += (size_t)count;
    }
    return 0;
}
