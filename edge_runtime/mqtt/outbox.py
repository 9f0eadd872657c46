"""The persistent list of a device's maps, and the queue of their unsent messages."""

import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import batched
from typing import NamedTuple

from edge_runtime.core.errors import InputError
from edge_runtime.io.database import Database
from edge_runtime.mqtt.control import MAX_LIST_LENGTH, Detail
from edge_runtime.mqtt.messages import Message, Priority

FORMAT_VERSION = 1
_SCHEMA = """
CREATE TABLE outbox (name TEXT NOT NULL, last_sequence INTEGER NOT NULL);
CREATE TABLE maps (sequence INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, bytes INTEGER NOT NULL, receipt INTEGER);
CREATE TABLE messages (
    number INTEGER PRIMARY KEY AUTOINCREMENT, sequence INTEGER, priority INTEGER NOT NULL,
    refusals INTEGER NOT NULL DEFAULT 0, topic TEXT NOT NULL, size INTEGER NOT NULL, payload BLOB NOT NULL);
CREATE INDEX sending_order ON messages (priority, refusals, number, sequence, size);
CREATE INDEX by_map ON messages (sequence, priority);
"""
_IS_QUEUED = "EXISTS (SELECT 1 FROM messages WHERE messages.sequence = maps.sequence)"
_BATCH_SIZE = 64
_RECEIPT_LEVELS = {"coarse": 1, "full": 2}


class QueuedMessage(NamedTuple):
    """A message with its row id in the outbox."""

    message_id: int
    message: Message


def read_format_version(database: Database) -> int:
    """Return the outbox's format version, or 0 if the database contains no outbox. Raise if it is too new."""
    version: int = database.fetch_scalar("PRAGMA user_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{database.path} has format {version} and this release reads {FORMAT_VERSION}; upgrade spadmap"
        )
    return version


def _generate_name() -> str:
    return secrets.token_hex(6)


class Outbox:
    """The map list and message queue in `database`.

    With `required_detail`, a map is delivered once a receipt for that detail has arrived. Without it, a map is
    delivered once the broker has accepted all its messages.
    """

    def __init__(self, database: Database, required_detail: Detail | None = None) -> None:
        self._database = database
        self._delivered_condition = (
            f"ifnull(receipt, 0) >= {_RECEIPT_LEVELS[required_detail]}" if required_detail else f"NOT {_IS_QUEUED}"
        )
        if not read_format_version(database):
            initial_rows = (
                f"INSERT INTO outbox VALUES ('{_generate_name()}', 0); PRAGMA user_version = {FORMAT_VERSION};"
            )
            with database.begin_transaction() as connection:
                connection.executescript(f"BEGIN; {_SCHEMA} {initial_rows} COMMIT;")
        self.name: str = database.fetch_scalar("SELECT name FROM outbox")

    @property
    def next_sequence(self) -> int:
        """The sequence number that the next map will get."""
        return int(self._database.fetch_scalar("SELECT last_sequence FROM outbox")) + 1

    def add_map(
        self,
        map_id: str,
        size_bytes: int,
        messages: Iterable[Message],
        on_transaction: Callable[[], None] = lambda: None,
    ) -> None:
        """List a map under `next_sequence` and queue its `messages`. `on_transaction` runs in that transaction."""
        sequence = self.next_sequence
        self._stage_messages(messages)
        with self._database.begin_transaction() as connection:
            # Only the newest preview is retained, so sending an older one would waste bandwidth.
            connection.execute("DELETE FROM messages WHERE priority = ? AND sequence IS NOT NULL", [Priority.PREVIEW])
            connection.execute("UPDATE messages SET sequence = ? WHERE sequence IS NULL", [sequence])
            connection.execute("INSERT INTO maps VALUES (?, ?, ?, NULL)", [sequence, map_id, size_bytes])
            connection.execute("UPDATE outbox SET last_sequence = ?", [sequence])
            on_transaction()

    def requeue_messages(self, sequence: int, messages: Iterable[Message]) -> None:
        """Queue `messages` for the listed map `sequence`."""
        self._stage_messages(messages)
        with self._database.begin_transaction(durable=False) as connection:
            connection.execute("UPDATE messages SET sequence = ? WHERE sequence IS NULL", [sequence])

    def _stage_messages(self, messages: Iterable[Message]) -> None:
        """Store `messages` without a sequence number, which hides them from the sender.

        They are written in batches, so that sending continues while a large map is tiled.
        """
        with self._database.begin_transaction(durable=False) as connection:
            connection.execute("DELETE FROM messages WHERE sequence IS NULL")
        for batch in batched(messages, _BATCH_SIZE, strict=False):
            with self._database.begin_transaction(durable=False) as connection:
                rows = [
                    (message.priority, message.topic, len(message.topic) + len(message.payload), message.payload)
                    for message in batch
                ]
                connection.executemany(
                    "INSERT INTO messages (priority, topic, size, payload) VALUES (?, ?, ?, ?)", rows
                )

    def get_next_message(
        self, priority: Priority, max_bytes: int, excluded_ids: Collection[int]
    ) -> QueuedMessage | None:
        """Return the next message of `priority` that is within `max_bytes` and not in `excluded_ids`.

        Messages are ordered by their refusal count, and then by age.
        """
        condition = "priority = ? AND sequence IS NOT NULL AND size <= ?"
        query = f"SELECT number FROM messages WHERE {condition} ORDER BY refusals, number LIMIT ?"
        with self._database.lock:
            candidates = self._database.fetch_all(query, priority, max_bytes, len(excluded_ids) + 1)
            message_id = next((message_id for (message_id,) in candidates if message_id not in excluded_ids), None)
            if message_id is None:
                return None
            rows = self._database.fetch_all("SELECT topic, payload FROM messages WHERE number = ?", message_id)
            topic, payload = rows[0]
        return QueuedMessage(message_id, Message(topic, payload, priority))

    def delete_messages(self, message_ids: Iterable[int]) -> None:
        """Remove the messages `message_ids` from the queue."""
        with self._database.begin_transaction(durable=False) as connection:
            connection.executemany(
                "DELETE FROM messages WHERE number = ?", [(message_id,) for message_id in message_ids]
            )

    def increment_refusals(self, message_id: int) -> None:
        """Count a refusal of `message_id`, which moves it behind the messages with fewer refusals."""
        with self._database.begin_transaction(durable=False) as connection:
            connection.execute("UPDATE messages SET refusals = refusals + 1 WHERE number = ?", [message_id])

    def record_receipt(self, sequences: Iterable[int], detail: Detail) -> None:
        """Record that the receiver has the maps `sequences` in `detail`. A receipt is never downgraded."""
        with self._database.begin_transaction(durable=False) as connection:
            rows = [(_RECEIPT_LEVELS[detail], sequence) for sequence in sequences]
            connection.executemany("UPDATE maps SET receipt = max(ifnull(receipt, 0), ?) WHERE sequence = ?", rows)

    @property
    def is_empty(self) -> bool:
        """Whether no message is queued or staged."""
        return self._database.fetch_scalar("SELECT 1 FROM messages LIMIT 1") is None

    def count_queued_messages(self, larger_than_bytes: int = 0) -> int:
        """Return the number of queued messages whose size exceeds `larger_than_bytes`."""
        return int(
            self._database.fetch_scalar(
                "SELECT count(*) FROM messages WHERE sequence IS NOT NULL AND size > ?", larger_than_bytes
            )
        )

    def get_queued_sequences(self, priority: Priority) -> set[int]:
        """Return the sequence numbers of the maps that have queued messages of `priority`."""
        query = "SELECT DISTINCT sequence FROM messages WHERE priority = ? AND sequence"
        return {sequence for (sequence,) in self._database.fetch_all(query, priority)}

    def find_map(self, sequence: int | None = None, map_id: str | None = None) -> tuple[int, str] | None:
        """Return (sequence, map_id) of the map with this `sequence` or `map_id`, or None if it is not listed."""
        rows = self._database.fetch_all("SELECT sequence, id FROM maps WHERE sequence = ? OR id = ?", sequence, map_id)
        return rows[0] if rows else None

    def get_sequence_ranges(self) -> tuple[tuple[int, int], ...]:
        """Return the oldest ranges of consecutive listed sequence numbers, as inclusive (first, last) pairs."""
        run_query = "SELECT sequence, sequence - row_number() OVER (ORDER BY sequence) AS run FROM maps"
        return tuple(
            self._database.fetch_all(
                f"SELECT min(sequence), max(sequence) FROM ({run_query}) GROUP BY run ORDER BY 1 LIMIT ?",
                MAX_LIST_LENGTH,
            )
        )

    def get_undelivered_sequences(self) -> list[int]:
        """Return the sequence numbers of the undelivered maps, in ascending order."""
        return [
            sequence
            for (sequence,) in self._database.fetch_all(
                f"SELECT sequence FROM maps WHERE NOT ({self._delivered_condition}) ORDER BY 1"
            )
        ]

    def count_unconfirmed_maps(self) -> int:
        """Return the number of listed maps for which no receipt has arrived."""
        return int(self._database.fetch_scalar("SELECT count(*) FROM maps WHERE receipt IS NULL"))

    def reset_name(self) -> None:
        """Take a new name and forget all receipts, which may have been meant for a copy of this outbox."""
        name = _generate_name()
        with self._database.begin_transaction() as connection:
            connection.execute("UPDATE outbox SET name = ?", [name])
            connection.execute("UPDATE maps SET receipt = NULL")
        self.name = name

    def get_total_map_bytes(self) -> int:
        """Return the total size of the listed maps' files."""
        return int(self._database.fetch_scalar("SELECT total(bytes) FROM maps"))

    def get_coarse_only_sequences(self) -> list[int]:
        """Return the oldest sequence numbers that have a receipt for coarse detail only."""
        query = "SELECT sequence FROM maps WHERE receipt = ? ORDER BY 1 LIMIT ?"
        return [sequence for (sequence,) in self._database.fetch_all(query, _RECEIPT_LEVELS["coarse"], MAX_LIST_LENGTH)]

    def get_map_ids(self) -> set[str]:
        """Return the ids of all listed maps."""
        return {map_id for (map_id,) in self._database.fetch_all("SELECT id FROM maps")}

    def get_undelivered_ids(self) -> set[str]:
        """Return the ids of the undelivered maps."""
        return {
            map_id
            for (map_id,) in self._database.fetch_all(f"SELECT id FROM maps WHERE NOT ({self._delivered_condition})")
        }

    def find_eviction_candidate(self) -> tuple[str, bool] | None:
        """Return (map_id, has_full_receipt) of the next delivered map to evict, or None.

        Maps with a receipt for full detail come first, and then the oldest.
        """
        condition = f"{self._delivered_condition} AND NOT {_IS_QUEUED}"
        query = f"SELECT id, receipt IS ? FROM maps WHERE {condition} ORDER BY 2 DESC, sequence"
        rows = self._database.fetch_all(f"{query} LIMIT 1", _RECEIPT_LEVELS["full"])
        return rows[0] if rows else None

    def delete_map(self, map_id: str) -> None:
        """Remove the map `map_id` and its queued messages."""
        with self._database.begin_transaction() as connection:
            connection.execute(
                "DELETE FROM messages WHERE sequence = (SELECT sequence FROM maps WHERE id = ?)", [map_id]
            )
            connection.execute("DELETE FROM maps WHERE id = ?", [map_id])
