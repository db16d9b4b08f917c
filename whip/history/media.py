"""An image, an audio clip or a file in a message."""

from typing import Literal

from msgspec import Struct

from whip.history.messages import get_first
from whip.schema.types import Json


class Media(Struct, frozen=True):
    type: Literal["image", "audio", "file"]
    media_type: str
    """Such as "image/png". Empty if the message does not give it."""
    url: str
    """A `data:` URL with the content, or else the address or the provider's id of the file."""


def build_media(part: dict[str, Json]) -> Media:
    """Convert the image, audio or file `part` of a message, in any provider's format, to a `Media`."""
    part_type = str(part.get("type"))
    source = get_first(part, "image_url", "source", "input_audio", "file") or part
    url = get_first(source, "url", "uri", "file_data", "file_url", "fileUri", "file_uri", "file_id") or source
    media_type = str(get_first(source, "media_type", "mimeType", "mime_type") or "")
    if not media_type and (audio_format := get_first(source, "format")) and "audio" in part_type:
        media_type = f"audio/{audio_format}"
    if not isinstance(url, str):
        data = get_first(source, "data", "content")
        encoding = "" if get_first(source, "type") == "text" else ";base64"
        url = f"data:{media_type}{encoding},{data}" if isinstance(data, str) else ""
    if url.startswith("data:"):
        media_type = url[5:200].partition(",")[0].partition(";")[0]
    category = f"{part_type} {media_type}"
    return Media("image" if "image" in category else "audio" if "audio" in category else "file", media_type, url)
