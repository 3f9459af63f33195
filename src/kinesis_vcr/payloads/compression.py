"""Detect, remove and apply gzip and zstd compression."""

from compression import zstd

from zlib_ng import zlib_ng

# Kinesis's largest record is 10 MiB, and JSON logs compress about 10 to 20 times.
MAX_DECOMPRESSED_BYTES = 256 * 1024 * 1024

MAGIC_BY_CODEC = {"gzip": b"\x1f\x8b\x08", "zstd": b"\x28\xb5\x2f\xfd"}
_WINDOW_BITS = {"zlib": zlib_ng.MAX_WBITS, "gzip": 16 + zlib_ng.MAX_WBITS}


class PayloadError(Exception):
    """A payload cannot be decoded or encoded. A reason for not decoding quotes none of the payload."""


def detect_codec(content: bytes) -> str | None:
    """Return "gzip" or "zstd" if `content` starts with that format's magic number."""
    for codec, magic in MAGIC_BY_CODEC.items():
        if content.startswith(magic):
            return codec
    return None


def decompress(content: bytes, codec: str) -> bytes:
    """Decompress all concatenated members of `content`. `codec` is "gzip", "zstd" or "zlib"."""
    members = []
    remaining_bytes = MAX_DECOMPRESSED_BYTES
    while content:
        decompressor = _create_decompressor(codec)
        try:
            member = decompressor.decompress(content, remaining_bytes + 1)
        except zlib_ng.error, zstd.ZstdError:  # type: ignore[misc]
            raise PayloadError(f"the {codec} data is corrupt") from None
        remaining_bytes -= len(member)
        if remaining_bytes < 0:
            raise PayloadError(f"the {codec} data expands past the limit of {MAX_DECOMPRESSED_BYTES >> 20} MiB")
        if not decompressor.eof:
            raise PayloadError(f"the {codec} data is truncated")
        members.append(member)
        content = decompressor.unused_data
    return b"".join(members)


def _create_decompressor(codec: str) -> zstd.ZstdDecompressor | zlib_ng._Decompress:
    if codec == "zstd":
        return zstd.ZstdDecompressor()
    return zlib_ng.decompressobj(_WINDOW_BITS[codec])


def compress(content: bytes, codec: str) -> bytes:
    """Compress `content` with "gzip", "zstd" or "zlib". Equal input gives equal output."""
    if codec == "zstd":
        return zstd.compress(content)
    return zlib_ng.compress(content, wbits=_WINDOW_BITS[codec])
