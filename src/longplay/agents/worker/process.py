"""`longplay worker`: a Faust app for each agent, all in one process."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from aiokafka.errors import KafkaError

from longplay.agents.worker.allocator import share_one_arena
from longplay.agents.worker.metrics import Metrics
from longplay.agents.worker.running import RunningAgent
from longplay.config.plan import Plan
from longplay.monitor.logs import start_logging
from longplay.schemas.errors import BrokerDown, LongplayError, SettingsError, suggest
from longplay.schemas.standing import Standing
from longplay.serving.http.probes import USERS_UNCHECKED, serve_health
from longplay.state.rocksdb import DamagedFolder
from longplay.streams.commands.backfill_checks import is_unfinished
from longplay.streams.connecting.connection import explained
from longplay.streams.namespace.topic_checks import inspect_topics, metadata_of, raise_errors
from longplay.streams.namespace.topics import TopicMetadata, Topics

log = logging.getLogger(__name__)

_STOP_WITHIN_S = 20
_RETRY_EVERY_S = 2
_BACKFILLING = "Waiting for `longplay backfill` to finish storing its state. If it was cut off, run it again."


class _Worker:
    def __init__(self, plan: Plan, names: Sequence[str]) -> None:
        self._plan = plan
        self._names = names
        self._topics = Topics(plan)
        self._metrics = Metrics(plan)
        self._held = ExitStack()
        self._running: list[RunningAgent] = []
        self._broker_up: bool | None = None
        self._backfilling = False

    async def run(self) -> None:
        """Runs until a signal asks it to stop, or an agent fails."""
        stop = asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve_health(self._plan.settings.worker, self._metrics.registry, self._not_ready, self._active_alerts)
        work = asyncio.ensure_future(self._work())
        await asyncio.wait([work, asyncio.ensure_future(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
        if not stop.is_set():
            work.result()  # raises what the agent has failed with
            return
        finishing = asyncio.gather(*(each.finish() for each in self._running if self._broker_up))
        with suppress(TimeoutError, KafkaError):  # then the next start replays from the last checkpoint
            await asyncio.wait_for(finishing, _STOP_WITHIN_S)
        log.info("Stopped.")

    async def _work(self) -> None:
        metadata = await self._wait_for_topics()
        running = [RunningAgent(name, self._plan, metadata, self._held) for name in self._names]
        await asyncio.gather(*(each.transport.start() for each in running))
        self._running = running
        self._metrics.meters = [each.meter for each in running]
        apps = [each.app.run(each.take) for each in running]
        await asyncio.gather(self._watch_broker(), self._watch_topics(list(metadata.ids)), self._tidy(), *apps)

    async def _wait_for_topics(self) -> TopicMetadata:
        """Waits until the broker answers and no backfill is under way. It raises an error if a topic is unfit."""
        while True:
            try:
                reports = await asyncio.to_thread(inspect_topics, self._topics)
                break
            except BrokerDown as error:
                self._set_broker_up(False, str(error))
                await asyncio.sleep(_RETRY_EVERY_S)
        self._set_broker_up(True)
        for report in reports.values():
            for warning in report.warnings:
                log.warning("%s", warning)
        raise_errors(reports)
        while await asyncio.to_thread(is_unfinished, self._plan):
            if not self._backfilling:
                log.warning("%s", _BACKFILLING)
            self._backfilling = True
            await asyncio.sleep(_RETRY_EVERY_S)
        self._backfilling = False
        return metadata_of(self._topics, reports)

    async def _watch_broker(self) -> None:
        topics = list(dict.fromkeys(topic for each in self._running for topic in each.meter.inputs))
        problem = f"Kafka at {self._plan.settings.kafka.bootstrap_servers} does not answer."
        while True:
            await asyncio.sleep(_RETRY_EVERY_S)
            ends = await self._running[0].transport.probe(topics)
            self._set_broker_up(ends is not None, problem)
            if ends is not None:
                for each in self._running:
                    each.meter.ends = dict(zip(topics, ends, strict=True))

    async def _watch_topics(self, topics: list[str]) -> None:
        while True:
            await asyncio.sleep(_RETRY_EVERY_S)
            with suppress(KafkaError):  # `_watch_broker` reports that
                await self._running[0].transport.confirm_topics(topics)

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_EVERY_S)
            for each in self._running:
                await each.tidy()

    def _set_broker_up(self, up: bool, problem: str = "") -> None:
        if not up and self._broker_up is not False:
            log.warning("%s Waiting for it.", problem)
        elif up and self._broker_up is False:
            log.info("Kafka answers again.")
        self._broker_up = up
        self._metrics.broker_up.set(up)

    def _active_alerts(self) -> list[str]:
        meters = [each.meter for each in self._running if each.meter.active]
        kinds = Standing.of(*(meter.standing for meter in meters)).active
        return [*kinds, USERS_UNCHECKED] if any(meter.users_unchecked for meter in meters) else kinds

    def _not_ready(self) -> str | None:
        """Returns why the worker is not ready, or None if it is."""
        if self._backfilling:
            return _BACKFILLING
        if not (self._broker_up and self._running):
            return "waiting for Kafka"
        waiting = [each.name for each in self._running if not each.app.ready]
        return f"joining the group and restoring state: {', '.join(waiting)}" if waiting else None


def run_worker(plan: Plan, names: Sequence[str]) -> NoReturn:
    """Runs the agents, and then ends the process without waiting for threads: after a failure no state is sound."""
    known = plan.agents
    for name in names:
        if name not in known:
            raise SettingsError(f'There is no agent "{name}". {suggest(name, known)}')
    share_one_arena()
    worker = _Worker(plan, list(dict.fromkeys(names or known)))
    status = 0
    start_logging(plan.settings.worker.log_format)
    folders_at_start = set(plan.settings.worker.state_dir.glob("*"))
    gc.freeze()  # Faust collects garbage for each table at each rebalance, and would walk every module each time
    try:
        asyncio.new_event_loop().run_until_complete(worker.run())
    except DamagedFolder as error:
        if error.folder in folders_at_start:  # a disk that has damaged a new folder would do so again and again
            log.warning("%s It is now at %s, and is rebuilt from Kafka.", error, error.set_aside())
            _start_again()
        log.error("%s Check its disk. The next start rebuilds it from Kafka.", error)
        error.set_aside()
        status = 1
    except BrokerDown as error:
        log.warning("%s Starting again.", error)
        _start_again()
    except LongplayError as error:
        log.error("%s", error)
        status = 2 if isinstance(error, SettingsError) else 1
    except (KafkaError, ConnectionError, TimeoutError) as error:
        problem = explained(error, plan.settings.kafka)
        if isinstance(problem, BrokerDown):
            log.warning("%s Starting again from the last checkpoint.", problem)
            _start_again()
        log.error("%s", problem)
        status = 2 if isinstance(problem, SettingsError) else 1
    except Exception:
        log.exception("An agent has died, so the worker stops.")
        status = 1
    logging.shutdown()
    os._exit(status)


def _start_again() -> NoReturn:
    """Replaces this process by a new run of the same command."""
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
