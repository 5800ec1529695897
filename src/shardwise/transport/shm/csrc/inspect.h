/* What the core reads from Python objects: the caller's line, and the tensors. All of it needs the GIL. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "segment.h"

bool prepare_inspection(void);
void find_user_line(PyObject *library_paths, char line[LINE_BYTES]);

/* Where a tensor's or a bytes object's data begins. False with an exception set. */
bool find_address(PyObject *operand, char **address);

/* Gives (key, dtype, x's shape, out's shape, whether out is x) and the two addresses, if both tensors are of one dtype
 * and so plain that a call needs nothing but their addresses. Otherwise NULL, with no exception set.
 * It does not look for a pending conjugate, so complex tensors must not be looked up by it. */
PyObject *plain_signature(PyObject *key, PyObject *x, PyObject *out, char *addresses[2]);
