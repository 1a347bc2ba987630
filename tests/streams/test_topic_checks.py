from types import SimpleNamespace

from longplay.streams.namespace.topic_checks import _describe


def test_a_new_topic_is_described_again_until_the_brokers_have_heard_of_it():
    partitions, configs = iter([[], [0], [0]]), iter([{"a": 1}, {}, {"a": 1}])
    admin = SimpleNamespace(
        describe_topics=lambda names: [{"name": "t", "partitions": next(partitions)}],
        describe_configs=lambda resources, config_filter: {"topic": {"t": next(configs)}},
    )
    assert _describe(admin, ["t"], ["t"]) == ({"t": {"name": "t", "partitions": [0]}}, {"t": {"a": 1}})
