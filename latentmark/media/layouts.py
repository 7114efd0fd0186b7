"""Maps a source's channel layout to one that an encoder accepts, without mixing or dropping a channel."""

import av

# The layout of each channel count in FLAC, Vorbis and Opus, and by convention in a file that states none.
_DEFAULT_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")
_STEREO_LAYOUTS = ("mono", "stereo")
_AC3_LAYOUTS = ("mono", "stereo", "3.0", "2.1", "3.0(back)", "quad", "4.0", "3.1", "5.0", "4.1", "5.1")

# The layouts of each encoder that has a fixed set, in order of preference. FFmpeg's AAC encoder accepts more,
# such as 5.1(side), but describes them in a program config element, from which decoders do not recover the positions.
_ENCODER_LAYOUTS = {
    "aac": (*_AC3_LAYOUTS, "6.0", "6.1", "7.0", "7.1", "octagonal", "hexadecagonal"),
    "ac3": _AC3_LAYOUTS,
    "eac3": _AC3_LAYOUTS,
    "alac": ("mono", "stereo", "3.0", "4.0", "5.0", "5.1", "6.1(back)", "7.1(wide)"),
    "libmp3lame": _STEREO_LAYOUTS,
    "libopus": _DEFAULT_LAYOUTS,
    "mp2": _STEREO_LAYOUTS,
    "pcm_bluray": ("mono", "stereo", "3.0", "quad(side)", "4.0", "5.0(side)", "5.1(side)", "7.0", "7.1"),
    "vorbis": _DEFAULT_LAYOUTS,
    "wmav1": _STEREO_LAYOUTS,
    "wmav2": _STEREO_LAYOUTS,
}
_MAX_FLAC_CHANNELS = 8

# The speaker positions in the order of a WAV channel mask, which is the order that every encoder expects.
_MASK_ORDER = [channel.name for channel in av.AudioLayout("0x3FFFF").channels]


def get_channel_names(layout: av.AudioLayout) -> list[str]:
    return [channel.name for channel in layout.channels]


def has_positions(layout: av.AudioLayout) -> bool:
    """Return False for a layout that is only a channel count."""
    return not layout.name.endswith("channels")


def assign_default_positions(layout: av.AudioLayout) -> av.AudioLayout:
    """Replace a layout that is only a channel count by the default layout for that count, if there is one."""
    if has_positions(layout) or layout.nb_channels > len(_DEFAULT_LAYOUTS):
        return layout
    return av.AudioLayout(_DEFAULT_LAYOUTS[layout.nb_channels - 1])


def sort_channels(layout: av.AudioLayout) -> tuple[av.AudioLayout, list[int]]:
    """Put a layout in channel mask order. AIFF, CAF and MOV files can use another, such as L C R Ls Rs LFE.

    Returns:
        The sorted layout, and for each of its channels the index of that channel in layout.
    """
    names = get_channel_names(layout)
    channel_order = list(range(len(names)))
    if len(set(names) & set(_MASK_ORDER)) < len(names):
        return layout, channel_order
    channel_order.sort(key=lambda index: _MASK_ORDER.index(names[index]))
    return av.AudioLayout("+".join(names[index] for index in channel_order)), channel_order


def select_layout(encoder: str, layout: av.AudioLayout, *, is_lossy: bool) -> av.AudioLayout | None:
    """Return the layout under which encoder stores the channels of layout in the same order, or None if it has none.

    Where the encoder lacks the layout, the channels are relabeled: 5.1(side) becomes 5.1. A lossy
    encoder keeps only the bass of an LFE channel, so there no other channel is relabeled as LFE.
    """
    num_channels = layout.nb_channels
    if num_channels <= len(_STEREO_LAYOUTS):
        return av.AudioLayout(_STEREO_LAYOUTS[num_channels - 1])
    if encoder == "flac" and num_channels > _MAX_FLAC_CHANNELS:
        return None
    if encoder not in _ENCODER_LAYOUTS:
        return layout

    layout = assign_default_positions(layout)
    lfe_indices = _find_lfe_indices(layout)
    candidates = [
        candidate
        for candidate in map(av.AudioLayout, _ENCODER_LAYOUTS[encoder])
        if candidate.nb_channels == num_channels and (not is_lossy or _find_lfe_indices(candidate) <= lfe_indices)
    ]
    if candidates:
        return min(candidates, key=lambda candidate: (candidate != layout, _find_lfe_indices(candidate) != lfe_indices))
    # Opus stores any count as channels without positions, and Vorbis any count that has no default layout.
    if encoder == "libopus" or (encoder == "vorbis" and num_channels > len(_DEFAULT_LAYOUTS)):
        return av.AudioLayout(f"{num_channels} channels")
    return None


def _find_lfe_indices(layout: av.AudioLayout) -> set[int]:
    return {index for index, name in enumerate(get_channel_names(layout)) if name == "LFE"}
