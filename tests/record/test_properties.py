"""The daemon's properties, and a user's overrides."""

import re
import zipfile

import pytest

from kinesis_vcr.record.kcl.daemon import JAR_DIRECTORY
from kinesis_vcr.record.kcl.properties import read_default_properties, read_overrides
from kinesis_vcr.record.kcl.property_names import MANAGED_PROPERTIES, OVERRIDABLE_PROPERTIES
from kinesis_vcr.runtime.errors import UsageError

TEXT = "# a comment \\\nmaxRecords=500  \n\n ! another\n  workerId : caf\\u00e9 \\\n    é\\\\\nmetricsLevel none"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_overrides_do_not_depend_on_encoding_or_line_endings(tmp_path, encoding, newline):
    (tmp_path / "file").write_text(TEXT, encoding, newline=newline)

    assert read_overrides(tmp_path / "file") == {"maxRecords": "500", "workerId": "café é\\", "metricsLevel": "none"}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("failoverTimeMilis = 5000", "Did you mean failoverTimeMillis?"),
        ("MAXRECORDS = 5", "Did you mean maxRecords?"),
        ("zzz", "no property 'zzz'"),
        ("maxRecords = 10001", "from 1 to 10000"),
        ("failoverTimeMillis = 10s", "a whole number"),
        ("shutdownGraceMillis = 0", "a whole number"),
        ("disableWorkerMetrics = maybe", "true or false"),
        ("initialPositionInStream = LATEST", "Use --from"),
        ("tableName = other", "Use --application-name"),
        ("workerId = C:\\users", "Write a backslash as"),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_override_that_the_daemon_would_ignore_or_misread_is_refused(tmp_path, content, expected_message):
    (tmp_path / "file").write_text(content)

    with pytest.raises(UsageError, match=re.escape(expected_message)):
        read_overrides(tmp_path / "file")


def test_every_name_has_a_setter_in_the_installed_daemon():
    (jar_path,) = JAR_DIRECTORY.glob("amazon-kinesis-client-multilang-*.jar")
    with zipfile.ZipFile(jar_path) as jar:
        bytecode = b"".join(jar.read(name) for name in jar.namelist() if "/config/" in name)
    fields = [name.rpartition(".")[2] for name in OVERRIDABLE_PROPERTIES.keys() - {"processingLanguage"}]

    assert [name for name in fields if f"set{name[0].upper()}{name[1:]}".encode() not in bytecode] == []
    assert read_default_properties().keys() <= OVERRIDABLE_PROPERTIES.keys() | MANAGED_PROPERTIES.keys()
