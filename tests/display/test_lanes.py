from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from opweld.display.lanes import MOST_LANES, assign_lanes, route


@given(st.dictionaries(st.integers(0, 60), st.integers(2, 30), max_size=40))
def test_spans_that_overlap_never_share_a_lane(lengths):
    ends = {start: start + length for start, length in lengths.items()}
    lanes = assign_lanes(ends)
    for a, b in combinations(sorted(lanes), 2):
        assert lanes[a] != lanes[b] or ends[a] <= b
    assert len(lanes) >= min(len(ends), MOST_LANES)


def test_nested_spans_are_nested_and_a_chain_keeps_to_one_lane():
    assert assign_lanes({0: 9, 1: 4, 4: 8}) == {1: 0, 4: 0, 0: 1}


def test_an_edge_is_drawn_in_every_row_from_its_source_to_its_last_reader():
    slices, lanes = route([[1, 3], [2], [3], [], []])
    sources = [sorted(source for _, source in part.strokes) for part in slices]
    assert (sources, lanes) == ([[0, 0], [0, 0, 1], [0, 1, 2], [0, 2], []], 1)


def test_a_very_wide_graph_keeps_to_the_most_lanes_and_marks_the_rest():
    slices, lanes = route([[1000]] * 1000 + [[]])
    assert lanes == MOST_LANES and all(part.strokes or part.stubs for part in slices)
    assert sum(len(part.strokes) for part in slices) < 1000
