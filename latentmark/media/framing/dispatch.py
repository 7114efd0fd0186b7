"""Chooses how to split a file: by its signature, or by the format that FFmpeg's probe finds."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

from latentmark.media import id3, riff
from latentmark.media.binary import MAX_PATTERN_SIZE, get_file_size, read_at
from latentmark.media.framing import chunked, elementary, matroska, mp4, ogg, simple
from latentmark.media.framing.frame_headers import parse_ac3_header, parse_adts_header, parse_mpeg_header
from latentmark.media.framing.parts import Part

Splitter = Callable[[BinaryIO], list[Part]]

SPLITTERS_BY_SIGNATURE: dict[re.Pattern[bytes], Splitter] = {
    **{dialect.signature: chunked.split_chunked for dialect in riff.DIALECTS},
    ogg.SIGNATURE: ogg.split_ogg,
    matroska.SIGNATURE: matroska.split_matroska,
    mp4.SIGNATURE: mp4.split_mp4,
    simple.FLAC_SIGNATURE: simple.split_flac,
    simple.AU_SIGNATURE: simple.split_au,
    simple.AMR_SIGNATURE: simple.split_amr,
    simple.ASF_SIGNATURE: simple.split_asf,
    simple.AVI_SIGNATURE: simple.split_avi,
    simple.FLV_SIGNATURE: simple.split_flv,
}
HEADER_PARSERS_BY_DEMUXER = {
    "mp3": parse_mpeg_header,
    "aac": parse_adts_header,
    "ac3": parse_ac3_header,
    "eac3": parse_ac3_header,
}


def find_splitter(file: BinaryIO) -> Splitter | None:
    """Return the splitter for a format that has a signature, or None if only FFmpeg's probe can tell the format."""
    header = read_at(file, id3.skip_tags(file, 0), MAX_PATTERN_SIZE)
    return next((splitter for signature, splitter in SPLITTERS_BY_SIGNATURE.items() if signature.match(header)), None)


def split_probed_file(file: BinaryIO, demuxer_name: str) -> list[Part]:
    """Split a file that has no signature."""
    if parse_header := HEADER_PARSERS_BY_DEMUXER.get(demuxer_name):
        parts = elementary.FrameScanner(file, parse_header).split_streams()
        return [replace(part, format_name=demuxer_name) for part in parts]  # a short part is too little to probe
    # The probe takes a transport stream of only a few packets for a program stream.
    if demuxer_name == "mpegts" or (demuxer_name == "mpeg" and read_at(file, 0, 1) == simple.TRANSPORT_SYNC_BYTE):
        simple.check_transport_stream(file)
    return [Part([range(get_file_size(file))])]
