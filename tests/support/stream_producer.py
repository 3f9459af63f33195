"""Write records to a stream of the local AWS, and keep what an archive of it must hold."""

from kinesis_vcr.kinesis.kpl import pack_aggregate
from kinesis_vcr.record.kcl.lease_table import LeaseTable, get_default_table_name


class StreamProducer:
    """`sent` has the (shard ID, partition key, payload) of each user record, in order."""

    def __init__(self, aws, stream):
        self.kinesis, self.stream, self.sent = aws.create_client("kinesis"), stream, []
        self.lease_table = LeaseTable(aws.create_client("dynamodb"), get_default_table_name(stream))

    def put_record(self, key, payload):
        """Return the record's sequence number."""
        response = self.kinesis.put_record(StreamName=self.stream, PartitionKey=key, Data=payload)
        self.sent.append((response["ShardId"], key, payload))
        return response["SequenceNumber"]

    def put_aggregate(self, user_records):
        response = self.kinesis.put_record(StreamName=self.stream, PartitionKey="a", Data=pack_aggregate(user_records))
        self.sent += [(response["ShardId"], record.key, record.data) for record in user_records]

    def put_records(self, count):
        for number in range(count):
            self.put_record(f"key-{number % 7}", b"%d" % len(self.sent))

    def read_leases(self):
        return self.lease_table.read_leases()


def sort_by_key(records):
    """Sort (shard ID, partition key, payload) tuples by key alone, which keeps each key's order."""
    return sorted(records, key=lambda record: record[1])
