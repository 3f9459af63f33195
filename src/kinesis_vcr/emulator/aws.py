"""Kinesis, S3, DynamoDB and STS on loopback, with no account. Nothing outlasts the `with` block.

with LocalAws() as aws:
    aws.create_client("kinesis").create_stream(StreamName="orders", ShardCount=2)
    subprocess.run(["kinesis-vcr", "status", ...], env=aws.build_child_environment())
    print(aws.endpoint, aws.environment)  # the variables to export
"""

from kinesis_vcr.emulator.process import EndpointProcess


class LocalAws(EndpointProcess):
    def __init__(self) -> None:
        super().__init__("kinesis_vcr.emulator.server")
