from hypothesis import given
from hypothesis import strategies as st

from opweld.runtime.arena import plan_arena
from opweld.tensor.memory import Buffer


def test_a_chain_needs_two_slots():
    chain = [Buffer("temporary", 1000) for _ in range(50)]
    assert len(plan_arena([chain[i : i + 2] for i in range(49)])) == 2


@given(st.lists(st.lists(st.integers(0, 15), max_size=4), max_size=30))
def test_buffers_in_one_slot_are_never_live_together(uses):
    buffers = [Buffer("temporary", 1 + 37 * n % 11) for n in range(16)]
    steps = [[buffers[n] for n in step] for step in uses]
    slots = plan_arena(steps)
    assert sorted(id(b) for slot in slots for b in slot) == sorted(
        {id(b) for s in steps for b in s}
    )
    for slot in slots:
        times = [t for buffer in slot for t, step in enumerate(steps) if buffer in step]
        assert times == sorted(set(times))
