"""`longplay worker`: a Faust app for each agent, all in one process."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NoReturn

from aiokafka.errors import KafkaError

from longplay.agents.bus import Agent
from longplay.agents.faust_app import FaustApp
from longplay.agents.folds import JoinAgent, LearnAgent
from longplay.agents.health import Metrics, serve_health
from longplay.agents.intake import IntakeAgent
from longplay.agents.kafka_bus import KafkaBus
from longplay.agents.logs import start_logging
from longplay.bandit.models import DEFAULT_MODEL
from longplay.schemas.errors import LongplayError, SettingsError, suggest
from longplay.schemas.records import Fetch
from longplay.stages.plan import Plan
from longplay.state.folder import agent_folder, signing_key
from longplay.state.shelf import open_store
from longplay.streams.connection import BrokerDown, explained
from longplay.streams.topics import Topics, raise_errors

log = logging.getLogger(__name__)

_STOP_WITHIN_S = 20
_RETRY_EVERY_S = 2


class _Running:
    """An agent in its Faust app."""

    def __init__(self, name: str, plan: Plan, topic_ids: dict[str, str], metrics: Metrics, held: ExitStack) -> None:
        topics, settings = Topics(plan), plan.settings
        inputs = {"intake": topics.inputs, "join": [topics.events]}.get(name, [topics.examples])
        home = topics.events if name == "intake" else topics.journal(name)
        folder = held.enter_context(agent_folder(settings.worker.state_dir, name, topic_ids[home]))
        self.name, self._metrics = name, metrics
        self.app = FaustApp(f"{topics.namespace}.{name}", inputs, settings.kafka, folder, stateful=name != "intake")
        self.bus = bus = KafkaBus(self.app, settings.kafka)
        self._agent: Agent
        if name == "intake":
            self._agent = IntakeAgent(plan, topic_ids, bus)
        elif name == "join":
            jobs, store = ThreadPoolExecutor(1, "regroup"), open_store(folder / "shelf")
            self._agent = JoinAgent(
                plan, topic_ids, bus, self.app.table(home), store, lambda job: jobs.submit(job).result
            )
        else:
            stock = any(plan.policies[policy].model != DEFAULT_MODEL for policy in plan.learners[name])
            key = signing_key(settings.worker) if stock else b""
            self._agent = LearnAgent(name, plan, topic_ids, bus, self.app.table(home), key)
        self._turn = asyncio.Lock()

    async def take(self, fetch: Fetch) -> None:
        async with self._turn:
            await self._agent.take(fetch)
        self._metrics.records.labels(self.name).inc(len(fetch.records))
        self._metrics.last_fetch.labels(self.name).set_to_current_time()

    async def finish(self) -> None:
        await self._turn.acquire()  # for good: no fetch is taken after this one
        await self._agent.finish()
        await self.app.stop()


class _Worker:
    def __init__(self, plan: Plan, names: Sequence[str]) -> None:
        self._plan, self._names, self._topics = plan, names, Topics(plan)
        self._metrics, self._held = Metrics(), ExitStack()
        self._running: list[_Running] = []
        self._broker_up: bool | None = None

    async def run(self) -> None:
        """Until a signal asks it to stop, or an agent fails."""
        stop = asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve_health(self._plan.settings.worker, self._metrics, self._not_ready)
        work = asyncio.ensure_future(self._work())
        await asyncio.wait([work, asyncio.ensure_future(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
        if not stop.is_set():
            return work.result()
        finishing = asyncio.gather(*(each.finish() for each in self._running if self._broker_up))
        with suppress(TimeoutError, KafkaError):  # then the next start replays from the last checkpoint
            await asyncio.wait_for(finishing, _STOP_WITHIN_S)
        log.info("Stopped.")
        return None

    async def _work(self) -> None:
        topic_ids = await self._wait_for_topics()
        running = [_Running(name, self._plan, topic_ids, self._metrics, self._held) for name in self._names]
        await asyncio.gather(*(each.bus.start() for each in running))
        self._running = running
        await asyncio.gather(self._watch_broker(), *(each.app.run(each.take) for each in running))

    async def _wait_for_topics(self) -> dict[str, str]:
        while True:
            try:
                reports = await asyncio.to_thread(self._topics.inspect)
                break
            except BrokerDown as error:
                self._set_broker_up(False, str(error))
                await asyncio.sleep(_RETRY_EVERY_S)
        self._set_broker_up(True)
        for report in reports.values():
            for warning in report.warnings:
                log.warning("%s", warning)
        raise_errors(reports)
        return {name: report.id for name, report in reports.items()}

    async def _watch_broker(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_EVERY_S)
            answered = await self._running[0].bus.probe([self._topics.events]) is not None
            self._set_broker_up(answered, f"Kafka at {self._plan.settings.kafka.bootstrap_servers} does not answer.")

    def _set_broker_up(self, up: bool, problem: str = "") -> None:
        if not up and self._broker_up is not False:
            log.warning("%s Waiting for it.", problem)
        elif up and self._broker_up is False:
            log.info("Kafka answers again.")
        self._broker_up = up
        self._metrics.broker_up.set(up)

    def _not_ready(self) -> str | None:
        if not (self._broker_up and self._running):
            return "waiting for Kafka"
        waiting = [each.name for each in self._running if not each.app.ready]
        return f"joining the group and restoring state: {', '.join(waiting)}" if waiting else None


def run_worker(plan: Plan, names: Sequence[str]) -> NoReturn:
    """Ends the process. After a failure no state in memory can be trusted, and no thread is waited for."""
    known = ["intake", "join", *plan.learners]
    for name in names:
        if name not in known:
            raise SettingsError(f'There is no agent "{name}". {suggest(name, known)}')
    worker, status = _Worker(plan, list(dict.fromkeys(names or known))), 0
    start_logging(plan.settings.worker.log_format)
    try:
        asyncio.new_event_loop().run_until_complete(worker.run())
    except LongplayError as error:
        log.error("%s", error)
        status = 2 if isinstance(error, SettingsError) else 1
    except (KafkaError, ConnectionError, TimeoutError) as error:
        problem = explained(error, plan.settings.kafka)
        if isinstance(problem, BrokerDown):
            log.warning("%s Starting again from the last checkpoint.", problem)
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        log.error("%s", problem)
        status = 1
    except Exception:
        log.exception("An agent has died, so the worker stops.")
        status = 1
    logging.shutdown()
    os._exit(status)
