"""A stream to write to, which may be in another account or region."""

from dataclasses import dataclass, field, replace
from typing import Any

lazy from botocore.session import Session

from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.runtime.aws import Aws, translate_aws_errors


@dataclass(frozen=True)
class Target:
    """`name` may be an ARN, whose region then applies. With `role_arn`, the identity of `aws` assumes that role."""

    name: str
    aws: Aws = field(default_factory=Aws)
    role_arn: str | None = None

    @property
    def stream(self) -> StreamIdentifier:
        return StreamIdentifier.parse(self.name)

    def create_session(self) -> Any:
        """Return a botocore session with the target's region and identity."""
        return self.stream.apply_region(self.aws).create_session(self.role_arn)

    def connect(self, session: Any = None, **config: Any) -> Any:
        """Return a Kinesis client. `config` holds options of botocore's Config."""
        return self.aws.create_client("kinesis", session=session or self.create_session(), **config)


def replace_profile(aws: Aws, profile: str) -> Aws:
    """Return `aws` with another `profile`, and with that profile's region if it names one."""
    with translate_aws_errors("Cannot set up AWS access"):
        region = Session(profile=profile).get_scoped_config().get("region")
    return replace(aws, profile=profile, region=region or aws.region)
