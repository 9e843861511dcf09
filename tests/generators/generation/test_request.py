from hypothesis import given
from hypothesis import strategies as st

from endosynth.generators.generation.request import allocate_labels, parse_mix

# The class names are triplets, which contain commas.
class_weights = st.lists(st.floats(0.01, 100), min_size=1, max_size=4).map(
    lambda weights: {f"grasper,retract,{index}": weight for index, weight in enumerate(weights)}
)


@given(class_weights)
def test_parse_mix_accepts_commas_in_class_names(weights):
    assert parse_mix(",".join(f"{name}={weight}" for name, weight in weights.items()), list(weights)) == weights


@given(class_weights, st.integers(1, 300))
def test_allocate_labels_is_proportional(weights, count):
    labels = allocate_labels(weights, count)
    assert len(labels) == count
    for name, weight in weights.items():
        assert abs(labels.count(name) - count * weight / sum(weights.values())) <= 1.5


@given(class_weights, st.integers(1, 300))
def test_allocate_labels_prefix_does_not_depend_on_count(weights, count):
    assert allocate_labels(weights, count) == allocate_labels(weights, count + 50)[:count]
