// The steps of attention with a running softmax, which stores no scores. Each lane of a vector is one query, and keys
// and values come a block at a time.
#pragma once

#include <math.h>
#include <stdbool.h>

#include "kernels.h"
#include "simd.h"

#define KEY_BLOCK 64
#define WIDE (REGISTERS == 32 ? 4 : 3)  // Vectors of queries in a task of a long chunk. Decoding takes fewer.
#define MAX_HEIGHT 8

// What the softmax has gathered so far, for a task's queries.
struct running {
    floats peak[WIDE], total[WIDE], fade[WIDE];
};

// sums[i] += the sum over steps s of scalars[i * across + s * along] * vectors[s], where each term is `width` wide.
INLINE void accumulate(floats sums[][WIDE], int height, int width, const float *scalars, size_t across, size_t along,
                       const floats *vectors, int steps, const float *wanted_soon) {
    for (int s = 0; s < steps; s++, scalars += along, vectors += width) {
        if (width < WIDE) __builtin_prefetch(wanted_soon + s * height);
        UNROLL for (int i = 0; i < height; i++) {
            const floats scalar = splat(scalars[i * across]);
            UNROLL for (int v = 0; v < width; v++) sums[i][v] += scalar * vectors[v];
        }
    }
}

INLINE void score(floats *scores, int height, int width, const float *keys, int count, const floats *queries,
                  int size) {
    for (int key = 0; key < count; key += height) {
        floats sums[MAX_HEIGHT][WIDE];
        UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < width; v++) sums[i][v] = splat(0);
        accumulate(sums, height, width, keys + key * size, size, 1, queries, size, keys + (key + KEY_BLOCK) * size);
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < width; v++) scores[(key + i) * width + v] = sums[i][v];
    }
}

// Turns a block's scores into weights, and works out the factor that rescales the earlier blocks.
INLINE void weigh(floats *scores, int width, int count, struct running *r) {
    floats peak[WIDE], *s = scores;
    UNROLL for (int v = 0; v < width; v++) peak[v] = r->peak[v];
    for (int key = 0; key < count; key++, s += width)
        UNROLL for (int v = 0; v < width; v++) peak[v] = larger(peak[v], s[v]);
    for (int v = 0; v < width; v++) {
        const floats top = peak[v];
        floats total = splat(0);
        for (s = scores + v; s < scores + count * width; s += width) total += *s = decay(*s - top);
        r->fade[v] = decay(r->peak[v] - top);
        r->total[v] = r->total[v] * r->fade[v] + total;
        r->peak[v] = top;
    }
}

INLINE void mix(floats *mixed, int height, int width, const float *values, int count, const floats *weights,
                const floats *fade, int size) {
    for (int d = 0; d < size; d += height) {
        floats sums[MAX_HEIGHT][WIDE];
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < width; v++) sums[i][v] = mixed[(d + i) * width + v] * fade[v];
        accumulate(sums, height, width, values + d, 1, size, weights, count, values + KEY_BLOCK * (size + d));
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < width; v++) mixed[(d + i) * width + v] = sums[i][v];
    }
}
