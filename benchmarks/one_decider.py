"""The CPU time of a decision, in whichever release is on the path. `benchmarks.decisions` runs it."""

import sys
import time
from pathlib import Path

import msgspec

import longplay

if __name__ == "__main__":
    config = sys.argv[1]
    requests = msgspec.json.decode(Path(sys.argv[2]).read_bytes())
    log = sys.argv[3] == "True"
    with longplay.Decider(config) as decider:
        if not decider.decide(**requests[0], log=False)[0]["snapshot"]:
            sys.exit("No snapshot is being served.")
        start_s = time.process_time()
        for request in requests:
            decider.decide(**request, log=log)
    print((time.process_time() - start_s) / len(requests))
