"""Simulated readers against a real server on loopback: how fast answers are confirmed, and what survives SIGKILL.

python benchmarks/readers_load.py [--readers 200] [--answers 20] [--pause 1.0]
"""

import argparse
import asyncio
import json
import random
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from endosynth import readers
from endosynth.data.dataset import Dataset
from endosynth.data.phantom import write_phantom

TIMEOUT_SECONDS = 120


def create_phantom_study(directory: Path) -> Path:
    """100 images, from 256 px frames. Only their size matters here, so both classes are rendered."""
    real = write_phantom(directory / "real", patients=10, frames=17, size=256, seed=0)
    other = write_phantom(directory / "other", patients=10, frames=5, size=256, seed=1)
    info = other.info.model_copy(update={"trained_on": tuple(real.split("train").get_fingerprints())})
    Dataset.create(other.root, info, other.table.assign(origin="synthetic", source=""))
    return readers.create(real.root, directory / "study", synthetic=other.root, notes=True, use_test=True).path


class Connection:
    """A minimal HTTP/1.1 client. A full one would use more CPU time than the server."""

    def __init__(self, stream_reader: asyncio.StreamReader, stream_writer: asyncio.StreamWriter) -> None:
        self.stream_reader, self.stream_writer = stream_reader, stream_writer

    async def send_request(self, path: str, values: dict | None = None) -> bytes:
        body = json.dumps(values) if values else ""
        headers = f"{'POST' if values else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        self.stream_writer.write(f"{headers}\r\n\r\n{body}".encode())
        response = await self.stream_reader.readuntil(b"\r\n\r\n")
        if not response.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The server rejected a request: {response.splitlines()[0].decode()}")
        return await self.stream_reader.readexactly(int(re.search(rb"content-length: (\d+)", response)[1]))


async def read_until_killed(
    server: subprocess.Popen, port: int, invitation: str, reader_count: int, answers_per_reader: int, pause: float
) -> dict[str, float]:
    """Return the latency of each confirmed answer, by its unique note. Kill the server under full load."""
    confirmed: dict[str, float] = {}
    enrollment_barrier = asyncio.Barrier(reader_count)

    async def simulate_reader(number: int) -> None:
        rng = random.Random(number)
        connection = Connection(*await asyncio.open_connection("127.0.0.1", port))
        enrollment = {"consent": True, "role": "Other", "experience": "Under 5 years"}
        link = "/read/" + json.loads(await connection.send_request(invitation, enrollment))["token"]
        screens = json.loads(await connection.send_request(f"{link}/state"))["screens"]
        await connection.send_request(f"{link}/image/0/0")
        await enrollment_barrier.wait()
        with closing(connection.stream_writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            for screen in range(screens - 1):
                await connection.send_request(f"{link}/image/{screen + 1}/0")
                await asyncio.sleep(rng.uniform(0, 2 * pause))
                answer = {
                    "screen": screen,
                    "answers": [rng.choice(["real", "synthetic"])],
                    "note": f"{number}/{screen}",
                }
                send_time = time.perf_counter()
                await connection.send_request(f"{link}/answer", answer)
                confirmed[answer["note"]] = time.perf_counter() - send_time
                if len(confirmed) == reader_count * answers_per_reader:
                    server.kill()

    await asyncio.wait_for(asyncio.gather(*map(simulate_reader, range(reader_count))), TIMEOUT_SECONDS)
    return confirmed


def measure_load(study: Path, reader_count: int, answers_per_reader: int, pause: float) -> dict[str, float]:
    command = [sys.executable, "-m", "endosynth", "readers", "serve", str(study), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port, invitation = re.search(r":(\d+)(/join/\S+)", server.stderr.readline()).groups()
            confirmed = asyncio.run(
                read_until_killed(server, int(port), invitation, reader_count, answers_per_reader, pause)
            )
        finally:
            server.kill()
    with closing(sqlite3.connect(study / "answers.sqlite")) as database:
        stored = Counter(json.loads(content)["note"] for (content,) in database.execute("SELECT content FROM answers"))
    milliseconds = 1000 * np.array(list(confirmed.values()))
    return {
        "confirmed": len(confirmed),
        "median_ms": round(float(np.median(milliseconds)), 1),
        "p95_ms": round(float(np.percentile(milliseconds, 95)), 1),
        "within_100_ms": round(float((milliseconds <= 100).mean()), 4),
        "lost_after_kill": sum(note not in stored for note in confirmed),
        "stored_twice": sum(copy_count > 1 for copy_count in stored.values()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readers", type=int, default=200)
    parser.add_argument("--answers", type=int, default=20, help="the mean for each reader before the kill")
    parser.add_argument("--pause", type=float, default=1.0, help="mean reading time of an image, in seconds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(
            json.dumps(
                measure_load(
                    create_phantom_study(Path(temporary_directory)),
                    arguments.readers,
                    arguments.answers,
                    arguments.pause,
                )
            )
        )
