"""What a server's alerts say of the server."""

import json
import os
import socket
from unittest.mock import Mock

from harness.running import plan_of
from longplay.serving.server_alerts import ServerAlerts
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.outbox import Outbox


def test_an_alert_names_the_host_and_the_process_that_raised_it():
    kafka_thread = Mock()
    ServerAlerts(Topics(plan_of()), kafka_thread, Outbox(2**10)).report_stale(["p"], 0)
    _, outbox = kafka_thread.send.call_args.args
    [record] = outbox.waiting
    assert json.loads(record.value)["server"] == f"{socket.gethostname()} (process {os.getpid()})"
