/* The Python face of the core. Endpoints and operations are capsules; _shm.pyi describes the functions. */
#include "inspect.h" /* first, for Python.h */

#include <stdlib.h>
#include <string.h>

#include "direct.h"
#include "driving.h"

typedef struct {
    Endpoint endpoint;
    Py_buffer memory;
    PyObject *library_paths;
    unsigned forks;
} Attachment;

typedef struct {
    Operation *op;
    Attachment *attachment;
    PyObject *owners[2]; /* of all the memory that the operation points into */
} Handle;

/* A forked child shares the segment, but is not the rank. */
static unsigned forks;
static void count_fork(void) { forks++; }

static int64_t nanoseconds(double seconds) { return seconds > 0 ? (int64_t)(seconds * 1e9) : 0; }

/* Endpoints */

static void drop_attachment(PyObject *capsule) {
    Attachment *attachment = PyCapsule_GetPointer(capsule, "endpoint");
    if (attachment->forks == forks)
        endpoint_destroy(&attachment->endpoint);
    PyBuffer_Release(&attachment->memory);
    Py_DECREF(attachment->library_paths);
    free(attachment);
}

static bool usable(const Attachment *attachment) {
    if (attachment->forks != forks)
        PyErr_SetString(PyExc_RuntimeError, "A process forked from a rank, such as a data loader's worker, cannot "
                                            "communicate. Make the call in the rank itself.");
    return attachment->forks == forks;
}

static int as_attachment(PyObject *capsule, Attachment **attachment) {
    return (*attachment = PyCapsule_GetPointer(capsule, "endpoint")) && usable(*attachment);
}

static PyObject *py_size(PyObject *module, PyObject *args) {
    int ranks, slots, chunk;
    if (!PyArg_ParseTuple(args, "iii", &ranks, &slots, &chunk))
        return NULL;
    return PyLong_FromSize_t(measure(ranks, slots, chunk).size);
}

static PyObject *py_attach(PyObject *module, PyObject *args) {
    Py_buffer memory;
    PyObject *paths;
    int rank, ranks, slots, chunk;
    double spin;
    if (!PyArg_ParseTuple(args, "w*iiiidO!", &memory, &rank, &ranks, &slots, &chunk, &spin, &PyTuple_Type, &paths))
        return NULL;
    Geometry geometry = measure(ranks, slots, chunk);
    Attachment *attachment = malloc(sizeof(Attachment));
    bool fits = 0 <= rank && rank < ranks && ranks <= MAX_RANKS && geometry.size <= (size_t)memory.len;
    if (!fits || !attachment || !endpoint_init(&attachment->endpoint, memory.buf, geometry, rank, nanoseconds(spin))) {
        PyBuffer_Release(&memory);
        free(attachment);
        return fits ? PyErr_NoMemory() : PyErr_Format(PyExc_ValueError, "The segment does not fit %d ranks.", ranks);
    }
    show_mark(&attachment->endpoint);
    attachment->memory = memory;
    attachment->library_paths = Py_NewRef(paths);
    attachment->forks = forks;
    return PyCapsule_New(attachment, "endpoint", drop_attachment);
}

static PyObject *py_probe(PyObject *module, PyObject *args) {
    Attachment *attachment;
    int lends_to_near;
    if (!PyArg_ParseTuple(args, "O&p", as_attachment, &attachment, &lends_to_near))
        return NULL;
    pthread_mutex_lock(&attachment->endpoint.lock);
    int readable = probe_peers(&attachment->endpoint, lends_to_near);
    pthread_mutex_unlock(&attachment->endpoint.lock);
    return PyLong_FromLong(readable);
}

static PyObject *py_serve(PyObject *module, PyObject *args) {
    Attachment *attachment;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&d", as_attachment, &attachment, &seconds))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    serve(&attachment->endpoint, nanoseconds(seconds));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_close(PyObject *module, PyObject *capsule) {
    Attachment *attachment;
    if (!as_attachment(capsule, &attachment))
        return NULL;
    close_endpoint(&attachment->endpoint);
    Py_RETURN_NONE;
}

static PyObject *py_gone(PyObject *module, PyObject *args) {
    Attachment *attachment;
    int rank, dead;
    if (!PyArg_ParseTuple(args, "O&ip", as_attachment, &attachment, &rank, &dead))
        return NULL;
    if (rank < 0 || rank >= attachment->endpoint.geometry.ranks)
        return PyErr_Format(PyExc_ValueError, "There is no rank %d on this host.", rank);
    return PyBool_FromLong(atomic_fetch_or(&presence_of(&attachment->endpoint, rank)->gone, dead) | dead);
}

static PyObject *py_discard(PyObject *module, PyObject *args) {
    Attachment *attachment;
    unsigned long long context;
    if (!PyArg_ParseTuple(args, "O&K", as_attachment, &attachment, &context))
        return NULL;
    pthread_mutex_lock(&attachment->endpoint.lock);
    discard_frames(&attachment->endpoint, context);
    pthread_mutex_unlock(&attachment->endpoint.lock);
    Py_RETURN_NONE;
}

static PyObject *py_waited(PyObject *module, PyObject *capsule) {
    Attachment *attachment;
    if (!as_attachment(capsule, &attachment))
        return NULL;
    return PyFloat_FromDouble(atomic_load(&attachment->endpoint.waited_ns) * 1e-9);
}

/* Starting an operation */

static Operation *prepare(PyObject *words, PyObject *description, int64_t tag, Py_ssize_t operands) {
    const Plan *plan = (const Plan *)PyBytes_AsString(words);
    if (operands != plan->tensors || PyBytes_Size(description) > DESCRIPTION_BYTES)
        return (Operation *)PyErr_Format(PyExc_ValueError, "The plan does not fit its operands.");
    Operation *op = operation_new(plan, tag);
    if (!op)
        return (Operation *)PyErr_NoMemory();
    op->description = PyBytes_AsString(description);
    op->description_bytes = PyBytes_Size(description);
    return op;
}

/* Whether it was still under way. */
static bool cancel(Endpoint *endpoint, Operation *op) {
    pthread_mutex_lock(&endpoint->lock);
    bool under_way = op->status == UNDER_WAY;
    operation_cancel(endpoint, op);
    pthread_mutex_unlock(&endpoint->lock);
    return under_way;
}

/* An operation that nobody holds any more must not go on writing. */
static void drop_handle(PyObject *capsule) {
    Handle *handle = PyCapsule_GetPointer(capsule, "operation");
    if (handle->attachment->forks == forks) {
        cancel(&handle->attachment->endpoint, handle->op);
        operation_free(handle->op);
    }
    Py_DECREF(handle->owners[0]);
    Py_DECREF(handle->owners[1]);
    free(handle);
}

/* Gives None if the operation is done with, or else a capsule that keeps `owner` and `other_owner` alive. */
static PyObject *launch(Attachment *attachment, Operation *op, double seconds, PyObject *owner, PyObject *other_owner) {
    find_user_line(attachment->library_paths, op->line);
    Status status;
    Py_BEGIN_ALLOW_THREADS
    status = drive(&attachment->endpoint, op, (Effort){.post = true, .ns = nanoseconds(seconds)});
    Py_END_ALLOW_THREADS
    if (status == DONE && !(op->plan->flags & HAS_RESULT)) {
        operation_free(op);
        Py_RETURN_NONE;
    }
    Handle *handle = malloc(sizeof(Handle));
    PyObject *capsule = handle ? PyCapsule_New(handle, "operation", drop_handle) : PyErr_NoMemory();
    if (capsule) {
        *handle = (Handle){op, attachment, {Py_NewRef(owner), Py_NewRef(other_owner)}};
    } else {
        cancel(&attachment->endpoint, op);
        operation_free(op);
        free(handle);
    }
    return capsule;
}

static PyObject *py_start(PyObject *module, PyObject *args) {
    Attachment *attachment;
    PyObject *words, *description, *operands;
    long long tag;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&SSLO!d", as_attachment, &attachment, &words, &description, &tag, &PyTuple_Type,
                          &operands, &seconds))
        return NULL;
    Operation *op = prepare(words, description, tag, PyTuple_Size(operands));
    for (Py_ssize_t i = 0; op && i < PyTuple_Size(operands); i++) {
        if (!find_address(PyTuple_GetItem(operands, i), &op->tensors[i])) {
            operation_free(op);
            return NULL;
        }
    }
    return op ? launch(attachment, op, seconds, args, Py_None) : NULL;
}

/* Repeating a call. One more Python frame would be a fifteenth of a small call, so this works on the ShmChannel itself. */

static struct {
    PyObject *broken, *calls, *repeating;
} channel_names;

/* Gives the call's number, or 0 with an exception set. */
static long long count_call(PyObject *channel) {
    PyObject *before = PyObject_GetAttr(channel, channel_names.calls);
    long long number = before ? PyLong_AsLongLong(before) + 1 : 0;
    PyObject *after = number ? PyLong_FromLongLong(number) : NULL;
    bool counted = after && PyObject_SetAttr(channel, channel_names.calls, after) == 0;
    Py_XDECREF(before);
    Py_XDECREF(after);
    return counted ? number : 0;
}

/* An exception, such as a signal handler's, must not leave a call half made and running. Its traceback may hold the
 * operation for long, while the caller reuses the tensors. `started` is NULL if the call never began. */
static void abandon(PyObject *channel, PyObject *started) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Handle *handle = started ? PyCapsule_GetPointer(started, "operation") : NULL;
    if (!handle || cancel(&handle->attachment->endpoint, handle->op))
        Py_XDECREF(PyObject_CallMethod(channel, "give_up", "N", PyType_GetName((PyTypeObject *)type)));
    PyErr_Restore(type, value, traceback);
}

/* `entry` is (the plan's words, its description, the plan). */
static PyObject *run_known(PyObject *channel, PyObject *core, PyObject *entry, PyObject *x, PyObject *out,
                           char *addresses[2], double seconds) {
    Attachment *attachment;
    long long tag = as_attachment(core, &attachment) ? count_call(channel) : 0;
    PyObject *owners = tag ? PyTuple_Pack(3, core, x, out) : NULL;
    Operation *op = owners ? prepare(PyTuple_GetItem(entry, 0), PyTuple_GetItem(entry, 1), tag, 2) : NULL;
    if (op)
        memcpy(op->tensors, addresses, 2 * sizeof(char *));
    PyObject *started = op ? launch(attachment, op, seconds, owners, entry) : NULL;
    Py_XDECREF(owners);
    if (started == Py_None) {
        Py_DECREF(started);
        Py_RETURN_TRUE;
    }
    PyObject *plan = PyTuple_GetItem(entry, 2);
    PyObject *result = started ? PyObject_CallMethod(channel, "finish_repeat", "OLO", plan, tag, started) : NULL;
    if (!result)
        abandon(channel, started);
    Py_XDECREF(started);
    return result;
}

static PyObject *py_repeat(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4)
        return PyErr_Format(PyExc_TypeError, "repeat takes 4 arguments, not %zd.", count);
    PyObject *channel = args[0], *key = args[1], *x = args[2], *out = args[3];
    PyObject *broken = PyObject_GetAttr(channel, channel_names.broken);
    PyObject *state = broken ? PyObject_GetAttr(channel, channel_names.repeating) : NULL;
    Py_XDECREF(broken);
    if (!state)
        return NULL;
    PyObject *core = PyTuple_GetItem(state, 0), *known = PyTuple_GetItem(state, 1), *logs = PyTuple_GetItem(state, 2);
    char *addresses[2];
    PyObject *signature = broken == Py_None && !PyList_Size(logs) ? plain_signature(key, x, out, addresses) : NULL;
    PyObject *entry = signature ? Py_XNewRef(PyDict_GetItem(known, signature)) : NULL; /* an unhashable key is a miss */
    Py_XDECREF(signature);
    double seconds = PyFloat_AsDouble(PyTuple_GetItem(state, 3));
    PyObject *result = entry ? run_known(channel, core, entry, x, out, addresses, seconds) : Py_NewRef(Py_None);
    Py_XDECREF(entry);
    Py_DECREF(state);
    return result;
}

/* Operations under way */

static int as_handle(PyObject *capsule, Handle **handle) {
    return (*handle = PyCapsule_GetPointer(capsule, "operation")) && usable((*handle)->attachment);
}

static PyObject *py_wait(PyObject *module, PyObject *args) {
    Handle *handle;
    double seconds;
    int overdue;
    if (!PyArg_ParseTuple(args, "O&dp", as_handle, &handle, &seconds, &overdue))
        return NULL;
    Status status;
    Py_BEGIN_ALLOW_THREADS
    status = drive(&handle->attachment->endpoint, handle->op, (Effort){.overdue = overdue, .ns = nanoseconds(seconds)});
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(status);
}

static PyObject *py_status(PyObject *module, PyObject *args) {
    Handle *handle;
    int tell_courier = 0;
    if (!PyArg_ParseTuple(args, "O&|p", as_handle, &handle, &tell_courier))
        return NULL;
    pthread_mutex_lock(&handle->attachment->endpoint.lock);
    handle->op->tell_courier |= tell_courier;
    Status status = handle->op->status;
    pthread_mutex_unlock(&handle->attachment->endpoint.lock);
    return PyLong_FromLong(status);
}

static PyObject *py_cancel(PyObject *module, PyObject *capsule) {
    Handle *handle;
    if (!as_handle(capsule, &handle))
        return NULL;
    return PyBool_FromLong(cancel(&handle->attachment->endpoint, handle->op));
}

static PyObject *py_waits(PyObject *module, PyObject *capsule) {
    Handle *handle;
    if (!as_handle(capsule, &handle))
        return NULL;
    Endpoint *endpoint = &handle->attachment->endpoint;
    RankSet absent = {0}, behind = {0};
    pthread_mutex_lock(&endpoint->lock);
    Operation *op = handle->op;
    if (op->status == UNDER_WAY)
        find_waits(endpoint, op = foremost(endpoint, op), &absent, &behind);
    bool gathering = op->plan->flags & COLLECTIVE && !op->compared; /* then what it sends ahead is no progress */
    unsigned long long moves = gathering ? op->serial << 32 : op->moves;
    PyObject *starved = endpoint->short_of_slots ? Py_True : Py_False;
    pthread_mutex_unlock(&endpoint->lock);
    Py_ssize_t size = sizeof(RankSet);
    return Py_BuildValue("y#y#KOy#", (char *)&absent, size, (char *)&behind, size, moves, starved, handle->op->line,
                         (Py_ssize_t)LINE_BYTES);
}

static PyObject *py_arrivals(PyObject *module, PyObject *capsule) {
    Handle *handle;
    if (!as_handle(capsule, &handle))
        return NULL;
    Endpoint *endpoint = &handle->attachment->endpoint;
    Operation *op = handle->op;
    Inflow flows[MAX_RANKS]; /* copied, since making Python objects may run the collector, which may want the lock */
    pthread_mutex_lock(&endpoint->lock);
    if (op->status == UNDER_WAY && !op->compared)
        keep_abouts(endpoint, op);
    int count = op->phase ? (int)op->phase->inflows : 0;
    bool done = op->status == DONE;
    memcpy(flows, op->inflows, count * sizeof(Inflow));
    pthread_mutex_unlock(&endpoint->lock);

    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        Inflow *flow = &flows[i];
        PyObject *item = Py_BuildValue("iOy#y#", flow->peer, flow->differs ? Py_True : Py_False, flow->about,
                                       (Py_ssize_t)flow->about_bytes, done ? flow->buffer : NULL,
                                       (Py_ssize_t)flow->length);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyMethodDef functions[] = {
    {"size", py_size, METH_VARARGS, NULL},
    {"attach", py_attach, METH_VARARGS, NULL},
    {"probe", py_probe, METH_VARARGS, NULL},
    {"serve", py_serve, METH_VARARGS, NULL},
    {"close", py_close, METH_O, NULL},
    {"gone", py_gone, METH_VARARGS, NULL},
    {"discard", py_discard, METH_VARARGS, NULL},
    {"waited", py_waited, METH_O, NULL},
    {"start", py_start, METH_VARARGS, NULL},
    {"repeat", (PyCFunction)(void (*)(void))py_repeat, METH_FASTCALL, NULL},
    {"wait", py_wait, METH_VARARGS, NULL},
    {"status", py_status, METH_VARARGS, NULL},
    {"cancel", py_cancel, METH_O, NULL},
    {"waits", py_waits, METH_O, NULL},
    {"arrivals", py_arrivals, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_shm", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__shm(void) {
    pthread_atfork(NULL, NULL, count_fork);
    bool named = (channel_names.broken = PyUnicode_InternFromString("broken")) &&
                 (channel_names.calls = PyUnicode_InternFromString("calls")) &&
                 (channel_names.repeating = PyUnicode_InternFromString("repeating"));
    return named && prepare_inspection() ? PyModule_Create(&definition) : NULL;
}
