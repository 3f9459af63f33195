"""A cheap Kinesis and S3 on loopback that keep the services' limits and fail on request.

    with FakeAws(latency=0.02, entry_failure_rate=0.05, shuffle=True) as aws:  # every keyword: settings.py
        aws.create_stream("target", shards=4)
        aws.reshard("target", 8, after_records=1000)
        aws.fail_next("PutRecords", "AccessDeniedException", after=10)
        run("kinesis-vcr", "play", "2h", "--target-stream", "target", env=aws.environment)
        aws.configure(entry_failure_rate=0)  # at any time
        [(record.key, record.data) for record in aws.list_stored_records("target")]
        aws.get_counters().throttled

    with FakeAws(buckets={"archive": directory}, s3_latency=0.02) as aws:  # the directory is s3://archive
        aws.create_stream("source", shards=2)
        aws.load_records("source", [("key", b"data", arrival_millis)])
        aws.create_client("kinesis").split_shard(...)  # the rest of the API, as in the local AWS

`aws.build_child_environment()` is a whole environment for a subprocess. Tests have the fixture `fake_aws`, which is
started and set in the environment. There is no DynamoDB or STS: take those from the local AWS, and point
AWS_ENDPOINT_URL_KINESIS or AWS_ENDPOINT_URL_S3 at `aws.endpoint`.
"""

from contextlib import closing
from http.client import HTTPConnection

import msgspec

from kinesis_vcr.emulator.process import EndpointProcess
from tests.support.fake_aws.settings import CONTROL_PATH, DROP_REPLY, DROP_REQUEST, Counters, Stored

__all__ = ["DROP_REPLY", "DROP_REQUEST", "FakeAws"]


class FakeAws(EndpointProcess):
    def __init__(self, **settings):
        super().__init__("tests.support.fake_aws.server")
        self._first_settings = settings

    def __enter__(self):
        super().__enter__()
        try:
            self.configure(**self._first_settings)
        except BaseException:
            self.__exit__()
            raise
        return self

    def configure(self, **settings):
        """Change the settings that are named, and keep the others."""
        self._send_command("configure", changes=settings)

    def fail_next(self, action, error, times=1, after=0):
        """Let `after` calls of a Kinesis or S3 action pass, then fail `times` of them.

        `error` is an error code, DROP_REQUEST or DROP_REPLY.
        """
        self._send_command("fail_next", action=action, error=error, times=times, after=after)

    def create_stream(self, name, shards=1, *, auto=False, max_record_kib=1024, retention_hours=24, age_hours=48):
        """Create a stream that is already `age_hours` old, and return its ARN. `auto` has it ignore keys."""
        options = {"auto": auto, "max_record_kib": max_record_kib, "retention_hours": retention_hours}
        return self._send_command("create_stream", name=name, shards=shards, age_hours=age_hours, **options)

    def reshard(self, stream, shards, after_records=0):
        """Split and merge to `shards` equal shards, once the stream has accepted `after_records` more records."""
        self._send_command("reshard", name=stream, shards=shards, after_records=after_records)

    def load_records(self, stream, records, shard_id=None):
        """Add (key, data, arrival in epoch milliseconds) records, past all limits, by key or to one shard."""
        self._send_command("load_records", name=stream, records=list(records), shard_id=shard_id)

    def load_synthetic_records(
        self, stream, per_shard, *, size=1000, per_second=1000, keys=100, start=None, headers=(b"",)
    ):
        """Fill each open shard with records that are made as they are read, and return their (start, end) times.

        They take no memory, and the shards take no writes afterwards. Each shard cycles through `keys` keys of its
        own and through payloads of `size` bytes that begin with `headers`. Without `start`, they end now.
        """
        shape = {"size": size, "per_second": per_second, "keys": keys, "start": start, "headers": headers}
        return tuple(self._send_command("load_synthetic_records", name=stream, count=per_shard, **shape))

    def list_stored_records(self, stream):
        """Return the records that puts have stored, as `Stored`, in the order in which they were accepted."""
        return msgspec.convert(self._send_command("list_stored_records", name=stream), list[Stored])

    def get_counters(self, *, reset=False):
        """Return the `Counters` of all streams and buckets since the start or the last reset."""
        return msgspec.convert(self._send_command("get_counters", reset=reset), Counters)

    def _send_command(self, command, **arguments):
        with closing(HTTPConnection(self.endpoint.removeprefix("http://"))) as connection:
            connection.request("POST", CONTROL_PATH + command, msgspec.msgpack.encode(arguments, enc_hook=str))
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise ValueError(f"{command}: {body.decode()}")
        return msgspec.msgpack.decode(body)
