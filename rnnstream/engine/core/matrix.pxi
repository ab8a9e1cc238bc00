# A weight matrix behind one product, with two implementations: packed tiles and BLAS.

cdef enum:
    ROUNDED_ROWS = 96  # the kernels' BLOCK
    # From this many rows on, packing a slice of a plain matrix and using it at once beats BLAS.
    FEWEST_ROWS_TO_PACK = 3
    SLICE = 64
    DEEPEST_INT8 = 65536  # rows whose sums cannot pass 2^31


cdef struct Matrix:
    const Kernels* kernels
    Py_ssize_t depth, width  # 0 if it is absent
    Packed packed
    Factor plain
    GemmFunction gemm  # NULL if packed
    bint by_slices
    Rows bias


cdef inline Py_ssize_t packed_size(const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width) noexcept nogil:
    return depth * ((width + kernels.lanes - 1) // kernels.lanes * kernels.lanes) * kernels.itemsize


cdef inline Table read_weights(Reader* r, bint optional) noexcept nogil:
    return read_table(r, <Element>r.itemsize, r.host.form == Form.PLAIN or not r.host.packs, optional)


cdef void read_matrix(Reader* r, Step* step, Matrix* matrix, bint optional) noexcept nogil:
    """Its weights and its bias."""
    hold_matrix(r, step, matrix, read_weights(r, optional))
    matrix.bias = rows_at(read_vector(r, matrix.width, True), 0)


cdef void hold_matrix(Reader* r, Step* step, Matrix* matrix, Table w) noexcept nogil:
    """Put `w` into the host's form, and add what it needs to the step's sizes."""
    matrix.kernels, matrix.depth, matrix.width = r.host.kernels, w.rows, w.columns
    if r.problem or not w.data:
        return
    if r.host.form == Form.PLAIN or not r.host.packs:
        hold_plain(r, matrix, w)
        if matrix.by_slices:
            step.staging_size = max(step.staging_size, packed_size(matrix.kernels, w.rows, SLICE))
        return
    # Rounding each row of the input must pay.
    if r.host.form >= Form.INT16 and w.rows >= 32 and w.columns >= 96 and w.rows * w.columns >= 8192:
        matrix.packed.fold = 4 if r.host.form == Form.INT8 and w.rows <= DEEPEST_INT8 else 2
        pack_rounded(r, matrix, w)
        step.staging_size = max(step.staging_size, ROUNDED_ROWS * 2 * (w.rows + matrix.kernels.lanes))
        step.weights_size += packed_size(matrix.kernels, w.rows // matrix.packed.fold, w.columns)
    else:
        pack_table(r, matrix, w)
        step.weights_size += packed_size(matrix.kernels, w.rows, w.columns)


cdef void hold_plain(Reader* r, Matrix* matrix, Table w) noexcept nogil:
    cdef Py_ssize_t row, item = r.itemsize
    matrix.gemm, matrix.by_slices = r.host.gemm, r.host.packs
    matrix.plain.transposed = w.row_stride == item and w.column_stride >= w.rows * item
    matrix.plain.lines = rows_at(w.data, w.column_stride if matrix.plain.transposed else w.row_stride)
    if matrix.plain.transposed or (w.column_stride == item and w.row_stride >= w.columns * item):
        return
    matrix.plain.lines = rows_at(<char*>allocate(r, w.rows * w.columns * item), w.columns * item)
    for row in range(0 if r.problem else w.rows):
        convert_frame(
            w.data + row * w.row_stride, w.column_stride, w.element, from_row(matrix.plain.lines, row).data, item,
            w.columns, item,
        )


cdef void pack_table(Reader* r, Matrix* matrix, Table w) noexcept nogil:
    matrix.packed.data = <char*>allocate(r, packed_size(matrix.kernels, w.rows, w.columns))
    matrix.packed.depth, matrix.packed.width = w.rows, w.columns
    if not r.problem:
        matrix.kernels.pack(&matrix.packed, rows_at(w.data, w.row_stride), w.column_stride)
    matrix.packed.depth = matrix.depth


cdef inline double weight_at(const Table* w, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return (<const float*>(w.data + row * w.row_stride + column * w.column_stride))[0]


cdef void pack_rounded(Reader* r, Matrix* matrix, Table w) noexcept nogil:
    """As gains[:, None] * integers * scales, with the integers of two or four rows in each 32-bit lane.

    A row's gain moves its size over to the input, where it cancels the feature's units: inputs are then
    rounded by how much they matter. In int16 no column's norm passes 2^16.
    """
    cdef Py_ssize_t row, column, at, fold = matrix.packed.fold, lines = (w.rows + fold - 1) // fold
    cdef double most = 127 if fold == 4 else 32767
    # Zeros follow, so that the kernel can load whole vectors.
    cdef float* gains = <float*>allocate_zeros(r, 4 * w.rows + 64)
    cdef float* scales = <float*>allocate(r, 4 * w.columns)
    cdef char* rounded = <char*>malloc(4 * lines * w.columns)
    cdef double v, squares, largest
    if require(r, rounded != NULL, "there is not enough memory"):
        memset(rounded, matrix.kernels.byte_offset * (fold == 4), 4 * lines * w.columns)
        for row in range(w.rows):
            squares = 0
            for column in range(w.columns):
                v = weight_at(&w, row, column)
                squares += v * v if isfinite(v) else 1
            gains[row] = sqrt(squares / w.columns)
        for column in range(w.columns):
            squares, largest = 0, 0
            for row in range(w.rows):
                v = weight_at(&w, row, column) / max(<double>gains[row], 1e-37)
                squares, largest = squares + v * v, max(largest, fabs(v))
            v = max(largest / most, sqrt(squares) / (65500 - 0.5 * sqrt(2 * lines)) * (fold == 2), 1e-37)
            scales[column] = v if isfinite(squares) else squares - squares
            for row in range(w.rows if isfinite(squares) else 0):
                v = weight_at(&w, row, column) / max(<double>gains[row], 1e-37) / scales[column]
                v, at = rint(max(min(v, most), -most)), (row // fold * w.columns + column) * fold + row % fold
                if fold == 4:
                    rounded[at] = <char>(<int>v + matrix.kernels.byte_offset)
                else:
                    (<int16_t*>rounded)[at] = <int16_t>v
        matrix.packed.scales, matrix.packed.gains = <char*>scales, <char*>gains
        pack_table(r, matrix, Table(rounded, lines, w.columns, 4 * w.columns, 4, FLOAT32))
    free(rounded)


cdef inline void multiply(const Matrix* m, Rows a, Py_ssize_t count, Rows out, const Workspace* work) noexcept nogil:
    """out = a @ w + bias."""
    add_product(m, a, count, m.bias, out, work)


cdef inline void add_product(
    const Matrix* m, Rows a, Py_ssize_t count, Rows start, Rows out, const Workspace* work
) noexcept nogil:
    """out = a @ w + start, where `start` may be absent, or `out` itself."""
    if m.gemm:
        add_plain_product(m, a, count, start, out, work.staging)
    else:
        m.kernels.product(&m.packed, a, count, start, out, work.walk, work.staging)


cdef void add_plain_product(
    const Matrix* m, Rows a, Py_ssize_t count, Rows start, Rows out, char* memory
) noexcept nogil:
    cdef Py_ssize_t first, item = m.kernels.itemsize, line = m.plain.lines.stride
    cdef Py_ssize_t column_stride = line if m.plain.transposed else item
    cdef Rows source = rows_at(m.plain.lines.data, item if m.plain.transposed else line)
    cdef Packed part
    cdef Gemm job
    if m.by_slices and count >= FEWEST_ROWS_TO_PACK:
        for first from 0 <= first < m.width by SLICE:
            part = Packed(memory, m.depth, min(<Py_ssize_t>SLICE, m.width - first), NULL, NULL, 1)
            m.kernels.pack(&part, from_byte(source, first * column_stride), column_stride)
            m.kernels.product(
                &part, a, count, from_byte(start, first * item) if start.data else start, from_byte(out, first * item),
                0, NULL,
            )
        return
    if start.data and start.data != out.data:
        m.kernels.copy(start, out, count, m.width)
    job = Gemm(item, count, m.width, m.depth, Factor(a, False), m.plain, out, start.data != NULL)
    m.gemm(&job)
