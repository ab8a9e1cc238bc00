# Finds the plan in a saved model, which is a safetensors file. models/portable.py writes it.
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, strlen


cdef struct File:
    const char* data  # after the header, aligned
    Py_ssize_t size
    const double* words  # the tensor "#plan"
    Py_ssize_t n_words


cdef const char* after(const char* text, const char* end, const char* wanted) noexcept nogil:
    cdef Py_ssize_t length = strlen(wanted)
    while text and end - text >= length:
        if memcmp(text, wanted, length) == 0:
            return text + length
        text += 1
    return NULL


cdef Py_ssize_t number_from(const char* text, const char* end) noexcept nogil:
    cdef Py_ssize_t number = 0
    while text and text < end and c"0" <= text[0] <= c"9" and number < (<Py_ssize_t>1 << 40):
        number, text = 10 * number + text[0] - c"0", text + 1
    return number


cdef uint32_t checksum(uint32_t total, const char* data, Py_ssize_t size, const uint32_t* tables) noexcept nogil:
    """zlib's CRC-32, eight bytes at a time."""
    cdef Py_ssize_t at, whole = size - size % 8
    cdef uint64_t word
    cdef int k
    total = ~total
    for at from 0 <= at < whole by 8:
        memcpy(&word, data + at, 8)
        word, total = word ^ total, 0
        for k in range(8):
            total ^= tables[256 * (7 - k) + (word >> 8 * k & 255)]
    for at in range(whole, size):
        total = tables[(total ^ data[at]) & 255] ^ total >> 8
    return ~total


cdef bint is_whole(const File* file) noexcept nogil:
    """The plan's first number is the checksum of all the other data."""
    cdef uint32_t tables[8 * 256]
    cdef uint32_t total, polynomial = 0xEDB88320u
    cdef Py_ssize_t index, start = <const char*>file.words - file.data
    for index in range(8 * 256):
        total = index if index < 256 else tables[index - 256]
        for _ in range(8):
            total = total >> 1 ^ polynomial * (total & 1)
        tables[index] = total
    total = checksum(0, file.data, start, tables)
    return checksum(total, file.data + start + 8, file.size - start - 8, tables) == file.words[0]


cdef int find_plan(const char* data, Py_ssize_t size, File* file) noexcept nogil:
    cdef uint64_t length = 0
    if size < 10 or data[8] != c"{":
        return RNNSTREAM_NEEDS_CONVERT if size >= 10 else RNNSTREAM_DAMAGED
    memcpy(&length, data, 8)
    if length > <uint64_t>(size - 8) or length % 8:
        return RNNSTREAM_DAMAGED
    file.data, file.size = data + 8 + length, size - 8 - length
    # Inside a JSON string these quotes would be escaped.
    cdef const char* text = after(data + 8, file.data, b'"#plan":{')
    if not text:
        return RNNSTREAM_NEEDS_CONVERT
    text = after(text, file.data, b'"data_offsets":[')
    cdef Py_ssize_t start = number_from(text, file.data), end = number_from(after(text, file.data, b","), file.data)
    if start % 8 or not start + 8 <= end <= file.size:
        return RNNSTREAM_DAMAGED
    file.words, file.n_words = <const double*>(file.data + start), (end - start) // 8
    return RNNSTREAM_OK if is_whole(file) else RNNSTREAM_DAMAGED


cdef void read_place(Reader* r, const File* file, Table* table) noexcept nogil:
    """Whether it holds integers, and in elements: its start, its rows and columns, and their strides."""
    table.element = INT32 if read_flag(r) else FLOAT32
    cdef Py_ssize_t count = file.size // 4, start = read_int(r, 0, count - 1)
    table.rows = read_int(r, 1, min(count, <Py_ssize_t>LARGEST_SIZE))
    table.columns = read_int(r, 1, min(count, <Py_ssize_t>LARGEST_SIZE) // table.rows)
    table.row_stride = 4 * read_int(r, 0, LARGEST_SIZE)
    table.column_stride = 4 * read_int(r, 0, LARGEST_SIZE)
    table.data = <char*>file.data + 4 * start
    require(r, 4 * start + extent_of(table) <= file.size, "an array goes past the end")


cdef inline Py_ssize_t extent_of(const Table* table) noexcept nogil:
    return (table.rows - 1) * table.row_stride + (table.columns - 1) * table.column_stride + 4
