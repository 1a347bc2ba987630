"""Sets up the log of a worker or a server, on standard error."""

import json
import logging

from aiokafka.errors import BrokerResponseError

from longplay.schemas.alerts import Alert
from longplay.schemas.times import rfc3339


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = rfc3339(int(record.created * 1000))
        message = super().format(record)
        if self._as_json:
            return json.dumps({"time": time, "level": record.levelname, "logger": record.name, "message": message})
        return f"{time} {record.levelname} {message}"


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters out the traceback that Faust logs when Kafka refuses it. The worker says what the refusal means."""
    return not (record.exc_info and isinstance(record.exc_info[1], BrokerResponseError))


def log_alert(alert: Alert) -> None:
    logging.getLogger("longplay.alerts").warning("Alert %s (%s): %s", alert.kind, alert.severity, alert.message)


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json"))
    handler.addFilter(_is_worth_logging)
    logging.basicConfig(level=logging.ERROR, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("longplay").setLevel(logging.INFO)
    # This logger carries Faust's own messages, through our subclasses.
    logging.getLogger("longplay.agents.on_kafka.faust_app").setLevel(logging.ERROR)
    # While a broker is down these write errors many times a second. The worker says it once, and raises what is fatal.
    for name in "aiokafka", "kafka":
        logging.getLogger(name).setLevel(logging.CRITICAL)
