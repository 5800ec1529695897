/* Walking over the spans that overlap bytes [start, stop) of a stream. */
#pragma once

#include "operation.h"

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

typedef struct {
    const Layout *layout;
    int64_t start, stop;
    int64_t index, at, nbytes; /* the current span, and the part of it that lies in the range */
} Walk;

static inline Walk walk_over(const Layout *layout, int64_t start, int64_t nbytes) {
    int64_t low = 0, high = layout->count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (layout->spans[middle].at + layout->spans[middle].nbytes <= start)
            low = middle + 1;
        else
            high = middle;
    }
    return (Walk){.layout = layout, .start = start, .stop = start + nbytes, .index = low - 1};
}

static inline bool step(Walk *walk) {
    if (++walk->index >= walk->layout->count || walk->layout->spans[walk->index].at >= walk->stop)
        return false;
    const Span *span = &walk->layout->spans[walk->index];
    walk->at = span->at > walk->start ? span->at : walk->start;
    walk->nbytes = smaller(span->at + span->nbytes, walk->stop) - walk->at;
    return true;
}

/* `layout` is the one being walked, or one with the same places in the stream. */
static inline char *address(const Operation *op, const Layout *layout, const Walk *walk) {
    const Span *span = &layout->spans[walk->index];
    return op->tensors[span->tensor] + span->offset + (walk->at - span->at);
}
