"""Copies the streams that accompany the audio, without decoding: video, subtitles, cover art and attachments."""

from collections.abc import Iterator

import av
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Disposition, Stream

from latentmark.errors import LatentmarkError
from latentmark.media.containers import translate_read_errors
from latentmark.media.formats import MediaFormat
from latentmark.media.reader import AudioFileReader, decode_tags

# The timed metadata that FFmpeg can write back: ID3 and KLV in MPEG-TS, and GoPro's telemetry in MP4.
COPIED_DATA_CODECS = ("timed_id3", "klv", "bin_data")
MP4_COVER_CODECS = ("mjpeg", "png")
# The file name and MIME type of a cover that becomes a Matroska attachment, by codec.
COVER_ATTACHMENT_TYPES = {"mjpeg": ("cover.jpg", "image/jpeg"), "png": ("cover.png", "image/png")}


def is_cover(stream: Stream) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


def select_copied_streams(
    container: InputContainer, output_format: MediaFormat, *, is_same_container: bool
) -> list[Stream]:
    """Return the streams of container, other than audio, that the muxer of output_format is to write.

    Raises:
        LatentmarkError: A video or subtitle stream has a codec that is not among output_format.imported_codecs.
    """

    def is_copied(stream: Stream) -> bool:
        if is_cover(stream):
            # Within any container but Matroska, a cover is part of the metadata that is copied verbatim.
            if is_same_container:
                return output_format.muxer == "matroska"
            return output_format.holds_cover and _can_mux_cover(stream, output_format.muxer)
        if stream.type == "attachment":
            return output_format.muxer == "matroska"
        if stream.type == "data":
            is_chapter_track = stream.discard == Discard.all  # the muxer writes it anew, from the chapters
            is_writable = is_same_container and stream.name in COPIED_DATA_CODECS and not is_chapter_track
            return is_writable and output_format.holds_video
        return stream.type in ("video", "subtitle") and output_format.holds_video

    streams = [stream for stream in container.streams if is_copied(stream)]
    if output_format.imported_codecs and not is_same_container:
        for stream in streams:
            codec_name = stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"
            if codec_name not in output_format.imported_codecs:
                raise LatentmarkError(
                    f"the file's {stream.type} track cannot be kept: "
                    f"the {output_format.muxer} format does not support the {codec_name} codec"
                )
    return streams


def _can_mux_cover(stream: Stream, muxer: str) -> bool:
    """Return False for an image that FFmpeg cannot decode, or whose format the container lacks."""
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None or not stream.width:
        return False
    return muxer != "mp4" or stream.codec_context.name in MP4_COVER_CODECS


class StreamCopier:
    """Copies packets from a source to an output, in step with the audio.

    Args:
        reader: The source.
        container: The source, opened a second time, since the reader's container is busy with the audio.
        output: A container whose header is not written yet.
        is_same_container: Whether codec tags mean the same in output.
    """

    def __init__(
        self, reader: AudioFileReader, container: InputContainer, output: OutputContainer, *, is_same_container: bool
    ) -> None:
        self._reader = reader
        self._output = output
        self._is_same_container = is_same_container
        self._output_streams: dict[int, Stream] = {}
        self._packets = self._iterate_packets(container)

    def add_stream(self, stream: Stream) -> None:
        """Add a copy of stream to the output.

        Raises:
            LatentmarkError: The output cannot hold the stream's codec.
        """
        if is_cover(stream) and self._output.format.name == "matroska":
            self._attach_cover(stream)
            return
        try:
            copy = self._output.add_stream_from_template(stream, opaque=True)
        except ValueError as error:
            raise LatentmarkError(f"the file's {stream.type} track cannot be kept: {error}") from error
        copy.disposition = stream.disposition
        copy.metadata.clear()
        copy.metadata.update(decode_tags(stream.metadata))
        if isinstance(stream, av.VideoStream) and not is_cover(stream):
            self._copy_video_properties(stream, copy)
        self._output_streams[stream.index] = copy

    def copy_until(self, end_seconds: float) -> None:
        """Copy the packets up to and including the first one that is decoded at or after end_seconds."""
        for packet in self._packets:
            stream_type = packet.stream.type
            seconds = (packet.dts or 0) * (packet.time_base or 0)
            packet.stream = self._output_streams[packet.stream.index]
            try:
                self._output.mux(packet)
            except ValueError as error:  # a full disk is an OSError
                raise LatentmarkError(
                    f"the file's {stream_type} track cannot be kept: the {self._output.format.name} muxer "
                    f"rejects the timestamps or content of its packet at {float(seconds):.2f} s"
                ) from error
            if seconds >= end_seconds:
                break

    def _iterate_packets(self, container: InputContainer) -> Iterator[av.Packet]:
        with translate_read_errors():
            for packet in container.demux():
                if packet.size and packet.stream.index in self._output_streams:
                    yield packet

    def _copy_video_properties(self, stream: av.VideoStream, copy: Stream) -> None:
        """Copy what the container states about the video, which PyAV's template leaves out."""
        context = copy.codec_context
        assert isinstance(context, av.VideoCodecContext)
        if stream.average_rate:
            context.framerate = stream.average_rate
        if stream.sample_aspect_ratio:
            context.sample_aspect_ratio = stream.sample_aspect_ratio
        # Apple's players need HEVC tagged hvc1, and FFmpeg's default is hev1.
        if self._is_same_container or (stream.codec_tag == "hvc1" and self._output.format.name in ("mov", "mp4")):
            context.codec_tag = stream.codec_tag

    def _attach_cover(self, stream: Stream) -> None:
        """Store a cover as a Matroska attachment. As a stream, it would become a video track."""
        codec_name = stream.codec_context.name
        default_name, default_type = COVER_ATTACHMENT_TYPES.get(
            codec_name, (f"cover.{codec_name}", f"image/{codec_name}")
        )
        with self._reader.open_container() as container, translate_read_errors():
            image = bytes(next(container.demux(container.streams[stream.index])))
        tags = decode_tags(stream.metadata)
        attachment = self._output.add_attachment(
            tags.get("filename", default_name), tags.get("mimetype", default_type), image
        )
        attachment.metadata.update(tags)
