"""A stream's name or ARN."""

import re
from dataclasses import dataclass, replace

from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError

_NAME_OR_ARN = re.compile(
    r"(?:arn:[a-z-]+:kinesis:(?P<region>[a-z0-9-]+):(?P<account>[0-9]{12}):stream/)?(?P<name>[A-Za-z0-9_.-]{1,128})"
)


@dataclass(frozen=True)
class StreamIdentifier:
    name: str
    arn: str | None = None
    region: str | None = None
    account: str | None = None

    @classmethod
    def parse(cls, text: str) -> StreamIdentifier:
        match = _NAME_OR_ARN.fullmatch(text.strip())
        if not match:
            raise UsageError(
                f"{text[:200]!r} is not a stream name. Give 1 to 128 letters, digits, '_', '.' or '-', "
                "or an ARN such as arn:aws:kinesis:us-east-1:123456789012:stream/orders."
            )
        return cls(match["name"], match[0] if match["region"] else None, match["region"], match["account"])

    def __str__(self) -> str:
        return self.arn or self.name

    @property
    def request_parameters(self) -> dict[str, str]:
        """The parameter that identifies the stream in a request. A name is resolved in the caller's account."""
        return {"StreamARN": self.arn} if self.arn else {"StreamName": self.name}

    def apply_region(self, aws: Aws) -> Aws:
        return replace(aws, region=self.region) if self.region else aws
