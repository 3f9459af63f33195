from kinesis_vcr.model.shard_graph import ShardGraph

# "a" has an expired parent and splits into "d" and "b", which merge into "c". "e" is unrelated.
GRAPH = ShardGraph({"a": ["expired"], "d": ["a"], "b": ["a"], "c": ["b", "d"], "e": []})


def test_parents_sort_before_children_and_otherwise_by_id():
    assert GRAPH.sort_topologically() == ["a", "b", "d", "c", "e"]


def test_a_shard_is_ready_when_all_of_its_parents_are_finished():
    assert GRAPH.list_ready_ids(set()) == ["a", "e"]
    assert GRAPH.list_ready_ids({"a", "b"}) == ["d", "e"]
    assert GRAPH.list_ready_ids({"a", "b", "d", "e"}) == ["c"]


def test_a_subgraph_keeps_the_order_across_omitted_shards():
    assert GRAPH.select_shards(["a", "c"]).get_parent_ids("c") == ("a",)
