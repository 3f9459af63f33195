"""Build payloads that start with a schema registry's header."""

from uuid import UUID

GUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
GLUE_ID = "b7b4a7f0-9c96-4e4a-a687-fb5de9ef0c63"


def frame_number(number, body=b"body"):
    return b"\0" + number.to_bytes(4) + body


def frame_global_id(number, body=b"body"):
    return b"\0" + number.to_bytes(8) + body


def frame_guid(guid=GUID, body=b"body"):
    return b"\1" + UUID(guid).bytes + body


def frame_glue(version_id=GLUE_ID, body=b"body", *, compression=0):
    return bytes([3, compression]) + UUID(version_id).bytes + body


NO_SCHEMA = [
    b"",
    b'{"id": 7, "note": "long enough for any header"}',
    b"None",
    b"\0\0\0\1",
    frame_guid(body=b"")[:-1],
    frame_glue(body=b"")[:-1],
    frame_glue(compression=1),
    b"\2" + bytes(30),
]


def get_counts(document):
    """Return the record count of each ID in a --json document."""
    return {schema["id"]: schema["records"] for schema in document["schemas"]}
