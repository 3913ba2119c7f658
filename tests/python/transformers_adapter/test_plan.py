"""The plan of a decoder call, with no model and no cache."""

from pagedkv.transformers._plan import LookUp, Rules, Segment, merge, schedule


def segment(row, ids, first_column=0, start=0):
    ids = list(ids)
    columns = range(first_column, first_column + len(ids))
    return Segment([row], start, start, ids, columns, skippable=len(ids) - 1)


def passes(segments, hits=None, **rules):
    """Each pass as {row: tokens}. `hits` gives the length of a row's cached prefix."""
    result = []
    for action in schedule(segments, Rules(**rules)):
        if isinstance(action, LookUp):
            action.segment.done = (hits or {}).get(action.segment.rows[0], 0)
            continue
        result.append({each.rows[0]: count for each, count in action.counts.items()})
        for each, count in action.counts.items():
            each.done += count
    return result


def test_only_rows_with_the_same_past_and_input_are_merged():
    segments = [
        segment(0, [1, 2]),
        segment(1, [1, 3]),
        segment(2, [1, 2]),
        segment(3, [1, 2], start=5),
    ]
    segments[2].skippable = 0
    assert [(each.rows, each.skippable) for each in merge(segments)] == [
        ([0, 2], 0),
        ([1], 1),
        ([3], 1),
    ]


def test_pieces_are_packed_into_steps_of_512_after_their_hits():
    segments = [segment(0, range(700)), segment(1, range(1, 401)), segment(2, [])]
    assert passes(segments, hits={0: 100}) == [{0: 512}, {0: 88, 1: 400}]


def test_a_shared_opening_is_computed_before_the_next_row_looks_it_up():
    segments = [segment(0, [*range(30), 98, 98]), segment(1, [*range(30), 99])]
    assert passes(segments, hits={1: 30}, reuse=True) == [{0: 30}, {0: 2, 1: 1}]


def test_recurrent_rows_run_in_rectangles_that_end_at_fixed_positions():
    segments = [segment(0, range(20), start=500), segment(1, range(1, 13)), segment(2, range(2, 7))]
    assert passes(segments, recurrent=True) == [{0: 12, 1: 12}, {0: 8}, {2: 5}]


def test_by_column_only_rows_that_begin_together_share_a_pass():
    segments = [
        segment(0, range(5)),
        segment(1, range(1, 6), first_column=3),
        segment(2, range(2, 7)),
    ]
    assert passes(segments, by_column=True) == [{0: 5, 2: 5}, {1: 5}]


def test_no_pass_ends_among_tokens_that_see_each_other():
    segments = [segment(0, range(700)), segment(1, range(1, 701))]
    segments[0].spans = [(5, 9), (500, 530)]
    assert passes(segments) == [{0: 530}, {0: 170, 1: 342}, {1: 358}]


def test_a_model_that_drops_its_state_gets_one_long_pass_and_then_single_tokens():
    segments = [segment(0, range(700)), segment(1, range(3), start=9)]
    assert passes(segments, recurrent=True, resume_cost=8, singly=True) == [{0: 700}] + [{1: 1}] * 3


def test_drafted_tokens_get_a_pass_of_their_own_unless_the_call_is_indivisible():
    assert passes([segment(0, range(600))], drafted=4) == [{0: 512}, {0: 84}, {0: 4}]
    assert passes([segment(0, range(600))], drafted=4, indivisible=True) == [{0: 600}]
