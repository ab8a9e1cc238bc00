# From a plan's numbers to its passes. graph/plan.py writes them in the same order.

cdef Step* read_step(Reader* r) noexcept nogil:
    cdef Kind kind = <Kind>read_int(r, 0, <int>Kind.RECURRENCE)
    cdef Py_ssize_t slots = read_int(r, 1, LARGEST_SIZE)
    require(r, not r.in_loop or slots == r.slots, "a loop holds a change of rate")
    require(r, slots == 1 or kind not in (Kind.HISTORY, Kind.SEED, Kind.UNSEED, Kind.HELD), "a step has a wrong rate")
    r.slots = slots
    if kind == Kind.PRODUCT:
        return read_product(r)
    elif kind == Kind.PAIR_PRODUCT:
        return read_pair_product(r)
    elif kind == Kind.ELEMENTWISE or kind == Kind.CHAIN:
        return read_elementwise(r, kind == Kind.CHAIN)
    elif kind == Kind.REDUCE:
        return read_reduce(r)
    elif kind == Kind.LOOKUP or kind == Kind.UNLOOKUP:
        return read_lookup(r, kind == Kind.UNLOOKUP)
    elif kind == Kind.EXACT:
        return read_exact(r)
    elif kind == Kind.COPY:
        return read_copy(r)
    elif kind == Kind.CLEAR:
        return read_clear(r)
    elif kind == Kind.HISTORY:
        return read_history(r)
    elif kind == Kind.COUNTER:
        return read_counter(r)
    elif kind == Kind.RUNNING:
        return read_running(r)
    elif kind == Kind.SEED:
        return read_seed(r)
    elif kind == Kind.UNSEED:
        return read_unseed(r)
    elif kind == Kind.HELD:
        return read_held(r)
    elif kind == Kind.LOOP:
        return read_loop(r)
    require(r, kind == Kind.RECURRENCE, "a step is of no known kind")
    return read_recurrence(r)


cdef Step* read_steps(Reader* r, Step* whole) noexcept nogil:
    """A list, whose needs are added to those of `whole`."""
    cdef Step* first = NULL
    cdef Step** link = &first
    cdef Step* step
    for _ in range(read_count(r)):
        step = read_step(r)
        if r.problem:
            return NULL
        whole.cost += step.cost * step.slots
        whole.weights_size += step.weights_size
        whole.spare_size = max(whole.spare_size, step.spare_size * step.slots)
        whole.staging_size = max(whole.staging_size, step.staging_size)
        link[0], link = step, &step.next
    fuse(r, &first)
    return first


cdef void read_values(Reader* r, Pass* one) noexcept nogil:
    """Each has a role, its slots and the size of one, and then its array, or its cache line and any sequence."""
    cdef Value* value
    cdef Py_ssize_t index, count = read_count(r)
    one.values = <Value*>allocate_zeros(r, count * sizeof(Value))
    one.n_values = count if one.values else 0
    for index in range(one.n_values):
        value = &one.values[index]
        value.role = read_int(r, 0, <int>Role.KEEP_LAST)
        value.slots = read_int(r, 1, 1 if value.role == Role.CONSTANT else LARGEST_SIZE)
        value.slot_size = read_int(r, 1, LARGEST_SIZE // value.slots) * r.itemsize
        value.size = value.slot_size // r.itemsize * value.slots
        if value.role == Role.CONSTANT:
            value.constant = read_vector(r, value.size, False)
            continue
        value.place = 64 * read_int(r, 0, LARGEST_SIZE)
        one.values_size = max(one.values_size, value.place + whole_lines(value.size * r.itemsize))
        if value.role != Role.LOCAL:
            value.sequence = read_int(r, 0 if value.role == Role.READ else r.plan.n_inputs, r.plan.n_sequences - 1)
            require(
                r, r.problem or r.plan.sequences[value.sequence].size == value.size, "a port does not fit its value"
            )


cdef void read_pass(Reader* r, Pass* one) noexcept nogil:
    """Its stage, whether it is reverse or collapsed, the parts of the state that it uses, its values and its steps."""
    cdef Py_ssize_t index
    cdef Step whole
    memset(&whole, 0, sizeof(Step))
    r.current, one.kernels, one.itemsize = one, r.host.kernels, r.itemsize
    one.stage = read_int(r, 0, MOST_ITEMS)
    one.reverse = read_flag(r)
    one.collapsed = read_flag(r)
    one.n_parts = read_count(r)
    one.parts = <Part*>allocate(r, one.n_parts * sizeof(Part))
    for index in range(one.n_parts if one.parts else 0):
        one.parts[index].size = read_int(r, 1, LARGEST_SIZE)
        one.parts[index].offset = read_state(r, one.parts[index].size) // r.itemsize
        one.parts[index].renewed = read_flag(r)
    read_values(r, one)
    one.steps = read_steps(r, &whole)
    one.cost, one.state_size = whole.cost, whole_lines(r.plan.state_size * r.itemsize)
    one.frame_size, one.staging_size = one.values_size + bounded(r, whole.spare_size), bounded(r, whole.staging_size)
    # A lone step finds part of its weights still in cache when it turns round. A chain of steps does not.
    one.distant = whole.weights_size > OWN_CACHE and one.steps and one.steps.next
    size_chunks(one)


cdef void begin_reading(Reader* r, const double* words, Py_ssize_t count, Host host, Passes* plan) noexcept nogil:
    r.words, r.left, r.host, r.itemsize, r.plan = words, count, host, host.kernels.itemsize, plan
    r.problem, r.room, r.in_loop = NULL, 0, False
    r.no_value = Value(Role.LOCAL, 1, 1, r.itemsize, 0, 0, NULL, False, False)
    memset(plan, 0, sizeof(Passes))


cdef void read_plan(Reader* r) noexcept nogil:
    """The sizes of an element and of the state, the sequences and how many are inputs and ports, and the passes."""
    cdef Passes* plan = r.plan
    cdef Py_ssize_t index
    plan.itemsize = read_int(r, r.itemsize, r.itemsize)
    plan.state_size = read_int(r, 0, LARGEST_SIZE)
    plan.n_sequences = read_count(r)
    plan.sequences = <Port*>allocate(r, plan.n_sequences * sizeof(Port))
    for index in range(plan.n_sequences if plan.sequences else 0):
        plan.sequences[index].size = read_int(r, 1, LARGEST_SIZE)
        plan.sequences[index].collapsed = read_flag(r)
    plan.n_inputs = read_int(r, 0, plan.n_sequences)
    plan.n_ports = read_int(r, plan.n_inputs, plan.n_sequences)
    plan.n_passes = read_count(r)
    plan.passes = <Pass*>allocate_zeros(r, plan.n_passes * sizeof(Pass))
    for index in range(plan.n_passes if plan.passes else 0):
        read_pass(r, &plan.passes[index])
        plan.cost += plan.passes[index].cost
