"""`Archive`: the objects of one stream in a store."""

from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import lru_cache
from os import PathLike, fspath
from typing import Any

from kinesis_vcr.archive.format.keys import (
    FORMAT_MARKER_DIRECTORY,
    ChunkDescriptor,
    KeyLayout,
    parse_dates,
    parse_index_key,
    parse_segment_key,
)
from kinesis_vcr.archive.format.shard_metadata import CHILD_MARKER_PREFIX, MANIFEST, SNAPSHOT, START, ShardMetadata
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.prefetch import map_with_prefetch
from kinesis_vcr.storage.store import ObjectMissingError, StoredObject, open_store

#: Exclusive bounds on the names to list; ("", None) lists all.
NameRange = tuple[str, str | None]

_MAX_NAMED_STREAMS = 10


class EmptyArchiveError(VcrError):
    """The location has no object of the stream, which usually means that one of the two is misspelt."""


class Archive:
    def __init__(self, location: str, stream: str, aws: Aws | None = None) -> None:
        self._aws = aws or Aws()
        self.store = open_store(location, self._aws)
        self.layout = KeyLayout(stream)

    def __reduce__(self) -> tuple[Any, ...]:
        """Connections cannot be pickled, so each worker process opens the store itself, once."""
        return _open_cached_archive, (self.store.get_url(), self.layout.stream, self._aws)

    def __str__(self) -> str:
        return self.store.get_url(self.layout.stream)

    def map_concurrently[Item, Result](self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`, with as many concurrent calls as hide the store's latency."""
        return map_with_prefetch(call, items, self.store.prefetch_depth)

    def list_chunk_dates(self) -> list[date]:
        """Return the sorted dates on which chunks were written."""
        return parse_dates(self.store.list_prefixes(self.layout.root))

    def list_index_dates(self) -> list[date]:
        """Return the sorted arrival dates that have indexes."""
        return parse_dates(self.store.list_prefixes(self.layout.get_index_prefix()))

    def list_segment_dates(self) -> list[date]:
        """Return the sorted arrival dates that have segments."""
        return parse_dates(self.store.list_prefixes(self.layout.get_segment_prefix()))

    def list_indexes(
        self, day: date, shard_id: str | None = None, names: NameRange = ("", None)
    ) -> dict[ChunkDescriptor, StoredObject]:
        """Return the indexes of the arrival date `day`, of one shard or of all."""
        objects = self.store.list_objects(self.layout.get_index_prefix(day, shard_id), *names)
        return {descriptor: stored for stored in objects if (descriptor := parse_index_key(stored.key))}

    def list_segments(
        self, day: date, shard_id: str | None = None, names: NameRange = ("", None)
    ) -> dict[ChunkDescriptor, StoredObject]:
        """Return the segments of the arrival date `day`, of one shard or of all."""
        # One listing can miss both a segment that is deleted during it and the segment that replaces it. At the end
        # of a chain, no gap would show that.
        prefix = self.layout.get_segment_prefix(day, shard_id)
        objects = [*self.store.list_objects(prefix, *names), *self.store.list_objects(prefix, *names)]
        return {descriptor: stored for stored in objects if (descriptor := parse_segment_key(stored.key))}

    def read_shard_metadata(self, shard_id: str | None = None) -> dict[str, ShardMetadata]:
        """Return the metadata of `shard_id`, or of all shards, by shard ID. A shard without documents is left out."""
        objects = self.store.list_objects(self.layout.get_metadata_prefix(shard_id))
        keys = [stored.key for stored in objects if stored.key.count("/") == 3]
        marker_keys = {key for key in keys if f"/{CHILD_MARKER_PREFIX}" in key}
        # A snapshot is needed only if the documents that it copies have expired.
        redundant_keys = {key.removesuffix(START) + SNAPSHOT for key in keys if key.endswith(f"/{START}")}
        document_keys = sorted(set(keys) - marker_keys - redundant_keys)
        contents: dict[str, dict[str, bytes]] = {}
        for key, content in zip(document_keys, self.map_concurrently(self.read_if_present, document_keys), strict=True):
            if content is not None:
                contents.setdefault(key.split("/")[2], {})[key] = content
        for key in marker_keys:
            contents.get(key.split("/")[2], {})[key] = b""
        # Parsing the format marker checks its version.
        shards = {owner_id: ShardMetadata.parse(owner_id, documents) for owner_id, documents in contents.items()}
        shards.pop(FORMAT_MARKER_DIRECTORY, None)
        return shards

    def has_manifest(self) -> bool:
        return self.store.get_object_info(self.layout.root + MANIFEST) is not None

    def read_if_present(self, key: str) -> bytes | None:
        try:
            return self.store.read(key)
        except ObjectMissingError:
            return None

    def describe_extent(self) -> str:
        """Return a sentence on the first and the last record's time, for a user whose window was empty."""
        chunk_dates, index_dates, segment_dates = (
            self.list_chunk_dates(),
            self.list_index_dates(),
            self.list_segment_dates(),
        )
        all_dates = sorted(chunk_dates + segment_dates)
        if not all_dates:
            return f"{self} holds no records."
        first, last = str(all_dates[0]), str(all_dates[-1])
        if arrival_dates := sorted(index_dates + segment_dates):
            oldest, newest = (
                [*self.list_indexes(day), *self.list_segments(day)] for day in (arrival_dates[0], arrival_dates[-1])
            )
            if oldest and arrival_dates[0] <= all_dates[0]:
                first = format_time(min(descriptor.min_arrival_ms for descriptor in oldest))
            if any(descriptor.written_date >= all_dates[-1] for descriptor in newest):
                last = format_time(max(descriptor.max_arrival_ms for descriptor in newest))
        return f"{self} covers {first} through {last}."

    def build_empty_error(self) -> EmptyArchiveError:
        """Return the error for a location without objects of this stream, with the most likely cause."""
        location, names = self.store.get_url(), self.store.list_prefixes("")
        if is_stream_prefix(names):
            parent, _, stream = location.rstrip("/").rpartition("/")
            hint = f"That is the prefix of one stream: pass --archive {parent} --source-stream {stream}."
        elif names:
            hint = f"It holds: {', '.join(map(repr, names[:_MAX_NAMED_STREAMS]))}. Check --source-stream."
        else:
            hint = "It is empty or does not exist. Check --archive, and that the recorder has started."
        return EmptyArchiveError(f"{location} holds no records of the stream {self.layout.stream!r}. {hint}")


def is_stream_prefix(child_names: list[str]) -> bool:
    """Return whether a prefix with these `child_names` directly under it holds one stream's objects."""
    return "shards" in child_names or bool(parse_dates(child_names))


def open_archive(location: str | PathLike[str], stream: str, aws: Aws | None = None) -> Archive:
    """`location` is s3://bucket/prefix or a directory, and `stream` is a name or an ARN. No request is made."""
    identifier = StreamIdentifier.parse(stream)
    return Archive(fspath(location), identifier.name, identifier.apply_region(aws or Aws()))


@lru_cache(maxsize=8)
def _open_cached_archive(location: str, stream: str, aws: Aws) -> Archive:
    return Archive(location, stream, aws)
