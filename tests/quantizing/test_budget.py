import itertools

from hypothesis import given
from hypothesis import strategies as st

from ggrt.quantizing.budget import Option, spend

OFFERS = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 1000)), min_size=1, max_size=4)


@given(st.lists(OFFERS, min_size=1, max_size=4), st.integers(0, 80))
def test_a_choice_fits_and_is_within_one_upgrade_of_the_best(offers, spare):
    options = {index: [Option(*pair, None) for pair in pairs] for index, pairs in enumerate(offers)}
    budget = sum(min(pairs)[0] for pairs in offers) + spare
    chosen = spend(options, budget)
    left = budget - sum(option.size for option in chosen.values())
    assert left >= 0
    for index, now in chosen.items():
        assert now in options[index]
        assert not any(each.size - now.size <= left and each.damage < now.damage for each in options[index])
    largest_step = max(max(pairs)[0] - min(pairs)[0] for pairs in offers)
    for others in itertools.product(*options.values()):
        if sum(option.size for option in others) <= budget - largest_step:
            assert sum(each.damage for each in chosen.values()) <= sum(each.damage for each in others)
