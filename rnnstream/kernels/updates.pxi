# One forward update per cell: from the two products to the next state.
#
# Each `*_units` function does `n` units of one row, from unit `j` on. `plain` is a constant where
# it is inlined, so the usual cell pays nothing for the options of the others.

ctypedef void (*Units)(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil


cdef inline void for_all_units(Units units, const Gates* cell, const void* batch, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t row, j, width = cell.width, whole = width - width % LANES
    if cell.plain:
        for row in range(count):
            for j from 0 <= j < whole by LANES:
                units(cell, batch, row, j, LANES, True)
        # A masked store delays loads from the whole vector that it spans, so the tails go apart.
        if whole < width:
            for row in range(count):
                units(cell, batch, row, whole, <size_t>width % LANES, True)
    else:
        for row in range(count):
            for j from 0 <= j < width by LANES:
                units(cell, batch, row, j, width - j, False)


cdef inline vec limited(vec x, double limit, bint plain) noexcept nogil:
    return x if plain or limit == 0 else clamp(x, -limit, limit)


cdef inline vec gate_of(const Gates* cell, vec x, bint plain) noexcept nogil:
    return gate_sigmoid(x) if plain else activate(&cell.gate, limited(x, cell.gate_clip, plain))


cdef inline vec candidate_of(const Gates* cell, vec x, bint plain) noexcept nogil:
    return gate_tanh(x) if plain else activate(&cell.candidate, limited(x, cell.gate_clip, plain))


cdef inline vec output_of(const Gates* cell, vec c, bint plain) noexcept nogil:
    return gate_tanh(c) if plain else activate(&cell.output, c)


cdef inline vec both_products(const Batch* b, Py_ssize_t row, Py_ssize_t column, Py_ssize_t n) noexcept nogil:
    return get(row_of(b.p, row) + column, n) + get(row_of(b.q, row) + column, n)


cdef inline vec peephole(const Gates* cell, int gate, Py_ssize_t j, Py_ssize_t n) noexcept nogil:
    return get(<const real*>cell.peepholes[gate] + j, n)


cdef inline vec biased(const Gates* cell, vec v, Py_ssize_t j, Py_ssize_t n) noexcept nogil:
    return v + get(<const real*>cell.bias + j, n) if cell.bias else v


cdef inline vec blend(vec weight, vec a, vec b) noexcept nogil:
    """weight * a + (1 - weight) * b, which is exactly `a` at weight 1."""
    return muladd(splat(1) - weight, b, weight * a)


cdef struct LstmValues:
    vec a_i, a_f, a_g, a_o  # the activations' arguments
    vec i, f, g, o, c, h


cdef inline void lstm_memory(
    LstmValues* v, const Gates* cell, vec c_last, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """From the summed products in `v.a_i`, `v.a_f` and `v.a_g`: c = f c_last + i g."""
    if not plain:
        v.a_f = v.a_f + splat(cell.forget_bias)
        if cell.peepholes[0]:
            v.a_i = muladd(peephole(cell, 0, j, n), c_last, v.a_i)
            v.a_f = muladd(peephole(cell, 1, j, n), c_last, v.a_f)
    v.i = gate_of(cell, v.a_i, plain)
    v.g = candidate_of(cell, v.a_g, plain)
    v.f = splat(1) - v.i if not plain and cell.coupled else gate_of(cell, v.a_f, plain)
    v.c = limited(muladd(v.i, v.g, v.f * c_last), cell.cell_clip, plain)


cdef inline void lstm_output(LstmValues* v, const Gates* cell, Py_ssize_t j, Py_ssize_t n, bint plain) noexcept nogil:
    """From `v.c` and the summed products in `v.a_o`: the two factors of y = o h."""
    if not plain and cell.peepholes[0]:
        v.a_o = muladd(peephole(cell, 2, j, n), v.c, v.a_o)
    v.o = gate_of(cell, v.a_o, plain)
    v.h = output_of(cell, v.c, plain)


cdef inline vec lstm_begin(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: c, y. Tape: the summed products for i, f, g, o. Gates: i, c, f, o, g, h."""
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef real* state = row_of(b.state, row) + j
    cdef real* kept
    cdef LstmValues v
    v.a_i = both_products(b, row, cell.offset[0] + j, n)
    v.a_f = both_products(b, row, cell.offset[1] + j, n)
    v.a_g = both_products(b, row, cell.offset[2] + j, n)
    if b.tape.data:
        kept = row_of(b.tape, row) + j
        put(kept, v.a_i, n)
        put(kept + width, v.a_f, n)
        put(kept + 2 * width, v.a_g, n)
    lstm_memory(&v, cell, get(state, n), j, n, plain)
    put(state, v.c, n)
    if b.gates.data:
        kept = row_of(b.gates, row) + j
        put(kept, v.i, n)
        put(kept + width, v.c, n)
        put(kept + 2 * width, v.f, n)
        put(kept + 4 * width, v.g, n)
    return v.c


cdef inline void lstm_finish(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain, vec c
) noexcept nogil:
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef real* state = row_of(b.state, row) + j
    cdef LstmValues v
    v.c, v.a_o = c, both_products(b, row, cell.offset[3] + j, n)
    if b.tape.data:
        put(row_of(b.tape, row) + 3 * width + j, v.a_o, n)
    lstm_output(&v, cell, j, n, plain)
    if not cell.projected:
        put(state + width, v.o * v.h, n)
    put(row_of(b.y, row) + j, v.o * v.h, n)
    if b.gates.data:
        put(row_of(b.gates, row) + 3 * width + j, v.o, n)
        put(row_of(b.gates, row) + 5 * width + j, v.h, n)


cdef inline void lstm_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    lstm_finish(cell, batch, row, j, n, plain, lstm_begin(cell, batch, row, j, n, plain))


cdef inline void lstm_first_half(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    lstm_begin(cell, batch, row, j, n, plain)


cdef inline void lstm_second_half(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    lstm_finish(cell, batch, row, j, n, plain, get(row_of((<const Batch*>batch).state, row) + j, n))


cdef struct GruValues:
    vec a_r, a_u, p_c, q_c, a_c
    vec r, u, c


cdef inline void gru_values(GruValues* v, const Gates* cell, bint plain) noexcept nogil:
    """c = tanh(p_c + r q_c), or tanh(p_c + q_c) where the reset came before the product."""
    v.r = gate_of(cell, v.a_r, plain)
    v.u = gate_of(cell, v.a_u, plain)
    v.a_c = muladd(v.r, v.q_c, v.p_c) if cell.reset_after else v.p_c + v.q_c
    v.c = candidate_of(cell, v.a_c, plain)


cdef inline void gru_reset_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """Write r * y to `y`, for the candidate's product."""
    cdef const Batch* b = <const Batch*>batch
    cdef vec r = gate_of(cell, both_products(b, row, cell.offset[0] + j, n), plain)
    put(row_of(b.y, row) + j, r * get(row_of(b.state, row) + j, n), n)


cdef inline void gru_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: y. Tape: a_r, a_u, p_c, q_c. Gates: r, u, c."""
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef real* state = row_of(b.state, row) + j
    cdef real* kept
    cdef GruValues v
    v.a_r = both_products(b, row, cell.offset[0] + j, n)
    v.a_u = both_products(b, row, cell.offset[1] + j, n)
    v.p_c = get(row_of(b.p, row) + cell.offset[2] + j, n)
    v.q_c = biased(cell, get(row_of(b.q, row) + cell.offset[2] + j, n), j, n)
    gru_values(&v, cell, plain)
    cdef vec y = blend(v.u, get(state, n), v.c)
    put(state, y, n)
    put(row_of(b.y, row) + j, y, n)
    if b.tape.data:
        kept = row_of(b.tape, row) + j
        put(kept, v.a_r, n)
        put(kept + width, v.a_u, n)
        put(kept + 2 * width, v.p_c, n)
        put(kept + 3 * width, v.q_c, n)
    if b.gates.data:
        kept = row_of(b.gates, row) + j
        put(kept, v.r, n)
        put(kept + width, v.u, n)
        put(kept + 2 * width, v.c, n)


cdef inline void sru_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: c. Tape: z, a_f, a_r, c, x. Gates: c."""
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef const real* p = row_of(b.p, row) + j
    cdef real* state = row_of(b.state, row) + j
    cdef real* kept
    cdef vec x = get(row_of(b.x, row) + j, n), z = get(p + cell.offset[0], n)
    cdef vec a_f = biased(cell, get(p + cell.offset[1], n), j, n)
    cdef vec a_r = biased(cell, get(p + cell.offset[2], n), width + j, n)
    cdef vec c = blend(gate_sigmoid(a_f), get(state, n), z)
    put(state, c, n)
    put(row_of(b.y, row) + j, blend(gate_sigmoid(a_r), gate_tanh(c), x), n)
    if b.tape.data:
        kept = row_of(b.tape, row) + j
        put(kept, z, n)
        put(kept + width, a_f, n)
        put(kept + 2 * width, a_r, n)
        put(kept + 3 * width, c, n)
        put(kept + 4 * width, x, n)
    if b.gates.data:
        put(row_of(b.gates, row) + j, c, n)


cdef inline void rnn_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: y. Tape: the summed products."""
    cdef const Batch* b = <const Batch*>batch
    cdef vec a = both_products(b, row, j, n), y = candidate_of(cell, a, plain)
    put(row_of(b.state, row) + j, y, n)
    put(row_of(b.y, row) + j, y, n)
    if b.tape.data:
        put(row_of(b.tape, row) + j, a, n)


cdef void lstm(const Gates* cell, const Batch* batch) noexcept nogil:
    if batch.count * cell.width <= LANES:
        for_all_units(lstm_units, cell, batch, batch.count)
        return
    # Two sweeps halve the dependency chain, so that the processor can overlap more units.
    for_all_units(lstm_first_half, cell, batch, batch.count)
    for_all_units(lstm_second_half, cell, batch, batch.count)


cdef void gru_reset(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(gru_reset_units, cell, batch, batch.count)


cdef void gru(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(gru_units, cell, batch, batch.count)


cdef void sru(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(sru_units, cell, batch, batch.count)


cdef void rnn(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(rnn_units, cell, batch, batch.count)
