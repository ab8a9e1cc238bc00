# What the engine knows of the kernels: plain structs and one table of function pointers.
# Pointers are untyped and strides are in bytes, so that one engine serves both precisions.
from libc.stdint cimport int32_t, uint64_t


cdef extern from "cpu.h" nogil:
    enum: FLUSH_SUBNORMALS
    uint64_t float_mode()
    void set_float_mode(uint64_t mode)
    void fetch_line(const void* p)
    bint try_claim(int* flag)
    void release(int* flag)
    bint is_set(int* flag)
    void set_flag(int* flag)
    int published(int* number)
    void publish(int* number, int value)
    long take_ticket(long* counter)


cpdef enum Function:
    # Each has a branch in functions.pxi, and is declared in graph/functions.py.
    IDENTITY
    TANH
    RELU
    SIGMOID
    AFFINE
    LEAKY_RELU
    THRESHOLD_RELU
    SCALED_TANH
    HARD_SIGMOID
    ELU
    SOFTSIGN
    SOFTPLUS
    GELU
    SILU
    SELU
    SQRT
    ABS
    EXP
    EXPM1
    LOG
    LOG1P
    SIN
    COS
    ERF
    CLIP
    TRUNCATE
    FLOOR
    ROUND
    SHORTEN
    SIGN
    FINITE
    ADD
    SUB
    MUL
    DIV
    POW
    MIN
    MAX
    PRELU
    LESS
    LESS_EQUAL
    EQUAL
    NOT_EQUAL
    KEEP
    DROP
    TIMES
    ATAN2
    FMOD


cpdef enum Reduction:
    SUM
    SUM_SQUARES
    LARGEST


cdef struct Rows:
    char* data  # NULL where an optional operand is absent
    Py_ssize_t stride


cdef struct Formula:
    Function function
    double alpha, beta


cdef struct Packed:
    # A [depth, width] matrix as panels a few vectors wide, each holding its rows one after another.
    char* data
    Py_ssize_t depth, width
    # A rounded matrix is gains[:, None] * data * scales, and each packed row holds `fold` rows: 2 in int16, 4 in int8.
    const char* scales
    const char* gains
    int fold


cdef enum:
    # Flags for how to walk through the weights. Neither changes a bit of the result.
    BACKWARDS = 1  # callers alternate this, so that each pass begins with the weights still in cache
    DISTANT = 2  # they are not in the core's own caches, so fetch ahead


cdef struct Moves:
    # A fixed rearrangement of one frame, in elements.
    const int32_t* runs  # (n_runs, 3): source, target, length
    const int32_t* singles  # (n_singles, 2): source, target
    const int32_t* turns  # (n_turns, 6): matrices to transpose: source, target, the stride of each, rows, columns
    Py_ssize_t n_runs, n_singles, n_turns
    Py_ssize_t length  # of every run, or 0 if they differ
    bint adds  # to the target


cdef struct Place:
    Py_ssize_t value, offset  # an index into the values' Rows, or -1, and bytes
    bint varies


cdef struct Instruction:
    # out = formula(a, b), on one row.
    Formula formula
    Place a, b, out
    Py_ssize_t width


cdef struct Gates:
    Py_ssize_t width  # units
    Py_ssize_t offset[4]  # of each gate in a row of products, in elements
    Formula gate, candidate, output
    const char* peepholes[3]  # i, f, o; all or none
    const char* bias  # optional: the SRU's for f and r, or the GRU's for q_c
    double forget_bias, cell_clip, gate_clip  # a clip of 0 is off
    bint coupled  # LSTM: f = 1 - i
    bint projected  # LSTM: y goes through a projection before it becomes state
    bint reset_after  # GRU
    bint plain  # default activations, and no peephole, forget bias, clip or coupling


cdef struct Batch:
    # The rows of one cell at one time step.
    Py_ssize_t count
    Rows x  # in: the frame
    Rows p, q  # in: the input product with its bias, and the recurrent product
    Rows state  # in/out
    Rows y  # out
    Rows tape  # out, optional: what the backward update needs, besides the previous state
    Rows gates  # out, optional: the activated gates


cdef struct SmallSweep:
    # The rows of one small cell, for some steps.
    const char* w  # from `pack_small`
    Py_ssize_t rows, steps
    Rows p, state, y  # as in a Batch, at the first step
    Py_ssize_t next_p, next_y  # bytes to the step after


cdef struct BackwardBatch:
    Py_ssize_t count
    Rows tape, last, dy  # in; `last` is the previous state, then 1, then x
    Rows dgates  # in, optional: gradients of Batch.gates
    Rows dq  # in: GRU with the reset first, the gradient of r * y
    Rows dstate  # in/out: on return it lacks what flows through the recurrent product
    Rows dp  # out: gradients of the input product, then what the weight gradients need
    Rows dx  # out: SRU, the highway's share


ctypedef void (*Update)(const Gates* cell, const Batch* batch) noexcept nogil
ctypedef void (*BackwardUpdate)(const Gates* cell, const BackwardBatch* batch) noexcept nogil


cdef struct Kernels:
    Py_ssize_t itemsize, lanes
    Py_ssize_t panel  # its columns
    int byte_offset  # to add to each int8 weight
    void (*pack)(const Packed* w, Rows source, Py_ssize_t item_stride) noexcept nogil
    void (*product)(
        const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, int walk, char* spare
    ) noexcept nogil
    double (*multiply_adds)(Py_ssize_t rounds) noexcept nogil
    void (*apply)(
        const Formula* formula, Rows a, bint a_varies, Rows b, bint b_varies, Rows out,
        Py_ssize_t count, Py_ssize_t width
    ) noexcept nogil
    void (*apply_each)(const Instruction* instructions, Py_ssize_t count, const Rows* values) noexcept nogil
    void (*chain)(const Formula* formula, Rows x, Rows dy, Rows dx, Py_ssize_t count, Py_ssize_t width) noexcept nogil
    void (*reduce)(
        Reduction reduction, Rows a, const char* weights, double scale, Rows out,
        Py_ssize_t count, Py_ssize_t terms, Py_ssize_t width
    ) noexcept nogil
    void (*copy)(Rows source, Rows target, Py_ssize_t count, Py_ssize_t width) noexcept nogil
    void (*transpose)(Rows source, Rows target, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil
    void (*blend_rows)(const char* shares, Rows rows, Py_ssize_t count, char* out, Py_ssize_t width) noexcept nogil
    void (*rearrange)(const Moves* moves, Rows source, Rows target, Py_ssize_t count) noexcept nogil
    Py_ssize_t (*small_size)(const Gates* cell, int gates) noexcept nogil
    void (*pack_small)(const Gates* cell, int gates, const Packed* w, char* target) noexcept nogil
    void (*sweep_small)(const Gates* cell, int gates, const SmallSweep* sweep) noexcept nogil
    Update lstm, gru_reset, gru, sru, rnn
    BackwardUpdate lstm_backward, gru_backward, gru_reset_backward, sru_backward, rnn_backward


cdef inline Rows rows_at(const char* data, Py_ssize_t stride) noexcept nogil:
    cdef Rows rows
    rows.data, rows.stride = <char*>data, stride
    return rows


cdef inline Rows no_rows() noexcept nogil:
    return rows_at(NULL, 0)


cdef inline Rows from_row(Rows rows, Py_ssize_t first) noexcept nogil:
    return rows_at(rows.data + first * rows.stride, rows.stride)


cdef inline Rows from_byte(Rows rows, Py_ssize_t offset) noexcept nogil:
    return rows_at(rows.data + offset, rows.stride)
