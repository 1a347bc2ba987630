"""A running system that has served simulated traffic over HTTP, and learned from it."""

import json

from harness.cluster import without_repeats
from harness.events import encoded

SETTINGS = """
join = {window = "2s", grace = "3s"}
learn = {snapshot_every = "1s", delay = "2s"}
shadow = {period = "1s", reward_models = false}
rewards.long = {kind = "mean"}
policies.first = {reward = "long", epsilon = 0.2}
policies.second = {reward = "long", epsilon = 0.6}
policies.ranked = {scores = "mine", epsilon = 0.0}
"""
STOCK = 'policies.stock = {reward = "long", epsilon = 0.4, model = "river.linear_model.LinearRegression"}\n'
"""Only the tests that use this policy declare it, since importing river's models doubles the start of each process."""
WITH_ONE_KEY = f'worker.state_dir = "a/state"\n{SETTINGS}'
TOKEN = "only-the-test-knows-this"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
CANDIDATES = [
    {"id": f"{genre}-1", "features": {"genre": genre}, "scores": {"mine": n}}
    for n, genre in enumerate(["sleep", "jazz"])
]
ROUND = 400


def decide(server, **fields):
    status, body = server.get("/v1/decide", encoded({"user": "u", "candidates": CANDIDATES} | fields), BEARER)
    assert status == 200, body
    return json.loads(body)


def serving(server):
    [shown] = decide(server, log=False)["impressions"]
    return shown["policy"], shown["snapshot"]


def logged(space):
    return [json.loads(value) for _, value in space.read("impressions")]


class System:
    """A worker and two servers, after two rounds of simulated traffic. Each round is learned before the next."""

    def __init__(self, space):
        self.space, self.worker = space, space.worker()
        self.open, self.locked = space.server(), space.server(LONGPLAY_SERVE__TOKEN=TOKEN)
        for process in space.processes:
            process.wait_until_ready()
        self.snapshots = [self._play(number) for number in (1, 2)]
        self.impressions, self.summary = logged(space), space.status()
        self.stream_ends = [value for _, value in space.read("stream-ends")]
        space.wait_for_rewards()
        self.rewards = without_repeats(space.read("rewards"))

    def _play(self, number):
        """Returns the snapshot that holds all of this round."""
        pace = "--impressions", ROUND, "--rate", ROUND, "--speed", 10_000
        self.space.do("simulate", "--server", self.open.url, *pace)
        self.space.wait_for_status(impressions=number * ROUND, open_impressions=0)
        last_second = max(shown["time"][:19] for shown in logged(self.space))
        self.space.wait(lambda: (serving(self.open)[1] or "")[:19] > last_second, "the snapshot")
        return serving(self.open)[1]

    def wait_until_all_serve(self, *expected):
        servers = [each for each in self.space.processes[1:] if each.expected_to_run]
        self.space.wait(lambda: {serving(server) for server in servers} == {expected}, f"all to serve {expected}")
