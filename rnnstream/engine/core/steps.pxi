# The steps that carry nothing from frame to frame, and so run on a whole chunk at once.

cdef inline Rows frames_of(const Chunk* chunk, Operand operand) noexcept nogil:
    return from_byte(chunk.values[operand.value], operand.offset) if operand.value >= 0 else no_rows()


cdef inline void set_number(char* data, Py_ssize_t itemsize, double number) noexcept nogil:
    if itemsize == 4:
        (<float*>data)[0] = number
    else:
        (<double*>data)[0] = number


cdef inline double number_at(const char* data, Py_ssize_t itemsize) noexcept nogil:
    return (<const float*>data)[0] if itemsize == 4 else (<const double*>data)[0]


cdef inline void clear_rows(Rows rows, Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        memset(rows.data + row * rows.stride, 0, size)


cdef inline void add_rows(
    const Kernels* kernels, Rows a, Rows total, Py_ssize_t count, Py_ssize_t width
) noexcept nogil:
    cdef Formula add = Formula(Function.ADD, 0, 0)
    kernels.apply(&add, total, True, a, True, total, count, width)


cdef inline void await_turn(const Chunk* chunk, int turn) noexcept nogil:
    if chunk.relay and turn > 0:
        chunk.relay.wait(chunk.relay, chunk.relay.finished + turn, chunk.number, chunk.work.watch)


cdef inline void end_turn(const Chunk* chunk, int turn) noexcept nogil:
    if chunk.relay and turn > 0:
        publish(chunk.relay.finished + turn, chunk.number + 1)


cdef inline void run_steps(const Step* step, Chunk* chunk) noexcept nogil:
    while step and not interrupted(chunk.work.watch, step.cost * step.slots * chunk.steps * chunk.rows):
        await_turn(chunk, step.turn)
        step.run(step, chunk)
        end_turn(chunk, step.turn)
        step = step.next


cdef struct Rowwise:
    # Makes each row of its result from the same row of one or two operands. Each kind uses the fields that it needs.
    Step step
    void (*compute)(const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil
    Operand a, b, out
    Formula formula
    Py_ssize_t m, k, n
    const Matrix* matrices
    const char* factors
    GemmFunction gemm
    Reduction reduction
    bint turns_a, turns_b, wraps
    int failure


cdef void run_rowwise(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Rowwise* s = <const Rowwise*>step
    cdef Rows a = frames_of(chunk, s.a), b = frames_of(chunk, s.b), out = frames_of(chunk, s.out)
    cdef Py_ssize_t i, frames = chunk.steps * chunk.rows * step.slots, rows = s.out.rows
    # Rows of all frames form one matrix if each operand is evenly spaced across frames too.
    if a.stride == rows * s.a.stride and b.stride == rows * s.b.stride and out.stride == rows * s.out.stride:
        frames, rows = 1, frames * rows
    if frames < rows:
        for i in range(frames):
            s.compute(
                s, rows_at(from_row(a, i).data, s.a.stride), rows_at(from_row(b, i).data, s.b.stride),
                rows_at(from_row(out, i).data, s.out.stride), rows, chunk,
            )
    else:
        for i in range(rows):
            s.compute(
                s, from_byte(a, i * s.a.stride), from_byte(b, i * s.b.stride), from_byte(out, i * s.out.stride),
                frames, chunk,
            )


cdef Rowwise* read_rowwise(Reader* r, int use_of_a, int use_of_b, double cost) noexcept nogil:
    """a, b and the result. `cost` is for each element of the wider of the first and the last."""
    cdef Rowwise* s = <Rowwise*>new_step(r, sizeof(Rowwise), run_rowwise)
    s.a = read_operand(r, use_of_a)
    s.b = read_operand(r, use_of_b)
    s.out = read_operand(r, OUTPUT)
    require(r, s.a.rows == s.out.rows and (s.b.value < 0 or s.b.rows == s.out.rows), "a step's operands do not fit")
    s.step.cost = cost * s.out.rows * max(s.a.width, s.out.width)
    return s


cdef void compute_product(const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t group, item = s.step.itemsize
    for group in range(s.m):
        multiply(
            &s.matrices[group], from_byte(a, group * s.k * item), count, from_byte(out, group * s.n * item), &chunk.work
        )
    if s.formula.function != Function.IDENTITY:
        s.step.kernels.apply(&s.formula, out, True, no_rows(), False, out, count, s.out.width)


cdef Step* read_product(Reader* r) noexcept nogil:
    """activation(a @ w + bias), where the table holds the blocks along w's diagonal, one below the other."""
    cdef Rowwise* s = read_rowwise(r, INPUT, OPTIONAL, 0)
    s.compute, s.formula = compute_product, read_formula(r, 1)
    s.m = read_int(r, 1, min(s.a.width, <Py_ssize_t>MOST_ITEMS))
    s.k, s.n = s.a.width // s.m, s.out.width // s.m
    cdef const char* bias = read_vector(r, s.out.width, True)
    cdef Table w = read_weights(r, False)
    require(r, w.rows == s.m * s.k and w.columns == s.n and s.m * s.n == s.out.width, "a product's weights do not fit")
    cdef Matrix* matrices = <Matrix*>allocate_zeros(r, s.m * sizeof(Matrix))
    cdef Py_ssize_t group
    s.matrices, s.step.cost, w.rows = matrices, <double>s.out.rows * s.k * s.out.width, s.k
    for group in range(s.m if matrices else 0):
        hold_matrix(r, &s.step, &matrices[group], w)
        matrices[group].bias = rows_at(bias + group * s.n * r.itemsize if bias else NULL, 0)
        w.data += s.k * w.row_stride
    return &s.step


cdef void compute_pair_product(
    const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk
) noexcept nogil:
    cdef const Kernels* kernels = s.step.kernels
    cdef Py_ssize_t i, item = s.step.itemsize
    cdef Packed packed = Packed(chunk.work.staging + whole_lines(s.m * s.k * item), s.k, s.n, NULL, NULL, 1)
    cdef Gemm job
    cdef Rows left, right, result
    for i in range(count):
        left = rows_at(from_row(a, i).data, (s.m if s.turns_a else s.k) * item)
        right = rows_at(from_row(b, i).data, (s.k if s.turns_b else s.n) * item)
        result = rows_at(from_row(out, i).data, s.n * item)
        if s.n == 1 and not s.turns_a:
            kernels.reduce(Reduction.SUM, left, right.data, 1, result, s.m, s.k, 1)
        elif s.m == 1 and not s.turns_b:
            kernels.blend_rows(left.data, right, s.k, result.data, s.n)
        elif s.gemm:
            job = Gemm(item, s.m, s.n, s.k, Factor(left, s.turns_a), Factor(right, s.turns_b), result, False)
            s.gemm(&job)
        else:
            if s.turns_a:
                kernels.transpose(left, rows_at(chunk.work.staging, s.k * item), s.k, s.m)
                left = rows_at(chunk.work.staging, s.k * item)
            if s.turns_b:
                kernels.pack(&packed, rows_at(right.data, item), right.stride)
            elif s.n % kernels.lanes or s.n > kernels.panel:
                kernels.pack(&packed, right, item)
            else:
                packed.data = right.data  # one panel of whole vectors is packed as it is
            kernels.product(&packed, left, s.m, no_rows(), result, 0, NULL)


cdef Step* read_pair_product(Reader* r) noexcept nogil:
    """a @ b where neither is a weight: their depth, and whether each is transposed. A row is a whole matrix."""
    cdef Rowwise* s = read_rowwise(r, INPUT, INPUT, 0)
    s.compute, s.k = compute_pair_product, read_int(r, 1, LARGEST_SIZE)
    s.turns_a = read_flag(r)
    s.turns_b = read_flag(r)
    s.m, s.n, s.gemm = s.a.width // s.k, s.b.width // s.k, NULL if r.host.packs else r.host.gemm
    require(r, s.m * s.n == s.out.width, "a product's operands do not fit")
    if (s.m == 1 and s.turns_b) or (s.n == 1 and s.turns_a):
        # A vector is its own transpose, so b.T @ a.T is the same, and reads the matrix along its rows.
        s.a, s.b, s.m, s.n, s.turns_a, s.turns_b = s.b, s.a, s.n, s.m, False, False
    s.step.cost = <double>s.out.rows * s.out.width * (s.k + 16)
    s.step.staging_size = whole_lines(s.a.width * r.itemsize) + packed_size(r.host.kernels, s.k, s.n)
    return &s.step


cdef void compute_elementwise(
    const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk
) noexcept nogil:
    s.step.kernels.apply(&s.formula, a, s.a.varies, b, s.b.varies, out, count, s.out.width)


cdef void compute_chain(const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
    s.step.kernels.chain(&s.formula, a, b, out, count, s.out.width)


cdef Step* read_elementwise(Reader* r, bint is_chain) noexcept nogil:
    """A formula. A chain takes the gradient b back through it, at the argument a."""
    cdef Rowwise* s = read_rowwise(r, INPUT, INPUT, 16) if is_chain else read_rowwise(r, SPREAD, OPTIONAL | SPREAD, 4)
    s.compute = compute_chain if is_chain else compute_elementwise
    s.formula = read_formula(r, 1 if is_chain or s.b.value < 0 else 2)
    cdef bint b_fits = s.a.varies if s.b.value < 0 else s.b.width == s.out.width
    require(r, s.a.width == s.out.width and b_fits, "a step's operands do not fit")
    return &s.step


cdef void compute_reduce(const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
    s.step.kernels.reduce(s.reduction, a, s.factors, s.formula.alpha, out, count, s.k, s.out.width)


cdef Step* read_reduce(Reader* r) noexcept nogil:
    """Folds each row, seen as (terms, width), over its terms: the reduction, a scale, and any factors."""
    cdef Rowwise* s = read_rowwise(r, INPUT, OPTIONAL, 4)
    s.compute, s.reduction = compute_reduce, <Reduction>read_int(r, 0, <int>Reduction.LARGEST)
    s.formula.alpha = read_real(r)
    s.factors, s.k = read_vector(r, s.a.width, True), s.a.width // s.out.width
    require(r, s.k * s.out.width == s.a.width, "a reduction's terms do not fit")
    return &s.step


cdef inline Py_ssize_t entry_of(const Rowwise* s, const char* index, Chunk* chunk) noexcept nogil:
    """In bytes."""
    cdef double number = number_at(index, s.step.itemsize)
    if not (-s.k * s.wraps <= number < s.k and number == <Py_ssize_t>number):
        chunk.failed, number = s.failure, 0
    return (<Py_ssize_t>number + s.k * (number < 0)) * s.n * s.step.itemsize


cdef void compute_lookup(const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        s.step.kernels.copy(
            from_byte(from_row(b, i), entry_of(s, from_row(a, i).data, chunk)), from_row(out, i), 1, s.n
        )


cdef void compute_unlookup(const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t i
    clear_rows(out, count, s.out.width * s.step.itemsize)
    for i in range(count):
        s.step.kernels.copy(
            from_row(b, i), from_byte(from_row(out, i), entry_of(s, from_row(a, i).data, chunk)), 1, s.n
        )


cdef Step* read_lookup(Reader* r, bint is_undone) noexcept nogil:
    """a chooses an entry of the table b, or puts b in a table of zeros: whether -1 is the last, and the failure."""
    cdef Rowwise* s = read_rowwise(r, INPUT, INPUT, 4)
    s.compute, s.n = compute_unlookup if is_undone else compute_lookup, s.b.width if is_undone else s.out.width
    s.k, s.wraps = (s.out.width if is_undone else s.b.width) // s.n, read_flag(r)
    s.failure, r.plan.may_fail = read_int(r, 1, MOST_ITEMS), True
    require(r, s.k > 0, "a table is empty")
    return &s.step


cdef void compute_exact(const Rowwise* s, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t i, j, item = s.step.itemsize
    cdef double limit = 2.0 ** 24 if item == 4 else 2.0 ** 53
    for i in range(count):
        for j in range(s.out.width):
            if not -limit < number_at(from_row(a, i).data + j * item, item) < limit:
                chunk.failed = s.failure
    s.step.kernels.copy(a, out, count, s.out.width)


cdef Step* read_exact(Reader* r) noexcept nogil:
    """Passes whole numbers on, and fails on one so large that it may have been rounded."""
    cdef Rowwise* s = read_rowwise(r, INPUT, OPTIONAL, 16)
    s.compute, s.failure, r.plan.may_fail = compute_exact, read_int(r, 1, MOST_ITEMS), True
    require(r, s.a.width == s.out.width, "a step's operands do not fit")
    return &s.step


cdef struct Copy:
    Step step
    Operand source, out
    Moves moves


cdef void run_copy(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Copy* s = <const Copy*>step
    cdef Py_ssize_t frames = chunk.steps * chunk.rows * step.slots
    step.kernels.rearrange(&s.moves, frames_of(chunk, s.source), frames_of(chunk, s.out), frames)


cdef void check_move(Reader* r, const Copy* s, const int32_t* move, Py_ssize_t length) noexcept nogil:
    cdef bint is_inside = move[0] + length <= s.source.width and move[1] + length <= s.out.width
    require(r, min(move[0], move[1]) >= 0 and length >= 0 and is_inside, "a copy goes too far")


cdef void check_turn(Reader* r, const Copy* s, const int32_t* turn) noexcept nogil:
    cdef double rows = turn[4], columns = turn[5]
    cdef bint is_inside = turn[0] + (rows - 1) * turn[2] + columns <= s.source.width
    is_inside &= turn[1] + (columns - 1) * turn[3] + rows <= s.out.width and rows <= turn[3]
    require(r, min(turn[0], turn[1], turn[2]) >= 0 and min(rows, columns) > 0 and is_inside, "a copy goes too far")


cdef Step* read_copy(Reader* r) noexcept nogil:
    """Moves elements of one value into another, or adds them: the two values, whether it adds, and the Moves."""
    cdef Copy* s = <Copy*>new_step(r, sizeof(Copy), run_copy)
    s.source = read_operand(r, INPUT)
    s.out = read_operand(r, OUTPUT)
    cdef bint adds = read_flag(r)
    cdef Table runs = read_integers(r, 3)
    cdef Table singles = read_integers(r, 2)
    cdef Table turns = read_integers(r, 6)
    cdef Py_ssize_t i, length
    s.moves = Moves(
        <const int32_t*>runs.data, <const int32_t*>singles.data, <const int32_t*>turns.data, runs.rows, singles.rows,
        turns.rows, 0, adds,
    )
    s.step.cost = 64 * runs.rows + 16 * singles.rows
    for i in range(runs.rows):
        length = s.moves.runs[3 * i + 2]
        check_move(r, s, s.moves.runs + 3 * i, length)
        s.moves.length = length if i == 0 or length == s.moves.length else 0
    for i in range(singles.rows):
        check_move(r, s, s.moves.singles + 2 * i, 1)
    for i in range(turns.rows):
        check_turn(r, s, s.moves.turns + 6 * i)
        s.step.cost += 8.0 * s.moves.turns[6 * i + 4] * s.moves.turns[6 * i + 5]
    return &s.step


cdef void run_clear(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Copy* s = <const Copy*>step
    clear_rows(frames_of(chunk, s.out), chunk.steps * chunk.rows * step.slots, s.out.width * step.itemsize)


cdef Step* read_clear(Reader* r) noexcept nogil:
    cdef Copy* s = <Copy*>new_step(r, sizeof(Copy), run_clear)
    s.out = read_operand(r, OUTPUT)
    s.step.cost = 2 * s.out.width
    return &s.step
