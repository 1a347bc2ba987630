"""The peer of benchmarks.workers: a Faust agent as its manual would have it, which only counts.

Arguments: the broker, the input topic, the output topic, a folder, and how many events to wait for.
"""

import os
import sys
import time

import faust

address, source, sink, folder, count = sys.argv[1:]
app = faust.App(
    f"{source}.plain",
    broker=f"kafka://{address}",
    store="rocksdb://",
    datadir=folder,
    web_enabled=False,
    topic_partitions=4,
    topic_disable_leader=True,
)


class Impression(faust.Record):
    id: str
    time: int
    user: str
    item: str
    propensity: float
    context: dict
    candidates: list


counts = app.Table("counts", default=int)
out = app.topic(sink)


@app.agent(app.topic(source, value_type=Impression))
async def counting(impressions):
    async for n, impression in impressions.enumerate(1):
        if n == 1:
            start_s = time.process_time()
        counts[impression.item] += 1
        await out.send(key=impression.id, value=counts[impression.item])
        if n == int(count):
            await app.producer.flush()
            os.write(1, b"%f\n" % ((time.process_time() - start_s) / (n - 1)))
            os._exit(0)


sys.argv[1:] = ["worker"]
app.main()
