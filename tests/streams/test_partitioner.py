import random

from aiokafka.partitioner import DefaultPartitioner

from longplay.streams.sending.partitioner import partitions_of


def test_keys_go_where_kafkas_default_partitioner_sends_them():
    draw, numbers = random.Random(0), list(range(997))
    keys = [draw.randbytes(size) for size in range(60) for _ in range(5)]
    assert partitions_of(keys, len(numbers)) == [DefaultPartitioner()(key, numbers, numbers) for key in keys]
