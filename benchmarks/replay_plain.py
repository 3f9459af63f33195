"""The baseline: send an archive with boto3, without keys, order, rate limits or checks."""

import base64
import sys
from pathlib import Path

import boto3


def main(directory):
    kinesis, entries, size = boto3.client("kinesis"), [], 0
    for path in Path(directory).glob("orders/2*/*"):
        with path.open("rb", buffering=2**20) as lines:
            for number, line in enumerate(lines):
                if len(entries) == 500 or (entries and size + len(line) > 5 * 2**20):
                    kinesis.put_records(StreamName="target", Records=entries)
                    entries, size = [], 0
                entries.append({"Data": base64.b64decode(line), "PartitionKey": str(number)})
                size += len(line)
    kinesis.put_records(StreamName="target", Records=entries)


if __name__ == "__main__":
    main(sys.argv[1])
