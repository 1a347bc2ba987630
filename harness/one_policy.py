"""A learner with one policy on one reward, behind the few calls that a test or a benchmark needs."""

import numpy as np

from longplay.bandit.learner import Learner, LearnerState
from longplay.bandit.reward_model import Predictions


class OnePolicy:
    def __init__(self, definition, schedule, key=b"", state=None):
        self._learner = Learner({"p": definition}, schedule, key, state or LearnerState())
        self._policy = self._learner.policies["p"]
        [self._reward] = definition.blend

    @property
    def serving(self):
        return self._policy.serving

    def advance(self, time_ms):
        return min(self._learner.advance(time_ms)[1])

    def probabilities(self, batch):
        return self._policy.probabilities(Predictions(batch, self._learner.key))

    def learn(self, shown, rewards, time_ms):
        shown = shown._replace(time_ms=np.full(len(rewards), time_ms))
        self._learner.learn(shown, {self._reward: rewards}, rewards > 0, time_ms, np.ones(len(rewards)))

    def save(self):
        return self._learner.save()
