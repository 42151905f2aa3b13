from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.util.bounded_cache import BoundedCache


@given(st.lists(st.tuples(st.sampled_from(["put", "touch", "discard"]), st.integers(0, 12))))
def test_size_is_bounded_and_eviction_is_flagged(operations):
    cache, expected = BoundedCache(8), {}
    for value, (operation, key) in enumerate(operations):
        if operation == "put":
            cache.put(key, value)
            expected[key] = value
        elif operation == "touch":
            cache.get_and_touch(key)
        else:
            cache.discard(key)
            expected.pop(key, None)
        assert len(cache.values()) <= 8
        assert all(cache.get(k) == expected.get(k) or (cache.has_evicted and cache.get(k) is None) for k in range(13))


def test_touched_value_is_not_evicted():
    cache = BoundedCache(8)
    cache.put("kept", 1)
    for key in range(100):
        cache.put(key, key)
        assert cache.get_and_touch("kept") == 1
