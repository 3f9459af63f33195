"""The three stream formats of Snappy, which share a block format that Arrow decompresses.

framing format     chunks of a type byte, a 3-byte length, a checksum and a block
snappy-java        a 16-byte header, then blocks that each follow a 4-byte length
Hadoop             no header; groups of such blocks that each follow their 4-byte uncompressed size
"""

from collections.abc import Iterator
from io import BytesIO

import pyarrow as pa
lazy from awscrt.checksums import crc32c

FRAMING_MAGIC = b"\xff\x06\x00\x00sNaPpY"
SNAPPY_JAVA_MAGIC = b"\x82SNAPPY\x00"

_COMPRESSED_CHUNK, _UNCOMPRESSED_CHUNK, _FIRST_SKIPPABLE_CHUNK = 0, 1, 0x80
_CHECKSUM_BYTES = 4
_SNAPPY_JAVA_HEADER_BYTES = 16
_MAX_EXPANSION = 32  # a block cannot expand more, so a larger size is corrupt


def decompress_snappy(content: bytes) -> bytes:
    """Decompress a stream in any of the formats. Raise OSError or EOFError if it is corrupt or truncated."""
    stream = BytesIO(content)
    if content.startswith(FRAMING_MAGIC):
        return b"".join(_read_chunks(stream, len(content)))
    blocks = []
    is_hadoop = not content.startswith(SNAPPY_JAVA_MAGIC)
    stream.seek(0 if is_hadoop else _SNAPPY_JAVA_HEADER_BYTES)
    while stream.tell() < len(content):
        remaining_bytes = int.from_bytes(_read_exactly(stream, 4)) if is_hadoop else 1
        while remaining_bytes > 0:
            blocks.append(_decompress_block(_read_exactly(stream, int.from_bytes(_read_exactly(stream, 4)))))
            remaining_bytes -= len(blocks[-1])
    return b"".join(blocks)


def _read_chunks(stream: BytesIO, size: int) -> Iterator[bytes]:
    while stream.tell() < size:
        header = _read_exactly(stream, 4)
        data = _read_exactly(stream, int.from_bytes(header[1:], "little"))
        checksum, block = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if header[0] in {_COMPRESSED_CHUNK, _UNCOMPRESSED_CHUNK}:
            content = _decompress_block(block) if header[0] == _COMPRESSED_CHUNK else block
            if _compute_masked_checksum(content) != int.from_bytes(checksum, "little"):
                raise OSError("the Snappy data fails its checksum")
            yield content
        elif header[0] < _FIRST_SKIPPABLE_CHUNK:
            raise OSError("the Snappy data is corrupt")


def _compute_masked_checksum(content: bytes) -> int:
    """Return the CRC-32C of `content`, rotated and offset as the framing format stores it."""
    checksum: int = crc32c(content)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _decompress_block(block: bytes) -> bytes:
    size = 0
    for index, byte in enumerate(block[:5]):  # the block starts with its uncompressed size, as a varint
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    if size > len(block) * _MAX_EXPANSION:
        raise OSError("the Snappy data is corrupt")
    content: bytes = pa.decompress(block, size, "snappy", asbytes=True)
    return content


def _read_exactly(stream: BytesIO, size: int) -> bytes:
    content = stream.read(size)
    if len(content) < size:
        raise EOFError("the Snappy data is truncated")
    return content
