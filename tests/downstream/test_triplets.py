from endosynth.downstream.triplets import build_part_matrix, decompose_triplets

TRIPLETS = ("hook,dissect,liver", "grasper,null_verb,null_target", "hook,dissect,gut")


def test_decompose_triplets_lists_values_in_order_of_occurrence():
    values, membership = decompose_triplets(TRIPLETS, "iv")
    assert values == ["hook,dissect", "grasper,null_verb"]
    assert membership.tolist() == [[True, False], [False, True], [True, False]]


def test_part_matrix_has_sorted_columns_without_null_parts():
    # The columns are grasper, hook, dissect, gut and liver.
    assert build_part_matrix(TRIPLETS).astype(int).tolist() == [[0, 1, 1, 0, 1], [1, 0, 0, 0, 0], [0, 1, 1, 1, 0]]
