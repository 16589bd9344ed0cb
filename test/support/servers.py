"""Servers on this machine's loopback, for tests."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from extra import serve
from minigrad import Context, Device


class Remote:
    def __init__(self, port, key=None):
        self.port, self.headers = port, {"Authorization": f"Bearer {key}"} if key else {}
        url = f"http://127.0.0.1:{port}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)  # through no proxy
        self.client = openai.OpenAI(
            base_url=url, api_key=key or "none", max_retries=0, http_client=direct
        )

    def open(self, path, body=None, headers=None):
        """Sends a request, and gives the connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or self.headers)
        return connection

    def ask(self, path, body=None, headers=None):
        with contextlib.closing(self.open(path, body, headers)) as connection:
            response = connection.getresponse()
            data = response.read().decode()
        return response.status, json.loads(data) if data.startswith("{") else data

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {
            "".join([each.name.removeprefix("minigrad_"), *each.labels.values()]): each.value
            for family in families
            for each in family.samples
        }

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 60
        while not wanted.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, {name: found.get(name) for name in wanted}
            time.sleep(0.01)


@contextlib.contextmanager
def in_a_thread(service, key=None):
    """It does not warm up: a test compiles only what it uses."""
    service.warm_up, server, device = lambda: None, serve.Server(service, key), Device.DEFAULT

    def run():
        with Context(DEV=device):
            server.run(listener)

    with serve.listen("127.0.0.1", 0) as listener:
        port, thread = listener.getsockname()[1], threading.Thread(target=run)
        thread.start()
        try:
            assert server.ready.wait(60)
            yield Remote(port, key)
        finally:
            server.stop()
            thread.join()


@contextlib.contextmanager
def in_a_process(*words, key=None, launcher=()):
    """`minigrad serve`, which must end well at Ctrl-C."""
    command = [*launcher, sys.executable, "-m", "extra.cli", "serve", *words, "--port", 0]
    command += ["--api-key", key] if key else []
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            yield Remote(int(re.fullmatch(r"ready at http://127.0.0.1:(\d+)/v1\n", line)[1]), key)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.terminate()
