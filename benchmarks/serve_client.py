"""The serving benchmark's clients, in a process of their own. Each streams one reply.

Standard input has a line of JSON: the port, and the requests. Standard output gets the seconds
that they took together, and each one's text.
"""

from __future__ import annotations

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def ask(port: int, prompt: list[int], count: int) -> str:
    body = {"prompt": prompt, "max_tokens": count, "stream": True, "ignore_eos": True}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    if (response := connection.getresponse()).status != 200:
        raise RuntimeError(response.read().decode())
    events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    return "".join(each["choices"][0]["text"] for each in events)


def main() -> None:
    port, requests = json.loads(sys.stdin.readline())
    with ThreadPoolExecutor(len(requests)) as pool:
        start = time.perf_counter()
        texts = list(pool.map(lambda request: ask(port, *request), requests))
        print(json.dumps([time.perf_counter() - start, texts]))


if __name__ == "__main__":
    main()
