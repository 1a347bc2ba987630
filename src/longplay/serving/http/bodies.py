"""The body of a request for a decision, read and decompressed no further than its limit."""

import gzip
import io
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from longplay.schemas.events import MAX_REQUEST_BYTES
from longplay.serving.http.server import read_body
from longplay.stages.intake.rejected import Rejected, quoted


async def received(request: web.Request) -> bytes:
    """Returns the body as it was sent, still compressed. Raises `Rejected`."""
    try:
        body = await read_body(request, MAX_REQUEST_BYTES)
    except (web.RequestPayloadError, HttpProcessingError):
        raise Rejected(
            "invalid_json", None, "The body's chunks are malformed. Send it with a Content-Length."
        ) from None
    _check(len(body))
    return body


def decompressed(body: bytes, encoding: str) -> bytes:
    """Decompresses the body, or raises `Rejected`. As in aiohttp, an unknown encoding leaves it as it is."""
    encoding = encoding.lower()
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
        elif encoding == "deflate":
            has_header = body[:1] and body[0] & 0xF == zlib.DEFLATED  # some clients leave it out
            stream = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
        elif encoding in ("br", "zstd"):
            raise Rejected("invalid_json", None, f"Content-Encoding is {quoted(encoding)}. Use gzip, deflate or none.")
    except (OSError, EOFError, zlib.error):
        message = f"The body is not valid {encoding}. Compress it so, or leave out Content-Encoding."
        raise Rejected("invalid_json", None, message) from None
    _check(len(body))
    return body


def _check(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        message = f"The request has over {MAX_REQUEST_BYTES} bytes. Send fewer candidates or features."
        raise Rejected("too_large", None, message)
