from hypothesis import strategies as st


def builds(cls, *args, **kwargs):
    """`st.builds`, without its guesses at a pydantic model's other arguments."""
    return st.tuples(st.tuples(*args), st.fixed_dictionaries(kwargs)).map(lambda given: cls(*given[0], **given[1]))
