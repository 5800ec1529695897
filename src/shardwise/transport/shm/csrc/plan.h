/* What one rank does in one call, as encoding.py writes it: a Plan, then for each phase a Phase, its outflows
 * (a RankSet and a Layout each), its inflows (a peer and a Layout each), and Layouts of its own source and target. */
#pragma once

#include <stdint.h>

enum {
    COLLECTIVE = 1,
    UNSIZED = 2,    /* the inflows go to new buffers, of whatever size arrives */
    HAS_RESULT = 4, /* the caller will ask what arrived, or from whom */
};
enum { COPY = -1 }; /* Phase.op, unless it is one of the ReduceOps */
enum { ANY_PEER = -1 };

typedef struct {
    uint64_t context, digest, balance;
    double factor;
    int64_t flags, tensors, phases;
    int64_t width; /* the most outflows or inflows in a phase */
} Plan;

typedef struct {
    int64_t op, outflows, inflows;
    int64_t own_place; /* how many inflows come before this rank's own part in a reduction */
} Phase;

/* `nbytes` of a tensor from byte `offset` on, which stand at byte `at` of a stream. `at` is a multiple of 16. */
typedef struct {
    int64_t tensor, offset, at, nbytes, dtype;
} Span;

typedef struct {
    int64_t length, count;
    Span spans[];
} Layout;
