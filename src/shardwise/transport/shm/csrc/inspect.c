#include "inspect.h"

#include <string.h>

static PyObject *tensor_type;
static struct {
    PyObject *co_filename, *f_back, *f_lasti;
    PyObject *data_ptr, *dtype, *is_contiguous, *is_cpu, *is_neg, *nbytes, *requires_grad, *shape;
} names;

bool prepare_inspection(void) {
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    PyObject *torch = PyImport_ImportModule("torch");
    tensor_type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
    Py_XDECREF(torch);
    return tensor_type && INTERN(co_filename) && INTERN(f_back) && INTERN(data_ptr) && INTERN(dtype) &&
           INTERN(f_lasti) && INTERN(is_contiguous) && INTERN(is_cpu) && INTERN(is_neg) && INTERN(nbytes) &&
           INTERN(requires_grad) && INTERN(shape);
}

/* These two take over the reference that they are given, which may be NULL. */

static bool is(PyObject *answer, PyObject *expected) {
    bool same = answer == expected;
    Py_XDECREF(answer);
    return same;
}

static uintptr_t number_in(PyObject *answer) {
    uintptr_t number = answer ? (uintptr_t)PyLong_AsVoidPtr(answer) : 0;
    Py_XDECREF(answer);
    return number;
}

/* The user's line */

/* A call passes the same few frames each time, and finding a line's number means reading the function's whole table. */
typedef struct {
    PyObject *code; /* held, so that no other code object comes to have its address */
    bool is_library;
    uintptr_t instruction;
    char line[LINE_BYTES]; /* for that instruction */
} Place;

enum { PLACES = 61 };
static Place places[PLACES];

static bool begins_with_any(const char *file, PyObject *paths) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(paths); i++) {
        const char *path = PyBytes_AsString(PyTuple_GetItem(paths, i));
        if (path && strncmp(file, path, strlen(path)) == 0)
            return true;
    }
    return false;
}

static Place *place_of(PyObject *frame, PyObject *library_paths) {
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    Place *place = &places[(uintptr_t)code % PLACES];
    PyObject *unneeded = place->code;
    if (place->code != code) {
        PyObject *name = PyObject_GetAttr(code, names.co_filename);
        const char *file = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
        if (!file) {
            PyErr_Clear();
            file = "?";
        }
        const char *slash = strrchr(file, '/');
        *place = (Place){code, begins_with_any(file, library_paths), .instruction = UINTPTR_MAX};
        strncpy(place->line + sizeof(int32_t), slash ? slash + 1 : file, LINE_BYTES - sizeof(int32_t) - 1);
        Py_XDECREF(name);
    }
    Py_XDECREF(unneeded);
    return place;
}

/* calls.user_line, at a fraction of its cost: the line's number as an int32, then the file's name. */
void find_user_line(PyObject *library_paths, char line[LINE_BYTES]) {
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame) {
        Place *place = place_of(frame, library_paths);
        PyObject *back = place->is_library ? PyObject_GetAttr(frame, names.f_back) : NULL;
        if (back == Py_None)
            Py_CLEAR(back);
        if (!back) {
            uintptr_t instruction = number_in(PyObject_GetAttr(frame, names.f_lasti));
            if (place->instruction != instruction) {
                int32_t number = PyFrame_GetLineNumber((PyFrameObject *)frame);
                memcpy(place->line, &number, sizeof number);
                place->instruction = instruction;
            }
            memcpy(line, place->line, LINE_BYTES);
        }
        Py_DECREF(frame);
        frame = back;
    }
    PyErr_Clear(); /* a call is worth making without its line */
}

/* Tensors */

static PyObject *ask(PyObject *tensor, PyObject *method) { return PyObject_CallMethodObjArgs(tensor, method, NULL); }

static bool is_dense_on_cpu(PyObject *tensor) {
    return is(PyObject_GetAttr(tensor, names.is_cpu), Py_True) && is(ask(tensor, names.is_contiguous), Py_True);
}

bool find_address(PyObject *operand, char **address) {
    if (PyBytes_CheckExact(operand))
        return (*address = PyBytes_AsString(operand));
    if (!is_dense_on_cpu(operand)) {
        if (!PyErr_Occurred())
            PyErr_SetString(PyExc_ValueError, "Shared memory carries contiguous CPU tensors only.");
        return false;
    }
    *address = (char *)number_in(ask(operand, names.data_ptr));
    if (!*address && !PyErr_Occurred() && number_in(PyObject_GetAttr(operand, names.nbytes)))
        PyErr_SetString(PyExc_ValueError, "This tensor holds no data: it is a wrapper, or its storage was freed.");
    return !PyErr_Occurred();
}

static char *plain_address(PyObject *tensor) {
    bool plain = (PyObject *)Py_TYPE(tensor) == tensor_type && is_dense_on_cpu(tensor) &&
                 is(PyObject_GetAttr(tensor, names.requires_grad), Py_False) &&
                 is(ask(tensor, names.is_neg), Py_False);
    return plain ? (char *)number_in(ask(tensor, names.data_ptr)) : NULL;
}

static bool are_apart(PyObject *x, PyObject *out, char *addresses[2]) {
    bool x_first = (uintptr_t)addresses[0] < (uintptr_t)addresses[1];
    uintptr_t gap = (uintptr_t)addresses[x_first] - (uintptr_t)addresses[!x_first];
    return number_in(PyObject_GetAttr(x_first ? x : out, names.nbytes)) <= gap && !PyErr_Occurred();
}

PyObject *plain_signature(PyObject *key, PyObject *x, PyObject *out, char *addresses[2]) {
    PyObject *dtype = NULL, *x_shape = NULL, *out_shape = NULL, *signature = NULL;
    bool plain = (addresses[1] = plain_address(out)) && (dtype = PyObject_GetAttr(out, names.dtype)) &&
                 (out_shape = PyObject_GetAttr(out, names.shape));
    if (plain && x == out) {
        addresses[0] = addresses[1];
        signature = PyTuple_Pack(5, key, dtype, out_shape, out_shape, Py_True);
    } else if (plain && (addresses[0] = plain_address(x)) && is(PyObject_GetAttr(x, names.dtype), dtype) &&
               are_apart(x, out, addresses) && (x_shape = PyObject_GetAttr(x, names.shape))) {
        signature = PyTuple_Pack(5, key, dtype, x_shape, out_shape, Py_False);
    }
    Py_XDECREF(dtype);
    Py_XDECREF(x_shape);
    Py_XDECREF(out_shape);
    PyErr_Clear(); /* the long way will raise it again */
    return signature;
}
