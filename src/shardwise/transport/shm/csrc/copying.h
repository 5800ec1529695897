/* Copies, through the caches or past them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A call with streams this long, and as much again of input, leaves the caches anyway. Writing past them saves reading
 * each line before it is overwritten. */
enum { BEYOND_CACHES = 8 << 20 };

void copy_bytes(char *target, const char *source, size_t nbytes, bool past_caches);

/* AMD's cores come in clusters with a cache each, and taking a written line from another cluster costs about twice as
 * much as passing it through memory. A virtual machine hides the clusters and moves its cores among them, so we time
 * the first read of a line that a peer has just written, and keep a running `score` of how often it was slow. */
void sense_distance(int *score, const void *fresh_line);
static inline bool is_far(int score) { return score > 0; }
static inline bool is_near(int score) { return score < 0; }
