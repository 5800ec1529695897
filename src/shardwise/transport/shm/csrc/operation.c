/* Moves operations on, a chunk per stream at a time, and never waits. */
#include "operation.h"

#include <stdlib.h>
#include <string.h>

#include "copying.h"
#include "direct.h"
#include "kernels.h"
#include "walk.h"

/* Reading the plan */

static const void *read_plan(Operation *op, size_t nbytes) {
    const char *start = op->rest;
    op->rest = start + nbytes;
    return start;
}

static const Layout *read_layout(Operation *op) {
    const Layout *layout = op->rest;
    return read_plan(op, sizeof(Layout) + layout->count * sizeof(Span));
}

static void begin_phase(Endpoint *self, Operation *op) {
    op->phase = read_plan(op, sizeof(Phase));
    for (int i = 0; i < op->phase->outflows; i++) {
        const RankSet *targets = read_plan(op, sizeof(RankSet));
        op->outflows[i] = (Outflow){.targets = targets, .layout = read_layout(op)};
    }
    for (int i = 0; i < op->phase->inflows; i++) {
        const int64_t *peer = read_plan(op, sizeof(int64_t));
        Inflow *flow = &op->inflows[i]; /* `about` stays until the end, since it is read without the lock */
        *flow = (Inflow){(int)*peer, read_layout(op), .about = flow->about, .about_bytes = flow->about_bytes};
    }
    op->own_source = read_layout(op);
    op->own_target = read_layout(op);
    op->own_done = 0;
    op->compared = false;
    op->disjoint = is_worth_lending(op) && reads_nothing_it_writes(op);
    op->balance = op->plan->balance;
    op->serial = ++self->serials;
    op->phases_begun++;
}

Operation *operation_new(const Plan *plan, int64_t tag) {
    size_t flows = plan->width * (sizeof(Outflow) + sizeof(Inflow));
    Operation *op = calloc(1, sizeof(Operation) + flows + plan->tensors * sizeof(char *));
    if (!op)
        return NULL;
    op->plan = plan;
    op->rest = plan + 1;
    op->tag = tag;
    op->status = CANCELLED; /* until it is posted */
    op->outcome = DONE;
    op->outflows = (Outflow *)(op + 1);
    op->inflows = (Inflow *)(op->outflows + plan->width);
    op->tensors = (char **)(op->inflows + plan->width);
    return op;
}

void operation_free(Operation *op) {
    for (int i = 0; i < op->plan->width; i++) {
        free(op->inflows[i].buffer);
        free(op->inflows[i].about);
    }
    free(op);
}

/* Sending */

static bool all_sent(const Outflow *flow) { return flow->frames > 0 && flow->sent == flow->layout->length; }

/* Whether the next frame must wait for its readers, who are then added to `holders`. */
static bool held_back(const Endpoint *self, const Operation *op, const Outflow *flow, RankSet *holders) {
    if (flow->lent)
        return still_held(self, flow->recent[0], holders);
    if (op->plan->flags & COLLECTIVE)
        return flow->frames >= WINDOW && still_held(self, flow->recent[flow->frames % WINDOW], holders);
    for (int peer = 0; peer < self->geometry.ranks; peer++) { /* a message for a rank that has left must fail */
        if (set_has(flow->targets, peer) && atomic_load(&presence_of(self, peer)->gone)) {
            set_add(holders, peer);
            return true;
        }
    }
    return false;
}

static void send_frame(Endpoint *self, Operation *op, Outflow *flow) {
    RankSet holders = {0};
    if (all_sent(flow) || held_back(self, op, flow, &holders))
        return;
    if (flow->lent) { /* and given back */
        flow->sent = flow->layout->length;
        flow->lent = NULL;
        op->moves++;
        return;
    }
    Ticket ticket;
    Header *header = take_slot(self, &ticket);
    if (!header)
        return;
    int64_t nbytes = smaller(self->geometry.chunk, flow->layout->length - flow->sent);
    *header = (Header){
        .context = op->plan->context,
        .tag = op->tag,
        .serial = op->serial,
        .at = flow->sent,
        .length = flow->layout->length,
        .digest = op->plan->digest,
        .balance = op->plan->balance,
        .nbytes = (uint32_t)nbytes,
        .about_bytes = flow->frames ? 0 : (uint16_t)(LINE_BYTES + op->description_bytes),
    };
    if (lend(self, op, flow, ticket, header)) {
        nbytes = 0;
    } else if (op->outcome != DISAGREED) { /* if it is, every member sees so too, and will drop the frame */
        bool far = any_far(self, flow->targets);
        for (Walk walk = walk_over(flow->layout, flow->sent, nbytes); step(&walk);)
            copy_bytes(payload_of(header) + (walk.at - walk.start), address(op, flow->layout, &walk), walk.nbytes, far);
    }
    if (header->about_bytes) {
        memcpy(about_of(header), op->line, LINE_BYTES);
        memcpy(about_of(header) + LINE_BYTES, op->description, op->description_bytes);
    }
    publish(self, ticket, flow->targets);
    flow->recent[flow->frames++ % WINDOW] = ticket;
    flow->sent += nbytes;
    op->moves++;
}

/* Matching and comparing */

static bool bind_to(Endpoint *self, Operation *op, Inflow *flow, int peer) {
    for (Frame *frame = self->inboxes[peer].first; frame; frame = frame->next) {
        const Header *header = frame->header;
        if (frame->claimed || header->at != 0 || header->context != op->plan->context || header->tag != op->tag)
            continue;
        frame->claimed = flow->bound = true;
        flow->peer = peer;
        flow->serial = header->serial;
        flow->length = header->length;
        flow->differs = header->digest != op->plan->digest;
        op->balance += header->balance;
        op->moves++;
        return true;
    }
    return false;
}

static bool bind_flow(Endpoint *self, Operation *op, Inflow *flow) {
    if (flow->peer != ANY_PEER)
        return flow->bound || bind_to(self, op, flow, flow->peer);
    for (int peer = 0; peer < self->geometry.ranks; peer++)
        if (bind_to(self, op, flow, peer))
            return true;
    return false;
}

static Frame *next_frame(const Endpoint *self, const Inflow *flow) {
    if (!flow->bound || flow->done)
        return NULL;
    Frame *frame = self->inboxes[flow->peer].first;
    while (frame && frame->header->serial != flow->serial)
        frame = frame->next;
    return frame;
}

void keep_abouts(Endpoint *self, Operation *op) {
    for (Inflow *flow = op->inflows; flow < op->inflows + op->phase->inflows; flow++) {
        Frame *frame = next_frame(self, flow);
        if (!frame || !frame->header->about_bytes || flow->about || !(flow->about = malloc(frame->header->about_bytes)))
            continue;
        flow->about_bytes = frame->header->about_bytes;
        memcpy(flow->about, about_of(frame->header), flow->about_bytes);
    }
}

/* Once every inflow has begun, decides what becomes of the call. No output is written before that. */
static bool compare(Endpoint *self, Operation *op) {
    bool all_bound = true;
    for (int i = 0; i < op->phase->inflows; i++)
        all_bound &= bind_flow(self, op, &op->inflows[i]);
    if (!all_bound)
        return false;
    bool unsized = op->plan->flags & UNSIZED, agreed = op->balance == 0;
    for (Inflow *flow = op->inflows; flow < op->inflows + op->phase->inflows; flow++)
        agreed &= !flow->differs && (unsized || flow->length == flow->layout->length);
    if (!agreed) {
        keep_abouts(self, op);
        op->outcome = DISAGREED;
    } else if (unsized) {
        for (Inflow *flow = op->inflows; flow < op->inflows + op->phase->inflows; flow++)
            if (!(flow->buffer = malloc(flow->length + 1)))
                op->outcome = OUT_OF_MEMORY;
    }
    return op->compared = true;
}

/* Receiving. An output may be its input, so a place in a stream is written only once it has been read for sending:
 * `limit` is how far that holds. */

static void use_up(Endpoint *self, Operation *op, Inflow *flow, Frame *frame) {
    flow->taken = frame->header->lent ? flow->length : flow->taken + frame->header->nbytes;
    flow->done = flow->taken == flow->length;
    release_frame(self, flow->peer, frame);
    op->moves++;
}

static void receive_frame(Endpoint *self, Operation *op, Inflow *flow, int64_t limit) {
    Frame *frame = next_frame(self, flow);
    if (frame && frame->header->lent) {
        if (op->outcome != DONE || fetch(self, op, flow, frame->header, limit))
            use_up(self, op, flow, frame);
        return;
    }
    if (!frame || flow->taken + frame->header->nbytes > limit)
        return;
    const char *payload = payload_of(frame->header);
    if (op->outcome == DONE && flow->buffer) {
        memcpy(flow->buffer + flow->taken, payload, frame->header->nbytes);
    } else if (op->outcome == DONE) {
        bool huge = flow->length >= BEYOND_CACHES;
        for (Walk walk = walk_over(flow->layout, flow->taken, frame->header->nbytes); step(&walk);)
            copy_bytes(address(op, flow->layout, &walk), payload + (walk.at - walk.start), walk.nbytes, huge);
    }
    use_up(self, op, flow, frame);
}

static void copy_chunks(Endpoint *self, Operation *op, int64_t limit) {
    int64_t length = op->outcome == DONE ? op->own_target->length : 0;
    bool uncopied = !op->disjoint && op->own_done < length; /* then what arrives might overwrite our own part */
    for (int i = 0; i < op->phase->inflows && op->outcome != UNREADABLE; i++)
        receive_frame(self, op, &op->inflows[i], uncopied ? smaller(limit, op->own_done) : limit);
    int64_t nbytes = smaller(self->geometry.chunk, length - op->own_done);
    if (nbytes > 0 && op->own_done + nbytes <= limit) {
        for (Walk walk = walk_over(op->own_target, op->own_done, nbytes); step(&walk);) {
            char *target = address(op, op->own_target, &walk), *source = address(op, op->own_source, &walk);
            if (target != source)
                copy_bytes(target, source, walk.nbytes, length >= BEYOND_CACHES);
        }
        op->own_done += nbytes;
        op->moves++;
    }
}

/* Every rank combines the members in their own order, so that all get the same bits. */
static void reduce_chunk(Endpoint *self, Operation *op, int64_t limit) {
    int peers = (int)op->phase->inflows, own_place = (int)op->phase->own_place;
    int64_t nbytes = smaller(self->geometry.chunk, op->own_target->length - op->own_done);
    Frame *frames[MAX_RANKS];
    for (int i = 0; i < peers; i++)
        if (!(frames[i] = next_frame(self, &op->inflows[i])))
            return;
    if (op->own_done + nbytes > limit)
        return;
    for (Walk walk = walk_over(op->own_target, op->own_done, nbytes); step(&walk);) {
        const void *sources[MAX_RANKS];
        for (int i = 0; i < peers; i++)
            sources[i + (i >= own_place)] = payload_of(frames[i]->header) + (walk.at - walk.start);
        sources[own_place] = address(op, op->own_source, &walk);
        Kernel kernel = KERNELS[op->own_target->spans[walk.index].dtype][op->phase->op];
        kernel(address(op, op->own_target, &walk), sources, peers + 1, walk.nbytes, op->plan->factor);
    }
    op->own_done += nbytes;
    for (int i = 0; i < peers; i++)
        use_up(self, op, &op->inflows[i], frames[i]);
}

/* The life of an operation */

void operation_post(Endpoint *self, Operation *op) {
    if (self->closed)
        return;
    op->status = UNDER_WAY;
    op->previous = self->last;
    *(self->last ? &self->last->next : &self->first) = op;
    self->last = op;
    begin_phase(self, op);
}

static void end(Endpoint *self, Operation *op, Status status) {
    *(op->previous ? &op->previous->next : &self->first) = op->next;
    *(op->next ? &op->next->previous : &self->last) = op->previous;
    op->status = status;
    op->moves++;
    if (op->awaited)
        ring(self, self->rank);
    if (op->tell_courier) {
        self->news = true;
        ring_courier(self, self->rank);
    }
}

void operation_cancel(Endpoint *self, Operation *op) {
    if (op->status != UNDER_WAY)
        return;
    for (Inflow *flow = op->inflows; flow < op->inflows + op->phase->inflows; flow++)
        for (Frame *frame; (frame = next_frame(self, flow));)
            release_frame(self, flow->peer, frame);
    for (Outflow *flow = op->outflows; flow < op->outflows + op->phase->outflows; flow++)
        revoke_loan(self, flow);
    end(self, op, CANCELLED);
}

static void advance(Endpoint *self, Operation *op) {
    int64_t limit = INT64_MAX;
    for (Outflow *flow = op->outflows; flow < op->outflows + op->phase->outflows; flow++) {
        send_frame(self, op, flow);
        if (!all_sent(flow))
            limit = smaller(limit, flow->sent);
    }
    if (!op->compared && !compare(self, op))
        return;
    if (op->phase->op == COPY || op->outcome != DONE)
        copy_chunks(self, op, op->disjoint ? INT64_MAX : limit);
    else
        reduce_chunk(self, op, limit);

    bool finished = limit == INT64_MAX && (op->outcome != DONE || op->own_done == op->own_target->length);
    for (int i = 0; i < op->phase->inflows; i++)
        finished &= op->inflows[i].done;
    if (op->outcome == UNREADABLE) {
        operation_cancel(self, op);
        op->status = UNREADABLE;
    } else if (finished && op->outcome == DONE && op->phases_begun < op->plan->phases) {
        begin_phase(self, op);
    } else if (finished) {
        end(self, op, op->outcome);
    }
}

/* A group's collectives run one after another. This is the one that `op` waits behind, or `op` itself. */
Operation *foremost(const Endpoint *self, Operation *op) {
    if (!(op->plan->flags & COLLECTIVE))
        return op;
    Operation *earlier = self->first;
    while (earlier->plan->context != op->plan->context)
        earlier = earlier->next;
    return earlier;
}

bool advance_all(Endpoint *self) {
    bool moved = false;
    self->short_of_slots = false;
    collect_frames(self);
    for (Operation *op = self->first, *next; op; op = next) {
        next = op->next;
        uint64_t before = op->moves;
        if (foremost(self, op) == op)
            advance(self, op);
        moved |= op->moves != before;
    }
    return moved;
}

/* `absent` have not made the call. `behind` have, or need not, but hold it up all the same. */
void find_waits(Endpoint *self, Operation *op, RankSet *absent, RankSet *behind) {
    for (Inflow *flow = op->inflows; flow < op->inflows + op->phase->inflows; flow++) {
        Frame *frame = next_frame(self, flow);
        if (!flow->bound && flow->peer != ANY_PEER)
            set_add(absent, flow->peer);
        else if (op->compared && !flow->done && (!frame || frame->header->lent))
            set_add(behind, flow->peer);
    }
    for (Outflow *flow = op->outflows; flow < op->outflows + op->phase->outflows; flow++)
        if (!all_sent(flow) && !held_back(self, op, flow, behind) && self->short_of_slots)
            add_all_holders(self, behind);
}
