"""The core's front for C: the functions of rnnstream.h. It is compiled into librnnstream, and is no Python module."""
from libc.stdio cimport FILE, SEEK_END, fclose, fopen, fread, fseek, ftell, rewind
from libc.stdlib cimport calloc, getenv

include "rnnstream/kernels/builds.pxi"
include "rnnstream/engine/core/core.pxi"
include "rnnstream/engine/core/file.pxi"


cdef extern from "rnnstream.h":
    enum:
        RNNSTREAM_NO_FILE
        RNNSTREAM_NO_MEMORY
        RNNSTREAM_DAMAGED
        RNNSTREAM_NEEDS_CONVERT
        RNNSTREAM_CANNOT_STREAM
        RNNSTREAM_FLOAT64
        RNNSTREAM_NEEDS_GIVEN
        RNNSTREAM_GIVEN

    ctypedef struct rnnstream_model
    ctypedef struct rnnstream_stream
    ctypedef struct rnnstream_info:
        size_t input_size, output_size, given_size, state_size, hop, latency, delay, sample_rate


cdef enum:
    LARGEST_FILE = 2147483647
    LARGEST_STREAM = 1 << 30  # bytes for one row


cdef struct Name:
    char* text
    Py_ssize_t size
    Py_ssize_t state  # where a given input lies, in bytes


cdef struct Model:
    Passes plan
    Kernels kernels
    rnnstream_info info
    const char* initial
    Name* names[3]
    Py_ssize_t n_names[3]
    void* blocks  # each starts with the address of the one before
    # While it is loaded.
    Table* tables
    Py_ssize_t n_tables, allowance
    bint is_out_of_memory


cdef struct Stream:
    Flow flow
    const Model* model
    int busy
    Py_ssize_t lacking  # rows that have not been given their inputs
    char* has_given


cdef inline char* on_line(char* memory) noexcept nogil:
    return memory + (-<size_t>memory & 63)


cdef char* allocate_for(void* owner, Py_ssize_t size) noexcept nogil:
    cdef Model* model = <Model*>owner
    model.allowance -= size
    cdef void** block = <void**>malloc(size + 128) if model.allowance >= 0 else NULL
    if not block:
        model.is_out_of_memory = model.allowance >= 0
        return NULL
    block[0], model.blocks = model.blocks, block
    return on_line(<char*>(block + 1))


cdef bint fetch_for(void* owner, Py_ssize_t number, bint lasting, Table* table) noexcept nogil:
    cdef Model* model = <Model*>owner
    if number >= model.n_tables:
        return False
    table[0] = model.tables[number]
    if lasting:
        table.data = allocate_for(owner, extent_of(table))
        return table.data and memcpy(table.data, model.tables[number].data, extent_of(table))
    return True


cdef void read_names(Reader* r, Model* model, int side) noexcept nogil:
    """For each port its name as bytes and, if it is given, its size and place in the state."""
    cdef Py_ssize_t index, at, length, first = model.plan.n_inputs * side, count
    if side == RNNSTREAM_GIVEN:
        count = read_count(r)
    else:
        count = model.plan.n_ports - first if side else model.plan.n_inputs
    cdef Name* name = <Name*>allocate_zeros(r, count * sizeof(Name))
    model.names[side], model.n_names[side] = name, count if name else 0
    for index in range(model.n_names[side]):
        length = read_count(r)
        name[index].text = <char*>allocate_zeros(r, length + 1)
        for at in range(length if name[index].text else 0):
            name[index].text[at] = <char>read_int(r, 0, 255)
        if side == RNNSTREAM_GIVEN:
            name[index].size = read_int(r, 1, LARGEST_SIZE)
            name[index].state = read_state(r, name[index].size)
        else:
            name[index].size = r.plan.sequences[first + index].size
        (&model.info.input_size)[side] += name[index].size


cdef int read_model(Model* model, const File* file) noexcept nogil:
    """The version, a status, the form, four facts, the arrays, the plan, the initial state, and the ports' names."""
    cdef Reader reader
    cdef Reader* r = &reader
    cdef Passes* plan = &model.plan
    cdef Flow flow
    cdef Py_ssize_t index
    fill_float32(chosen_build(getenv("RNNSTREAM_KERNELS")), &model.kernels)
    # Packing pads a narrow matrix to whole vectors. Far more than that is no model's need.
    model.allowance = 64 * file.size + (1 << 26)
    begin_reading(
        r, file.words + 1, file.n_words - 1, Host(model, allocate_for, fetch_for, &model.kernels, 0, NULL, True), plan
    )
    if read_real(r) != <int>Format.PLAN_VERSION:
        return RNNSTREAM_NEEDS_CONVERT
    cdef double status = read_real(r)
    if status:
        return RNNSTREAM_FLOAT64 if status == RNNSTREAM_FLOAT64 else RNNSTREAM_CANNOT_STREAM
    r.host.form = read_int(r, 0, <int>Form.INT8)
    require(r, r.host.form != Form.PLAIN, "it needs BLAS")
    for index in range(4):
        (&model.info.hop)[index] = read_int(r, -1, LARGEST_FILE)
    index = read_count(r)
    model.tables = <Table*>allocate(r, index * sizeof(Table))
    model.n_tables = index if model.tables else 0
    for index in range(model.n_tables):
        read_place(r, file, &model.tables[index])
    read_plan(r)
    model.initial, model.info.state_size = read_vector(r, plan.state_size, not plan.state_size), plan.state_size
    for index in range(3):
        read_names(r, model, index)
    if r.problem:
        return RNNSTREAM_NO_MEMORY if model.is_out_of_memory else RNNSTREAM_DAMAGED
    if plan.n_passes != 1 or plan.passes.reverse or plan.passes.collapsed or plan.n_sequences != plan.n_ports:
        return RNNSTREAM_DAMAGED
    if max(model.info.output_size, model.info.given_size) > LARGEST_SIZE:
        return RNNSTREAM_DAMAGED
    return RNNSTREAM_OK if lay_out_flow(&flow, plan, 1, NULL) <= LARGEST_STREAM else RNNSTREAM_NO_MEMORY


cdef int load_and_free(char* data, Py_ssize_t size, rnnstream_model** result) noexcept nogil:
    cdef File file
    cdef Model* model = <Model*>calloc(1, sizeof(Model))
    cdef int status = find_plan(data, size, &file) if data and model else RNNSTREAM_NO_MEMORY
    status = status or read_model(model, &file)
    free(data)
    if status:
        rnnstream_free(<rnnstream_model*>model)
    else:
        result[0] = <rnnstream_model*>model
    return status


cdef public int rnnstream_load_memory(const void* data, size_t size, rnnstream_model** model) noexcept nogil:
    if not (data and model) or size > LARGEST_FILE:
        return RNNSTREAM_BAD_ARGUMENT
    # A copy is aligned, and cannot change between its check and its use.
    cdef void* copy = malloc(size + 1)
    return load_and_free(<char*>memcpy(copy, data, size) if copy else NULL, size, model)


cdef public int rnnstream_load(const char* path, rnnstream_model** model) noexcept nogil:
    if not (path and model):
        return RNNSTREAM_BAD_ARGUMENT
    cdef FILE* file = fopen(path, "rb")
    if not file:
        return RNNSTREAM_NO_FILE
    cdef long size = -1 if fseek(file, 0, SEEK_END) else ftell(file)
    cdef bint is_read = 0 <= size <= LARGEST_FILE
    cdef char* data = <char*>malloc(<size_t>size + 1) if is_read else NULL
    rewind(file)
    is_read &= not data or <long>fread(data, 1, size, file) == size
    fclose(file)
    if is_read:
        return load_and_free(data, size, model)
    free(data)
    return RNNSTREAM_NO_FILE


cdef public void rnnstream_free(rnnstream_model* handle) noexcept nogil:
    cdef Model* model = <Model*>handle
    cdef void* block
    while model and model.blocks:
        block, model.blocks = model.blocks, (<void**>model.blocks)[0]
        free(block)
    free(model)


cdef public int rnnstream_describe(const rnnstream_model* model, rnnstream_info* info) noexcept nogil:
    if not (model and info):
        return RNNSTREAM_BAD_ARGUMENT
    info[0] = (<const Model*>model).info
    return RNNSTREAM_OK


cdef public const char* rnnstream_port(
    const rnnstream_model* handle, int side, size_t index, size_t* size
) noexcept nogil:
    cdef const Model* model = <const Model*>handle
    if not (model and 0 <= side <= RNNSTREAM_GIVEN and index < <size_t>model.n_names[side]):
        return NULL
    if size:
        size[0] = model.names[side][index].size
    return model.names[side][index].text


cdef public int rnnstream_open(const rnnstream_model* model, rnnstream_stream** stream) noexcept nogil:
    return rnnstream_open_batch(model, 1, stream)


cdef public int rnnstream_open_batch(
    const rnnstream_model* handle, size_t rows, rnnstream_stream** result
) noexcept nogil:
    cdef const Model* model = <const Model*>handle
    if not (model and result and 0 < rows <= MOST_ITEMS):
        return RNNSTREAM_BAD_ARGUMENT
    cdef Flow flow
    cdef Py_ssize_t row, line = 4 * model.plan.state_size, lines = whole_lines(rows * (line + 1))
    cdef Py_ssize_t size = sizeof(Stream) + 64 + lines + lay_out_flow(&flow, &model.plan, rows, NULL)
    cdef Stream* stream = <Stream*>malloc(size)
    if not stream:
        return RNNSTREAM_NO_MEMORY
    # Touching it now keeps page faults out of the first call. A compiler would turn zeros into calloc.
    memset(stream, 255, size)
    cdef char* state = on_line(<char*>(stream + 1))
    stream.model, stream.busy, stream.lacking = model, 0, rows * (model.info.given_size > 0)
    stream.has_given = <char*>memset(state + rows * line, not stream.lacking, rows)
    lay_out_flow(&stream.flow, &model.plan, rows, state + lines)
    stream.flow.state, stream.flow.initial, stream.flow.busy = rows_at(state, line), model.initial, &stream.busy
    for row in range(stream.flow.rows if line else 0):
        memcpy(state + row * line, model.initial, line)
    result[0] = <rnnstream_stream*>stream
    return RNNSTREAM_OK


cdef public void rnnstream_close(rnnstream_stream* stream) noexcept nogil:
    free(stream)


cdef public int rnnstream_process(rnnstream_stream* stream, const float* x, float* y, size_t steps) noexcept nogil:
    return RNNSTREAM_NEEDS_GIVEN if stream and (<Stream*>stream).lacking else advance_flow(<Flow*>stream, x, y, steps)


cdef public int rnnstream_reset(rnnstream_stream* stream) noexcept nogil:
    return restart_flow(<Flow*>stream)


cdef int claim(Stream* stream, bint fits) noexcept nogil:
    return RNNSTREAM_BAD_ARGUMENT if not fits else RNNSTREAM_OK if try_claim(&stream.busy) else RNNSTREAM_BUSY


cdef inline char* given_row(Stream* stream, Py_ssize_t row) noexcept nogil:
    stream.lacking -= not stream.has_given[row]
    stream.has_given[row] = True
    return from_row(stream.flow.state, row).data


cdef public int rnnstream_give(rnnstream_stream* handle, const float* values, size_t count) noexcept nogil:
    cdef Stream* stream = <Stream*>handle
    cdef int status = claim(
        stream, stream and values and count == <size_t>stream.flow.rows * stream.model.info.given_size
    )
    cdef Py_ssize_t row, index
    cdef const Name* name
    if not status:
        for row in range(stream.flow.rows):
            for index in range(stream.model.n_names[2]):
                name = &stream.model.names[2][index]
                memcpy(given_row(stream, row) + name.state, values, 4 * name.size)
                values += name.size
        release(&stream.busy)
    return status


cdef int exchange_row(Stream* stream, size_t row, float* state, size_t count, bint inward) noexcept nogil:
    cdef int status = claim(
        stream, stream and state and row < <size_t>stream.flow.rows and count == stream.model.info.state_size
    )
    if not status:
        if inward:
            memcpy(given_row(stream, row), state, 4 * count)
        else:
            memcpy(state, from_row(stream.flow.state, row).data, 4 * count)
        release(&stream.busy)
    return status


cdef public int rnnstream_get_state(rnnstream_stream* stream, size_t row, float* state, size_t count) noexcept nogil:
    return exchange_row(<Stream*>stream, row, state, count, False)


cdef public int rnnstream_set_state(
    rnnstream_stream* stream, size_t row, const float* state, size_t count
) noexcept nogil:
    return exchange_row(<Stream*>stream, row, <float*>state, count, True)


cdef public const char* rnnstream_message(int status) noexcept nogil:
    cdef const char* messages[11]
    messages[:] = [
        b"Done.",
        b"Another thread is using the stream.",
        b"A token or an integer is out of range.",
        b"A pointer is null, a size is wrong, or buffers overlap.",
        b"The file cannot be read.",
        b"There is not enough memory.",
        b"The file is damaged.",
        b"The file is from another release, or in another format. Run: rnnstream convert FILE new.safetensors",
        b"The model cannot stream. To see why, run: rnnstream inspect FILE",
        b"The model is in float64. Run: rnnstream convert FILE new.safetensors --precision float32",
        b"The model has inputs that hold for a whole sequence. Set them with rnnstream_give.",
    ]
    return messages[status] if 0 <= status < 11 else <const char*>b"No such status."
