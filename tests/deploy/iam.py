"""A minimal model of IAM: the permissions that a call requires, and those that a policy grants.

A permission is an (action, resource) pair. In a granted one the resource is a pattern.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from string import Template
from xml.etree import ElementTree

from kinesis_vcr.emulator.kinesis import ACCOUNT
from kinesis_vcr.emulator.process import REGION
from kinesis_vcr.emulator.protocol import decode_token
from tests.support.proxy import Proxy, Reply, make_error_reply

POLICY_DIRECTORY = Path(__file__).parents[2] / "deploy/iam"


def read_policy(name, **variables):
    """Return the statements of the policy `name`, with `variables` substituted as by `envsubst`."""
    template = Template((POLICY_DIRECTORY / f"{name}.json").read_text())
    return json.loads(template.substitute(AWS_REGION=REGION, ACCOUNT=ACCOUNT, **variables))["Statement"]


def list_grants(statements):
    """Return the permissions that `statements` grant. CloudWatch has no resources, so its namespace is used."""
    grants = set()
    for statement in statements:
        assert statement["Effect"] == "Allow"
        patterns = statement["Resource"]
        if "Condition" in statement:
            patterns = [statement["Condition"]["StringEquals"]["cloudwatch:namespace"]]
        grants.update((action, pattern) for action in statement["Action"] for pattern in patterns)
    return grants


def find_denied_permissions(permissions, grants):
    """Return those of `permissions` that none of `grants` allows."""
    return {
        (action, resource)
        for action, resource in permissions
        if not any(action == granted_action and fnmatchcase(resource, pattern) for granted_action, pattern in grants)
    }


def list_required_permissions(call):
    """Return the permissions that AWS checks for `call`."""
    match call.service:
        case "s3":
            return _list_s3_permissions(call)
        case "kinesis":
            return _list_kinesis_permissions(call)
        case "dynamodb":
            return _list_dynamodb_permissions(call)
        case "glue":
            return [(f"glue:{call.target}", "*")]
        case "sts":
            return [(f"sts:{call.parameters['Action']}", call.parameters["RoleArn"])]
        case "monitoring":
            return [(f"cloudwatch:{call.parameters['Action']}", call.parameters["Namespace"])]
    raise AssertionError(f"unexpected service {call.service}")


def _list_s3_permissions(call):
    bucket_arn = f"arn:aws:s3:::{call.bucket}"
    if call.key:
        assert call.parameters.keys() <= {"x-id"}, call
        action = {"GET": "GetObject", "HEAD": "GetObject", "PUT": "PutObject", "DELETE": "DeleteObject"}[call.method]
        return [(f"s3:{action}", f"{bucket_arn}/{call.key}")]
    if "delete" in call.parameters:
        keys = ElementTree.fromstring(call.body).iterfind(".//{*}Key")
        return [("s3:DeleteObject", f"{bucket_arn}/{key.text}") for key in keys]
    if "versions" in call.parameters:
        return [("s3:ListBucketVersions", bucket_arn)]
    assert call.method == "HEAD" or call.parameters.get("list-type") == "2", call
    return [("s3:ListBucket", bucket_arn)]


def _list_kinesis_permissions(call):
    parameters = call.parameters
    if token := parameters.get("ShardIterator") or parameters.get("NextToken"):
        parameters = decode_token(token)
    stream_name = parameters.get("StreamName")
    resource = parameters.get("StreamARN") or f"arn:aws:kinesis:{REGION}:{ACCOUNT}:stream/{stream_name}"
    if "ConsumerName" in parameters and call.target != "RegisterStreamConsumer":
        resource += f"/consumer/{parameters['ConsumerName']}"  # without the creation time that a consumer's ARN has
    return [(f"kinesis:{call.target}", parameters.get("ConsumerARN", resource))]


def _list_dynamodb_permissions(call):
    def format_arn(parameters):
        index_path = f"/index/{parameters['IndexName']}" if "IndexName" in parameters else ""
        return f"arn:aws:dynamodb:{REGION}:{ACCOUNT}:table/{parameters['TableName']}{index_path}"

    if call.target == "TransactWriteItems":
        writes = [write for item in call.parameters["TransactItems"] for write in item.items()]
        return [(f"dynamodb:{verb}Item", format_arn(parameters)) for verb, parameters in writes]
    return [(f"dynamodb:{call.target}", format_arn(call.parameters))]


class AuditProxy(Proxy):
    """Records each call on its way to the local AWS."""

    def __init__(self, upstream):
        super().__init__(upstream, self._record_call)
        self.calls = []

    @property
    def required_permissions(self):
        return {permission for call in self.calls for permission in list_required_permissions(call)}

    @property
    def environment(self):
        return {"AWS_ENDPOINT_URL": self.endpoint}

    async def _record_call(self, call, forward):
        self.calls.append(call)
        if call.service == "glue":
            return make_error_reply(call, 400, "EntityNotFoundException")
        if call.service == "monitoring":
            return Reply(200, [("content-type", "text/xml")], b"<PutMetricDataResponse/>")
        return await forward()
