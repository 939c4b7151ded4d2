"""The envelope of the compact format: msgpack in a zstd frame. docs/compact.md describes the format."""

from typing import Any

import ormsgpack
import zstandard

from delta_savers.model.errors import StorageError
from delta_savers.model.limits import MAX_VALUE_BYTES
from delta_savers.model.rows import Blob

FAMILY = "delta-compact-"
TYPE = f"{FAMILY}1"

_MAX_FRAME_BYTES = 2 * MAX_VALUE_BYTES

# Part of format 1: changing one byte makes every stored frame unreadable.
_DICTIONARY = zstandard.ZstdCompressionDict(
    b'{"source":"loop","step":1,"parents":{},"counters_since_delta_snapshot":{"messages":[1,2]},'
    b'"deerflow_checkpoint_channel_mode":"delta"}{"v":4,"ts":"2027-01-01T00:00:00.000000+00:00","id":"1f",'
    b'"channel_values":{"branch:to:model":null},"channel_versions":{"__start__":"0000000000000000000000000",'
    b'"versions_seen":{"__input__":{},"updated_channels":["branch:to:tools","__pregel_tasks"]}~__pregel_pull, '
    b"\x87\xa1v\x04\xa2ts\xd9 2027-01-01T00:00:00.000000+00:00\xa2id\xd9$1f\xaechannel_values\x81"
    b"\xafbranch:to:model\xc0\xb0channel_versions\x85\xa9__start__\xd9-000000000000000000000000000000"
    b"\xa8messages\xae__pregel_tasks\xadversions_seen\x84\xa9__input__\x80\xa5model\x81\xa5tools\x80"
    b"\xb0updated_channels\x92\xa7msgpack\xaflanggraph.types\xa4Send\xa5files\xa8encoding\xa5utf-8"
    b"\xaacreated_at\xabmodified_at\xaamodel_name\xadfinish_reason\xa4stop\xaemodel_provider"
    b"\xacinput_tokens\xadoutput_tokens\xactotal_tokens\xb3input_token_details\xb4output_token_details"
    b"\x94\xbdlangchain_core.messages.human\xacHumanMessage\x86\xa7content"
    b"\xb1additional_kwargs\x80\xb1response_metadata\x80\xa4type\xa5human\xa4name\xc0\xa2id\xd9"
    b"\x94\xbclangchain_core.messages.tool\xabToolMessage\x89\xa7content"
    b"\xb1additional_kwargs\x80\xb1response_metadata\x80\xa4type\xa4tool\xa4name"
    b"\xactool_call_id\xa8artifact\xc0\xa6status\xa7success\xb3model_validate_json"
    b"\x94\xbalangchain_core.messages.ai\xa9AIMessage\x89\xa7content"
    b"\xb1additional_kwargs\x80\xb1response_metadata\x80\xa4type\xa2ai\xa4name\xc0\xa2id\xd9.lc_run--"
    b"\xaatool_calls\x91\x84\xa4name\xa4args\x81\xa2id\xa4type\xa9tool_call"
    b"\xaatool_calls\x90\xb2invalid_tool_calls\x90\xaeusage_metadata\xc0\xb3model_validate_json",
    dict_type=zstandard.DICT_TYPE_RAWCONTENT,
)
_DICTIONARY.precompute_compress(level=3)


# Not thread-locals: LangGraph starts new threads for each run, and a context is slow to make.
_compressors: list[zstandard.ZstdCompressor] = []
_decompressors: list[zstandard.ZstdDecompressor] = []


def is_compact(blob: Blob) -> bool:
    return blob.type.startswith(FAMILY)


def frame(contents: Any) -> Blob:
    try:
        context = _compressors.pop()
    except IndexError:
        context = zstandard.ZstdCompressor(dict_data=_DICTIONARY, write_checksum=True)
    data = context.compress(ormsgpack.packb(contents, option=ormsgpack.OPT_NON_STR_KEYS))
    _compressors.append(context)
    return Blob(TYPE, data)


def unframe(blob: Blob) -> Any:
    if blob.type != TYPE:
        raise StorageError(f"The data is in format {blob.type!r}; this release reads {TYPE!r}. Upgrade it.")
    # zstandard allocates whatever size a frame claims, whatever `max_output_size` says.
    if not 0 <= zstandard.frame_content_size(blob.data) <= _MAX_FRAME_BYTES:
        raise ValueError(f"a frame claims more than {_MAX_FRAME_BYTES:,} bytes")
    try:
        context = _decompressors.pop()
    except IndexError:
        context = zstandard.ZstdDecompressor(dict_data=_DICTIONARY)
    data = context.decompress(blob.data)
    _decompressors.append(context)
    return ormsgpack.unpackb(data, option=ormsgpack.OPT_NON_STR_KEYS)
