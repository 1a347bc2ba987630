"""The processors of `match` and `reward`, one behind the other, with no agent around them."""

from longplay.schemas.packing import decode, encode
from longplay.stages.intake.sharding import by_shard
from longplay.stages.match_processor import MatchProcessor, MatchProcessorState
from longplay.stages.reward_processor import RewardProcessor, RewardProcessorState


class Joined:
    def __init__(self, plan, shards=1):
        self._plan, self.buffers = plan, [{} for _ in range(shards)]
        self.shards = [MatchProcessor(plan, buffer) for buffer in self.buffers]
        self.reward = RewardProcessor(plan, shards, None, {})

    def step(self, offset, events):
        for shard, part in enumerate(by_shard(events, len(self.shards))):
            for output in self.shards[shard].step(offset, part):
                yield from [output] if output.outcomes is None else self.reward.step(shard, output.outcomes)
        yield from self.reward.flush()

    def restart(self):
        """Through the stored form."""
        states = [decode(encode(each.save()), MatchProcessorState) for each in self.shards]
        self.shards = [MatchProcessor(self._plan, self.buffers[n], state) for n, state in enumerate(states)]
        state = decode(encode(self.reward.save()), RewardProcessorState)
        self.reward = RewardProcessor(self._plan, len(self.shards), None, {}, state)
