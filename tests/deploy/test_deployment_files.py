"""What can be checked of the systemd units, the image and the ECS template without systemd, Docker or AWS."""

import re
import subprocess
from pathlib import Path

import pytest
from cfnlint.decode import cfn_yaml

from kinesis_vcr.cli.main import kinesis_vcr
from kinesis_vcr.emulator.kinesis import ACCOUNT
from kinesis_vcr.emulator.process import REGION
from kinesis_vcr.record.kcl.properties import read_default_properties
from tests.deploy.iam import list_grants, read_policy
from tests.support.commands import run

PROJECT = Path(__file__).parents[2]
DEPLOY = PROJECT / "deploy"
TEMPLATE = DEPLOY / "ecs.yaml"
SERVICES = sorted(DEPLOY.glob("systemd/*.service"))
RECORDER_SERVICE = DEPLOY / "systemd/kinesis-vcr@.service"
POLICY_VARIABLES = {"STREAM": "s", "BUCKET": "b", "PREFIX": "p/", "LEASE_TABLE": "kinesis-recorder-s"}


def resolve_template(*true_conditions, **parameters):
    """Return the properties of each resource, for the stream s in s3://b/p/."""
    template = cfn_yaml.load(str(TEMPLATE))
    values = {name: parameter.get("Default") for name, parameter in template["Parameters"].items()}
    values |= {"AWS::Partition": "aws", "AWS::Region": REGION, "AWS::AccountId": ACCOUNT}
    values |= {"StreamName": "s", "BucketName": "b", "Prefix": "p/", **parameters}

    def resolve_node(node):
        match node:
            case {"Ref": name}:
                return values.get(name)
            case {"Fn::Sub": text}:
                return re.sub(r"\$\{(.*?)\}", lambda match: values.get(match[1]) or match[0], text)
            case {"Fn::If": [condition, if_true, if_false]}:
                return resolve_node(if_true if condition in true_conditions else if_false)
            case dict():
                return {key: resolve_node(value) for key, value in node.items()}
            case list():
                return [value for value in map(resolve_node, node) if value is not None]
        return node

    return {name: resolve_node(resource.get("Properties")) for name, resource in template["Resources"].items()}


def list_role_grants(role):
    return list_grants(statement for policy in role["Policies"] for statement in policy["PolicyDocument"]["Statement"])


def list_policy_grants(*names):
    return list_grants(statement for name in names for statement in read_policy(name, **POLICY_VARIABLES))


def parse_command_line(arguments):
    """Parse `arguments` as kinesis-vcr would, and return the command and its values."""
    command = kinesis_vcr.get_command(None, arguments[0])
    return command, command.make_context(arguments[0], arguments[1:]).params


def run_systemd_analyze(*arguments):
    result = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_units_are_valid_and_hardened():
    # An unknown setting is only a warning.
    assert "kinesis-vcr" not in run_systemd_analyze("verify", *SERVICES, *DEPLOY.glob("systemd/*.timer")).stderr
    run_systemd_analyze("security", "--offline=true", "--threshold=15", *SERVICES)


@pytest.mark.parametrize("service", SERVICES, ids=lambda path: path.stem)
def test_each_service_has_a_valid_command_and_the_recorder_s_sandbox(service):
    sandbox = re.search(r"^User=.*(?=\n\[Install\])", RECORDER_SERVICE.read_text(), re.MULTILINE | re.DOTALL)[0]

    assert sandbox in service.read_text()
    parse_command_line(re.search(r"^ExecStart=.* kinesis-vcr (.*)", service.read_text(), re.MULTILINE)[1].split())


def test_the_template_passes_cfn_lint():
    assert run("cfn-lint", TEMPLATE).stdout == ""


@pytest.mark.parametrize(
    ("conditions", "policies"),
    [
        (["UsesKcl"], ["record", "status"]),
        (["UsesKcl", "UsesFanOut"], ["record", "record-fanout"]),
        ([], ["record-direct"]),
    ],
)
def test_the_task_role_equals_the_recorder_s_policies(conditions, policies):
    assert list_role_grants(resolve_template(*conditions)["TaskRole"]) == list_policy_grants(*policies)


def test_the_compaction_role_equals_its_policy():
    assert list_role_grants(resolve_template()["CompactionRole"]) == list_policy_grants("compact")


@pytest.mark.parametrize("parameters", [{}, {"Sse": "aws:kms", "RequestPayer": "requester"}])
def test_each_container_s_variables_are_accepted_by_its_command(monkeypatch, parameters):
    resources = resolve_template(**parameters)

    for container in resources["Task"]["ContainerDefinitions"] + resources["CompactionTask"]["ContainerDefinitions"]:
        variables = {entry["Name"]: entry["Value"] for entry in container["Environment"]}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        command, values = parse_command_line(["status"] if container["Name"] == "status" else container["Command"])
        assert variables.keys() <= {option.envvar for option in command.params}
        assert (values["sse"], values["request_payer"]) == (parameters.get("Sse"), parameters.get("RequestPayer"))


def test_each_variable_of_the_units_is_one_that_record_reads():
    text = "\n".join(path.read_text() for path in DEPLOY.glob("systemd/*"))

    assert set(re.findall(r"VCR_\w+", text)) <= {option.envvar for option in parse_command_line(["record"])[0].params}


def test_stop_timeouts_exceed_the_final_flush():
    unit_seconds = int(re.search(r"^TimeoutStopSec=(\d+)$", RECORDER_SERVICE.read_text(), re.MULTILINE)[1])
    task_seconds = resolve_template()["Task"]["ContainerDefinitions"][0]["StopTimeout"]

    assert min(unit_seconds, task_seconds) >= int(read_default_properties()["shutdownGraceMillis"]) / 1000 + 20


def test_the_build_context_has_every_file_that_the_image_copies():
    copy_lines = re.findall(r"^COPY (?!--from)(.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    copied_names = {name for line in copy_lines for name in line.split()}

    assert copied_names == set(re.findall(r"^!(.*)$", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert all((PROJECT / name).exists() for name in copied_names)
