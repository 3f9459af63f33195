"""What can be set on the fake AWS, and what it reports.

aws.configure(limits=False, denied=["GetRecords"])
busiest = max(shard.accepted for shard in aws.get_counters().shards["target"].values())
"""

from msgspec import Struct, field

CONTROL_PATH = "/_control/"
DROP_REQUEST = "drop-request"  # close the connection, having done nothing
DROP_REPLY = "drop-reply"  # do the work, then close the connection without a reply


class Settings(Struct, forbid_unknown_fields=True):
    seed: int = 0
    denied: list[str] = field(default_factory=list)  # Kinesis and S3 actions that fail with AccessDenied

    latency: float = 0  # seconds that a Kinesis call takes; it has its effect halfway
    jitter: float = 0  # up to this much longer before the effect, so that calls overtake each other
    limits: bool = True  # each shard's write and read rates
    shards_per_page: int = 1000  # at most; a listing of several shards always takes at least two pages

    store: bool = True  # False counts records and keeps none
    shuffle: bool = False  # apply each call's entries in a random order
    competing_share: float = 0  # of each shard's write rate, taken by other producers
    entry_failure_rate: float = 0  # InternalFailure
    call_failure_rate: float = 0  # of puts and GetRecords: an error that is worth a retry
    drop_rate: float = 0  # of the same calls: DROP_REQUEST

    empty_page_span_ms: int = 2 * 3_600_000  # how much of a period without records one empty GetRecords page crosses
    read_throttle_interval: int = 20  # with `limits`, every Nth GetRecords of a shard is throttled; 0 for none
    empty_pages: int = 0  # before each GetRecords page that has records
    records_per_page: int = 10_000
    iterator_lifetime: float = 300
    subscription_seconds: float = 300
    takeover_seconds: float = 5  # before which a second subscription to a shard is refused
    failing_shards: dict[str, str] = field(default_factory=dict)  # shard ID: error code, for reads and put entries

    buckets: dict[str, str] = field(default_factory=dict)  # name: directory
    s3_latency: float = 0
    keys_per_page: int = 1000
    discard_bodies_over: int | None = None  # larger uploads keep their name and size, and read as zeros
    # Key prefix: class. GLACIER and DEEP_ARCHIVE cannot be read unless restored; nor can INTELLIGENT_TIERING,
    # which stands for its archive tiers and, as in S3, shows that only in a HEAD response.
    storage_classes: dict[str, str] = field(default_factory=dict)
    restored: list[str] = field(default_factory=list)  # key prefixes


class ShardCounters(Struct):
    accepted: int = 0
    accepted_bytes: int = 0  # keys included
    throttled: int = 0
    per_second: dict[int, list[int]] = field(default_factory=dict)  # epoch second: [records, bytes] accepted
    records_read: int = 0
    bytes_read: int = 0
    reads_throttled: int = 0


class Counters(Struct):
    calls: dict[str, int] = field(default_factory=dict)  # by Kinesis or S3 action, failed ones included
    errors: dict[str, int] = field(default_factory=dict)  # whole calls that failed, by code
    callers: set[str] = field(default_factory=set)  # "ACCESS_KEY/REGION/SERVICE" of the signatures
    most_in_flight: int = 0
    failed_entries: int = 0  # for any reason but throttling
    first_put: float | None = None  # epoch seconds
    last_put: float | None = None
    shards: dict[str, dict[str, ShardCounters]] = field(default_factory=dict)  # by stream, then shard ID
    s3_bytes_read: int = 0
    s3_bytes_written: int = 0

    @property
    def accepted(self):
        return self.total("accepted")

    @property
    def throttled(self):
        return self.total("throttled")

    def total(self, name):
        """Sum a field of `ShardCounters` over all shards."""
        return sum(getattr(shard, name) for shards in self.shards.values() for shard in shards.values())


class Stored(Struct, array_like=True):
    shard_id: str
    sequence_number: str
    key: str | None
    data: bytes
    arrival: int  # epoch milliseconds
    explicit_hash_key: str | None
