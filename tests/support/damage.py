"""Runs a command on truncated and corrupted files, under memory and time limits. test_damage.py starts it."""

import json
import random
import resource
import signal
import sys
from collections import Counter
from pathlib import Path

from edge_runtime.core.errors import SpadmapError
from edge_runtime.mqtt.topics import MapTopic
from edge_runtime.receiver.assembler import Assembler
from tests.support.commands import invoke_cli

MEMORY_HEADROOM_BYTES = 1_500_000_000
ATTEMPT_TIMEOUT_SECONDS = 60


def corrupt_bytes(content, rng):
    """Return `content` truncated or with bytes overwritten, mostly near its ends, where headers are."""
    if rng.random() < 0.25:
        return content[: rng.randrange(len(content))]
    corrupted = bytearray(content)
    for _ in range(rng.choice([1, 1, 3, 20])):
        position = rng.randrange(min(rng.choice([250, 3000, len(content)]), len(content))) * rng.choice([1, 1, -1])
        corrupted[position] = rng.choice([0, 0x7F, 0xFF, ord("9"), rng.randrange(256)])
    return bytes(corrupted)


def try_command(arguments):
    """Return whether the command succeeds. Assert that a failure is reported as one error message."""
    result = invoke_cli(arguments, {})
    assert result.exit_code == 0 or (result.exit_code == 1 and result.stderr.count("Error: ") == 1), result.output
    return result.exit_code == 0


def try_receive_map(message_directory, output_directory):
    """Return whether the messages in `message_directory` assemble into a map."""
    assembler = Assembler(output_directory)
    received_map = None
    try:
        for topic, name in json.loads((message_directory / "topics.json").read_text()):
            for map_copy in assembler.store_message(
                MapTopic.from_topic(topic), (message_directory / name).read_bytes()
            ):
                received_map = assembler.assemble_map(map_copy)
    except SpadmapError:
        return False
    return received_map is not None


def main(target_path, round_count, *arguments):
    """Corrupt `target_path` `round_count` times, and print how often it was accepted and refused, as JSON.

    `arguments` are the command that reads the file. Without them, the file is an MQTT message of a map.
    """
    path = Path(target_path)
    rng = random.Random(0)
    outcomes = Counter()
    original_content = path.read_bytes()

    def try_input(label):
        return try_command(arguments) if arguments else try_receive_map(path.parent, path.parent / f"inbox{label}")

    assert try_input("original")
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_HEADROOM_BYTES,) * 2)
    for round_index in range(int(round_count)):
        path.write_bytes(corrupt_bytes(original_content, rng))
        signal.alarm(ATTEMPT_TIMEOUT_SECONDS)
        outcomes["accepted" if try_input(round_index) else "refused"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
