/* The integers among a pickle's bytes, on the stable ABI. _scan.pyi describes the function. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { OPCODES = 256, MOST_ARGUMENT = 4 };

/* Only the opcodes BININT1, BININT2 and BININT have bits. */
static const uint32_t VALUE_BITS[OPCODES] = {['K'] = 0xff, ['M'] = 0xffff, ['J'] = 0xffffffff};

static uint32_t little_endian(const uint8_t *bytes) {
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* The loop has no branch on the opcode, since short and long tokens follow each other at random. */
static size_t scan(const uint8_t *data, size_t size, const uint8_t *steps, uint32_t *out) {
    size_t count = 0;
    for (size_t at = 0; at + MOST_ARGUMENT < size; at += steps[data[at]]) {
        uint32_t bits = VALUE_BITS[data[at]];
        out[count] = little_endian(data + at + 1) & bits;
        count += bits != 0;
    }
    return count;
}

static PyObject *integers(PyObject *module, PyObject *arguments) {
    const uint8_t *data, *steps;
    Py_ssize_t size, opcodes;
    if (!PyArg_ParseTuple(arguments, "y#y#", &data, &size, &steps, &opcodes)) return NULL;
    if (opcodes != OPCODES || memchr(steps, 0, OPCODES) || steps['K'] < 2 || steps['M'] < 2 || steps['J'] < 2) {
        return PyErr_Format(PyExc_ValueError, "there must be a step for each byte, of 2 or more for an integer");
    }
    uint32_t *out = PyMem_Malloc((size / 2 + 1) * sizeof *out);
    if (!out) return PyErr_NoMemory();
    PyObject *found = PyBytes_FromStringAndSize((const char *)out, scan(data, size, steps, out) * sizeof *out);
    PyMem_Free(out);
    return found;
}

static PyMethodDef methods[] = {{"integers", integers, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_scan", .m_methods = methods};

PyMODINIT_FUNC PyInit__scan(void) { return PyModule_Create(&definition); }
