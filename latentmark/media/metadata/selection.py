"""Selects the tags and chapters that FFmpeg's muxer is given."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from latentmark.media.containers import get_demuxer_name
from latentmark.media.reader import AudioFileReader, decode_tags

if TYPE_CHECKING:
    from av.container.core import Chapter

# These describe the old encoding: its program, gapless information, length and size.
STALE_TAG_PATTERN = re.compile(
    r"encoder|iTunSMPB|(duration|bps|number_of_frames|number_of_bytes|_statistics_\w+)(-\w+)?",
    re.IGNORECASE,
)
PORTABLE_STREAM_TAGS = ("language", "title")
# FFmpeg also reports the cue points of WAV, AIFF and FLAC files as chapters.
DEMUXERS_WITH_CHAPTERS = ("mov", "matroska", "mp3", "aac", "ogg", "asf")


def remove_stale_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not STALE_TAG_PATTERN.fullmatch(key)}


def select_audio_stream_tags(reader: AudioFileReader, *, is_same_container: bool) -> dict[str, str]:
    tags = remove_stale_tags(decode_tags(reader.stream.metadata))
    return {key: value for key, value in tags.items() if is_same_container or key in PORTABLE_STREAM_TAGS}


def select_chapters(reader: AudioFileReader) -> list["Chapter"]:
    if get_demuxer_name(reader.container) not in DEMUXERS_WITH_CHAPTERS:
        return []
    chapters = reader.container.chapters()
    for chapter in chapters:
        chapter["metadata"] = decode_tags(chapter["metadata"])
    return chapters
