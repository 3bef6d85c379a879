"""The Triton kernel for a recurrence. problem.py lists the steps.

A program takes WIDTH columns of one head of one sequence through all its tokens. It holds the state as a
tuple of *slices*, each with CHAINS neighbouring rows. Row c of every slice belongs to chain c, so walking
along the tuple advances all the chains of a sum at once.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import multiply_add
from torch_reduce_ops._backends.triton.elementary import divide, exp
from torch_reduce_ops._backends.triton.reducers import multiply, narrow, widen

from .. import problem

CHAINS = tl.constexpr(problem.CHAINS)


@triton.jit
def _at(tensor, layout, place):
    """Points to the first channel of a place, which is a sample, a token and a head of the state."""
    sample, token, head = place
    return tensor + sample * layout.sample + token * layout.token + head // layout.sharing_heads * layout.head


@triton.jit
def _load(tensor, layout, place, channel, channels):
    pointers = _at(tensor, layout, place) + channel.to(tl.int64) * layout.channel
    return widen(tl.load(pointers, channel < channels, 0.0), tl.float32)


@triton.jit
def _store(tensor, layout, place, column, columns, values):
    tl.store(
        _at(tensor, layout, place) + column * layout.channel,
        narrow(values, tensor.dtype.element_ty),
        column < columns,
    )


@triton.jit
def _rows_of(index: tl.constexpr):
    return tl.arange(0, CHAINS)[:, None] + index * CHAINS


@triton.jit
def _load_rows(tensor, layout, place, ROWS: tl.constexpr):
    """Returns a vector with an entry for each row, as a column for each slice."""
    slices = ()
    for index in tl.static_range((ROWS + CHAINS - 1) // CHAINS):
        slices += (_load(tensor, layout, place, _rows_of(index), ROWS),)
    return slices


@triton.jit
def _decay_of(g):
    """Our exp takes no positive argument, so growth is the reciprocal of a decay."""
    decay = exp(-tl.abs(g))
    return tl.where(g > 0, divide(tl.full(g.shape, 1.0, tl.float32), decay), decay)


@triton.jit
def _decayed(state, g, layout, place, column, columns, ROWS: tl.constexpr, DECAYS_ROWS: tl.constexpr):
    if not DECAYS_ROWS:
        decay = _decay_of(_load(g, layout, place, column, columns))
    decayed = ()
    for index in tl.static_range(len(state)):
        if DECAYS_ROWS:
            decay = _decay_of(_load(g, layout, place, _rows_of(index), ROWS))
        decayed += (multiply(state[index], tl.broadcast_to(decay, state[index].shape)),)
    return decayed


@triton.jit
def _with_outer(state, for_rows, for_columns):
    summed = ()
    for index in tl.static_range(len(state)):
        summed += (multiply_add(for_rows[index], for_columns, state[index]),)
    return summed


@triton.jit
def _times_state(vector, state, ROWS: tl.constexpr):
    """Returns `vector @ state`, as a row."""
    chains = tl.zeros_like(state[0])
    for index in tl.static_range(len(state)):
        longer = multiply_add(vector[index], state[index], chains)
        chains = longer if (index + 1) * CHAINS <= ROWS else tl.where(_rows_of(index) < ROWS, longer, chains)
    # A sum of two has no order, so these three make the tree.
    pairs = tl.sum(tl.reshape(chains, (4, 2, chains.shape[1])), 1)
    return tl.sum(tl.sum(tl.reshape(pairs, (2, 2, chains.shape[1])), 1), 0, keep_dims=True)


@triton.jit
def recurrence_kernel(
    key,
    query,
    probe,
    value,
    g,
    beta,
    grad,
    out,
    probed,
    initial_state,
    final_state,
    offsets,
    key_layout,
    query_layout,
    probe_layout,
    value_layout,
    g_layout,
    beta_layout,
    grad_layout,
    out_layout,
    probed_layout,
    initial_strides,
    tokens,
    heads,
    columns,
    scale_bits,  # The bit pattern of the float32 scale.
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS_BACK: tl.constexpr,
    HAS_BETA: tl.constexpr,
    HAS_PROBE: tl.constexpr,
    WRITES_UPDATES: tl.constexpr,
    WRITES_OUT: tl.constexpr,
    DECAYS_ROWS: tl.constexpr,
    HAS_INITIAL_STATE: tl.constexpr,
    IS_PACKED: tl.constexpr,
):
    blocks, program = tl.cdiv(columns, WIDTH), tl.program_id(0).to(tl.int64)
    column = program % blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
    sequence, head = program // blocks // heads, program // blocks % heads
    scale = tl.zeros((1, WIDTH), tl.float32) + tl.cast(scale_bits, tl.int32).to(tl.float32, bitcast=True)
    sample, start, length = sequence, 0, tokens
    if IS_PACKED:
        sample, start, end = 0, tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
        is_valid = (start >= 0) & (start <= end) & (end <= tokens)
        tl.device_assert(is_valid, "redux::gated_delta_rule: offsets decrease, or leave the input")
        length = tl.where(is_valid, end - start, 0)

    initial_state += (
        sequence * initial_strides.sequence + head * initial_strides.head + column * initial_strides.column
    )
    state = ()
    for index in tl.static_range((ROWS + CHAINS - 1) // CHAINS):
        if HAS_INITIAL_STATE:
            row = _rows_of(index)
            state += (
                tl.load(initial_state + row * initial_strides.row, (row < ROWS) & (column < columns), 0.0),
            )
        else:
            state += (tl.zeros((CHAINS, WIDTH), tl.float32),)

    for step in range(length):
        place = sample, start + (length - 1 - step if RUNS_BACK else step), head
        if RUNS_BACK:
            scaled_grad = multiply(_load(grad, grad_layout, place, column, columns), scale)
            state = _with_outer(state, _load_rows(query, query_layout, place, ROWS), scaled_grad)
        else:
            state = _decayed(state, g, g_layout, place, column, columns, ROWS, DECAYS_ROWS)
        keys, update = (
            _load_rows(key, key_layout, place, ROWS),
            _load(value, value_layout, place, column, columns),
        )
        if HAS_BETA:
            found = update - _times_state(keys, state, ROWS)
            update = multiply(found, _load(beta, beta_layout, place, column, columns))
        elif HAS_PROBE:
            found = _times_state(_load_rows(probe, probe_layout, place, ROWS), state, ROWS)
        state = _with_outer(state, keys, update)
        if HAS_PROBE or WRITES_UPDATES:
            _store(probed, probed_layout, place, column, columns, found)
        if WRITES_UPDATES:
            _store(out, out_layout, place, column, columns, update)
        elif WRITES_OUT:
            read = _times_state(_load_rows(query, query_layout, place, ROWS), state, ROWS)
            _store(out, out_layout, place, column, columns, multiply(read, scale))
        if RUNS_BACK:
            state = _decayed(state, g, g_layout, place, column, columns, ROWS, DECAYS_ROWS)

    final_state += (sequence * heads + head) * ROWS * columns + column
    for index in tl.static_range(len(state)):
        tl.store(
            final_state + _rows_of(index) * columns,
            state[index],
            (_rows_of(index) < ROWS) & (column < columns),
        )
