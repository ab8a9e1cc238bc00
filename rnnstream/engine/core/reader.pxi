# Reads a plan's numbers, and trusts none of them.
#
# After the first problem every number reads as the least that it may be, and every list as empty. So the functions
# that read need no early exits, and nothing that they build is ever run.

cdef enum:
    LARGEST_SIZE = 1 << 28  # elements of one value, table or state
    MOST_ITEMS = 1 << 24  # of any list
    ARENA = 4096  # bytes that small allocations share


cdef struct Reader:
    const double* words
    Py_ssize_t left
    Host host
    const char* problem
    char* arena
    Py_ssize_t room, itemsize
    Passes* plan
    Pass* current
    Py_ssize_t slots  # of the values of the step in hand
    bint in_loop
    # Stand-ins, after a problem.
    Value no_value
    double no_step[256]


cdef struct Operand:
    # A matrix inside each slot of a value.
    Py_ssize_t value  # -1 if absent
    Py_ssize_t offset, stride  # bytes
    Py_ssize_t rows, width
    bint varies  # False where one element stands for its whole row


cdef enum Use:
    INPUT = 0
    OUTPUT = 1
    OPTIONAL = 2
    SPREAD = 4  # it need not vary


cdef inline bint require(Reader* r, bint condition, const char* problem) noexcept nogil:
    if not (condition or r.problem):
        r.problem = problem
    return not r.problem


cdef inline Py_ssize_t whole_lines(Py_ssize_t size) noexcept nogil:
    return (size + 63) & ~63


cdef Py_ssize_t bounded(Reader* r, double size) noexcept nogil:
    """Sizes are multiplied as doubles, which cannot wrap round."""
    return whole_lines(<Py_ssize_t>size) if require(r, size < 2.0 ** 40, "it needs too much memory") else 0


cdef double read_real(Reader* r) noexcept nogil:
    if not require(r, r.left > 0, "it ends too soon"):
        return 0
    r.words, r.left = r.words + 1, r.left - 1
    return (r.words - 1)[0]


cdef Py_ssize_t read_int(Reader* r, Py_ssize_t least, Py_ssize_t most) noexcept nogil:
    cdef double word = read_real(r)
    require(r, least <= word <= most and word == <Py_ssize_t>word, "a number is out of range")
    return least if r.problem else <Py_ssize_t>word


cdef inline bint read_flag(Reader* r) noexcept nogil:
    return read_int(r, 0, 1)


cdef inline Py_ssize_t read_count(Reader* r) noexcept nogil:
    return read_int(r, 0, min(r.left, <Py_ssize_t>MOST_ITEMS))


cdef void* allocate(Reader* r, Py_ssize_t size) noexcept nogil:
    """On a cache line, or NULL after a problem."""
    cdef char* memory
    size = whole_lines(size + 1)
    if r.problem:
        return NULL
    if size > r.room:
        memory = r.host.allocate(r.host.owner, max(size, <Py_ssize_t>ARENA))
        if not require(r, memory != NULL, "there is not enough memory") or size >= ARENA:
            return memory
        r.arena, r.room = memory, ARENA
    r.arena, r.room = r.arena + size, r.room - size
    return r.arena - size


cdef void* allocate_zeros(Reader* r, Py_ssize_t size) noexcept nogil:
    cdef void* memory = allocate(r, size)
    return memset(memory, 0, size) if memory else NULL


cdef void* new_step(Reader* r, Py_ssize_t size, void (*run)(const Step*, Chunk*) noexcept nogil) noexcept nogil:
    cdef Step* step = <Step*>allocate_zeros(r, size)
    if not step:
        step = <Step*>memset(r.no_step, 0, sizeof(r.no_step))
    step.run, step.kernels, step.itemsize = run, r.host.kernels, r.itemsize
    step.slots = 1 if r.in_loop else r.slots
    return step


cdef int new_turn(Reader* r) noexcept nogil:
    """A loop takes one turn for all its steps."""
    r.current.n_turns += not r.in_loop
    return 0 if r.in_loop else r.current.n_turns


cdef Formula read_formula(Reader* r, int operands) noexcept nogil:
    cdef Formula formula
    if operands == 1:
        formula.function = <Function>read_int(r, 0, <int>Function.ADD - 1)
    else:
        formula.function = <Function>read_int(r, <int>Function.ADD, <int>Function.FMOD)
    formula.alpha = read_real(r)
    formula.beta = read_real(r)
    return formula


cdef Value* value_at(Reader* r, Py_ssize_t number) noexcept nogil:
    return &r.no_value if r.problem or number < 0 else &r.current.values[number]


cdef Py_ssize_t read_value(Reader* r, int use) noexcept nogil:
    cdef Py_ssize_t number = read_int(r, -1 if use & OPTIONAL else 0, r.current.n_values - 1)
    cdef Value* value = value_at(r, number)
    if number >= 0:
        require(r, not use & OUTPUT or value.role not in (Role.CONSTANT, Role.READ), "a step writes to an input")
        value.in_loop = r.in_loop
    return number


cdef Operand read_operand(Reader* r, int use) noexcept nogil:
    """Value, offset, rows, stride, width, varies. An absent one is -1 alone."""
    cdef Operand operand = Operand(read_value(r, use), 0, 0, 0, 0, False)
    cdef const Value* value = value_at(r, operand.value)
    if operand.value < 0:
        return operand
    operand.offset = read_int(r, 0, LARGEST_SIZE) * r.itemsize
    operand.rows = read_int(r, 1, LARGEST_SIZE)
    operand.stride = read_int(r, 0, LARGEST_SIZE) * r.itemsize
    operand.width = read_int(r, 1, LARGEST_SIZE)
    operand.varies = read_flag(r)
    cdef Py_ssize_t last_row = operand.offset + (operand.rows - 1) * operand.stride
    require(
        r, last_row + (operand.width if operand.varies else 1) * r.itemsize <= value.slot_size, "a step reads too far"
    )
    require(r, operand.varies or use & SPREAD, "an operand must have all its elements")
    require(r, value.slots == r.slots or value.role == Role.CONSTANT, "a step's values differ in rate")
    return operand


cdef Operand read_shaped(Reader* r, int use, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    cdef Operand operand = read_operand(r, use)
    require(r, operand.value < 0 or (operand.rows == rows and operand.width == width), "a step's operands do not fit")
    return operand


cdef Py_ssize_t read_state(Reader* r, Py_ssize_t size) noexcept nogil:
    """Where `size` elements lie in a row's state, in bytes."""
    return read_int(r, 0, r.plan.state_size - size) * r.itemsize


cdef Table read_table(Reader* r, Element element, bint lasting, bint optional) noexcept nogil:
    """Its data is NULL if it is absent."""
    cdef Table table = Table(NULL, 0, 0, 0, 0, element)
    cdef Py_ssize_t number = read_int(r, -optional, MOST_ITEMS)
    if number >= 0 and not r.problem:
        require(r, r.host.fetch(r.host.owner, number, lasting, &table), "an array is missing")
        require(r, table.element == element, "an array has the wrong type")
    return Table(NULL, 0, 0, 0, 0, element) if r.problem else table


cdef const char* read_vector(Reader* r, Py_ssize_t size, bint optional) noexcept nogil:
    cdef Table table = read_table(r, <Element>r.itemsize, True, optional)
    cdef bint fits = table.rows == 1 and table.columns == size and (size == 1 or table.column_stride == r.itemsize)
    require(r, fits or not table.data, "a vector does not fit")
    return table.data


cdef Table read_integers(Reader* r, Py_ssize_t columns) noexcept nogil:
    """A contiguous table, which may be absent."""
    cdef Table table = read_table(r, INT32, True, True)
    cdef bint fits = table.columns == columns and table.column_stride == 4
    require(
        r, not table.data or (fits and (table.rows == 1 or table.row_stride == 4 * columns)), "a table does not fit"
    )
    return Table(NULL, 0, 0, 0, 0, INT32) if r.problem else table
